package soak

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

type kindRun struct {
	*rig.Scene
	run
	bystanders chan *story // which last through the run
	// Each of these kinds of fault happens only one at a time.
	nodeMu, apiMu sync.Mutex
}

// InKind installs the chart on the worker of a two-node cluster, and runs there. The API server is on the other node, and so outlives a reboot.
func InKind(t rig.T, seed uint64, count int) Counts {
	kind := rig.StartKind(t, 2)
	kind.InstallMoreDrivers(t)
	worker := kind.Nodes[1]
	kind.Install(t, `nodeSelector.kubernetes\.io/hostname=`+worker)
	kind.Do(t, http.MethodPost, admission+"validatingadmissionpolicies", denialPolicy)
	r := &kindRun{Scene: kind.NewScene(t, worker), bystanders: make(chan *story, 2)}
	r.checker, r.cluster = newChecker(t, kind.API, worker, r.Namespace, openHost(t, r.nodeProcess(), "/var/lib/kubelet", "/fixture", kind.Shared)), r
	r.mode.Store(new(fallback))

	random := rand.New(rand.NewPCG(seed, 0))
	r.bystanders <- r.begin(random, plot{plainDirect, []shape{{}}, noHarm})
	r.bystanders <- r.begin(random, plot{plainStaged, []shape{{}}, noHarm})
	// Nothing can keep kubelet from starting a container while the node has no agent, so the drivers that bare a directory come later.
	steady := slices.DeleteFunc(slices.Clone(unkindDrivers), driver.bares)
	baring := slices.DeleteFunc(slices.Clone(unkindDrivers), func(d driver) bool { return !d.bares() })
	faults := slices.Concat(
		r.stories(killAll, 22, plainDirect), r.stories(killAll, 4, plainStaged), r.stories(killAll, 1, steady...), r.stories(noHarm, 3, plainDirect, plainStaged),
		[]fault{
			{"stop", 26, r.stop}, {"API outage", 5, r.freeze("kube-apiserver")}, {"slow writes", 5, r.freeze("etcd")},
			{"denials", 6, r.denials}, {"kubelet restart", 4, r.restartKubelet},
		},
	)
	const atOnce = 10
	// A restart would hide a leak, so one agent sees the last third through.
	most, warmUp := count*2/3, count/9
	r.inject(random, most, atOnce, shuffledModes(random), append(faults, fault{"agent kill", 2, r.killAgent}, fault{"two agents", 2, r.upgrade}, fault{"reboot", 1, r.reboot})...)
	r.inject(random, 1, 1, nil, fault{"agent kill", 1, r.killAgent})
	faults = append(faults, r.stories(killAll, 2, baring...)...)
	r.inject(random, warmUp, atOnce, []repairMode{first}, faults...)
	before, agent := r.atRest(), rig.FindProcess(t, agentCommand)
	r.inject(random, count-most-warmUp-1, atOnce, shuffledModes(random), faults...)
	r.expectNoGrowth(before, r.atRest())
	if rig.FindProcess(t, agentCommand) != agent {
		t.Errorf("the agent was restarted, which would hide a leak")
	}
	for range cap(r.bystanders) {
		s := <-r.bystanders
		s.awaitRemedy()
		s.end()
	}
	return r.verdict()
}

func (r *kindRun) nodeProcess() int {
	pid, err := strconv.Atoi(rig.Run(r.T, "docker", "inspect", "--format", "{{.State.Pid}}", r.Node))
	rig.Check(r.T, err)
	return pid
}

func (r *kindRun) deploy(p plot) *deployment {
	volume := r.NewVolume(r.T, r.Namespace, p.driver.name, p.driver.attributes())
	var workloads []*rig.Workload
	for _, shape := range p.shapes {
		options := shape.options(volume)
		// The taint is about other volumes, and waiting for it would only slow the run down.
		if p.driver.sharing == ownDaemon && !p.driver.advertisesStaging() {
			options = append(options, rig.ToleratesTaint)
		}
		workloads = append(workloads, r.Deployment(1, options...))
	}
	return &deployment{
		volume: volume,
		pods:   func(i int) []rig.PodHistory { return workloads[i].History() },
		remove: func() {
			for _, w := range workloads {
				r.Do(r.T, http.MethodDelete, w.Path, nil)
			}
		},
	}
}

func (r *kindRun) configure() {
	r.nodeMu.Lock()
	defer r.nodeMu.Unlock()
	r.Do(r.T, http.MethodPatch, rig.In("fusewatch", "configmaps/fusewatch"), fmt.Sprintf(`{"data":{"config.yaml":"version: 1\n%s"}}`, r.mode.Load().setting()))
	// kubelet updates the file at once only if the pod changes.
	r.Do(r.T, http.MethodPatch, rig.PathOf(r.Agent(r.T, r.Node)), fmt.Sprintf(`{"metadata":{"annotations":{"reload":%q}}}`, rig.Unique("reload")))
}

const agentCommand = "/usr/local/bin/fusewatch run"

func (r *kindRun) atRest() rig.Usage {
	r.wait(func() bool {
		return rig.SumMetric(r.Metrics(r.T, r.Node), "fusewatch_connections") == float64(cap(r.bystanders))
	})
	return r.lastingUsage(rig.FindProcess(r.T, agentCommand))
}

func (r *kindRun) stop(random *rand.Rand) {
	s := <-r.bystanders
	s.look()
	for _, d := range s.daemons() {
		_ = syscall.Kill(d.pid, syscall.SIGSTOP)
		pause(random, 3*time.Second)
		_ = syscall.Kill(d.pid, syscall.SIGCONT)
	}
	r.bystanders <- s
}

// freeze stops a process of the control plane for a while. What was sent to it meanwhile is then carried out.
func (r *kindRun) freeze(command string) func(*rand.Rand) {
	return func(random *rand.Rand) {
		r.apiMu.Lock()
		defer r.apiMu.Unlock()
		pid := r.Exec(r.T, r.Nodes[0], "pgrep -x "+command)
		r.Signal(r.T, r.Nodes[0], syscall.SIGSTOP, pid)
		pause(random, 4*time.Second)
		r.Signal(r.T, r.Nodes[0], syscall.SIGCONT, pid)
	}
}

const admission = "/apis/admissionregistration.k8s.io/v1/"

// denialPolicy refuses the agent's writes to pods, Nodes and Leases for as long as it has a binding.
const denialPolicy = `{"metadata":{"name":"soak"},"spec":{
"matchConstraints":{"resourceRules":[{"apiGroups":["*"],"apiVersions":["*"],"operations":["*"],"resources":["pods","nodes","leases"]}]},
"validations":[{"expression":"!request.userInfo.username.startsWith('system:serviceaccount:fusewatch:')","message":"denied by the soak"}]}}`

func (r *kindRun) denials(random *rand.Rand) {
	r.apiMu.Lock()
	defer r.apiMu.Unlock()
	const bindings = admission + "validatingadmissionpolicybindings"
	r.Do(r.T, http.MethodPost, bindings, `{"metadata":{"name":"soak"},"spec":{"policyName":"soak","validationActions":["Deny"]}}`)
	time.Sleep(time.Second) // the API server reads its policies once a second
	pause(random, 5*time.Second)
	r.Do(r.T, http.MethodDelete, bindings+"/soak", nil)
}

func (r *kindRun) restartKubelet(*rand.Rand) {
	r.unstaging.Lock()
	defer r.unstaging.Unlock()
	r.nodeMu.Lock()
	defer r.nodeMu.Unlock()
	// systemd would refuse a unit that starts too often.
	r.Exec(r.T, r.Node, "systemctl reset-failed kubelet; systemctl restart kubelet")
}

func (r *kindRun) reboot(random *rand.Rand) {
	r.setUp.Lock()
	defer r.setUp.Unlock()
	r.nodeMu.Lock()
	defer r.nodeMu.Unlock()
	r.host.boots.Add(1)
	startKubelet := r.Reboot()
	r.host.pid.Store(int64(r.nodeProcess()))
	r.host.boots.Add(1)
	pause(random, 2*time.Second)
	startKubelet()
	r.awaitOneAgent()
}

func (r *kindRun) killAgent(*rand.Rand) {
	r.nodeMu.Lock()
	defer r.nodeMu.Unlock()
	pod := r.Agent(r.T, r.Node)
	killAgent(rig.FindProcess(r.T, agentCommand))
	// A new pod, since kubelet would restart the container ever more slowly.
	r.Do(r.T, http.MethodDelete, rig.PathOf(pod), nil)
	r.awaitOneAgent()
}

// upgrade has the DaemonSet start a second agent, and stop the first once that is ready.
func (r *kindRun) upgrade(*rand.Rand) {
	r.nodeMu.Lock()
	defer r.nodeMu.Unlock()
	r.Do(r.T, http.MethodPatch, "/apis/apps/v1/namespaces/fusewatch/daemonsets/fusewatch",
		fmt.Sprintf(`{"spec":{"template":{"metadata":{"annotations":{"release":%q}}}}}`, rig.Unique("next")))
	r.AwaitRollout(r.T, "fusewatch", "fusewatch")
	r.awaitOneAgent()
}

func (r *kindRun) awaitOneAgent() {
	rig.Within(r.T, patience, "one agent that is ready", func() bool {
		time.Sleep(500 * time.Millisecond) // each look is a process on the node
		pods := rig.Get[corev1.PodList](r.T, r.API, rig.In("fusewatch", "pods")).Items
		return len(pods) == 1 && pods[0].DeletionTimestamp == nil && rig.SumMetric(rig.MetricsOf(&pods[0]), "fusewatch_ready") == 1
	})
	r.taint.newAgent()
}
