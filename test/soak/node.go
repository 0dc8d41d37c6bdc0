package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Options say how long and hard a run on a bare API server is.
type Options struct {
	Seed    uint64
	Faults  int
	Binary  string
	Trigger string
	// NoContainers leaves out the faults that need containers, and so the drivers and all repairs.
	NoContainers bool
}

type nodeRun struct {
	*rig.Node
	run
	Options
	proxy      *rig.Proxy
	bystanders chan bystander

	ctx           context.Context
	controllers   sync.WaitGroup
	plugins       map[string]csi.NodeClient
	containerRoot string

	// Each of these kinds of fault happens only one at a time.
	agentMu, apiMu sync.Mutex
	agent          *rig.Agent
	// unguarded is held while the node has no agent.
	unguarded sync.RWMutex
}

// bystander is a pod whose daemon lives through the run.
type bystander struct {
	*rig.Daemon
	pod *corev1.Pod
}

// A run of fewer faults leaves out the slow drivers, since it would spend most of its time waiting for one.
const longRun = 1000

// OnNode runs real daemons, drivers and containers and the real agent, and does the work of kubelet and the controllers itself.
func OnNode(t rig.T, api *rig.API, opts Options) Counts {
	unkind := slices.DeleteFunc(slices.Clone(unkindDrivers), func(d driver) bool { return opts.NoContainers || d.slow && opts.Faults < longRun })
	r := startNodeRun(t, api, opts, 8, unkind...)
	faults := slices.Concat(r.daemonFaults(), r.apiFaults(), r.stories(killAll, 1, unkind...))
	if !opts.NoContainers {
		faults = slices.Concat(faults, r.stories(killAll, 10, plainDirect), r.stories(killAll, 3, plainStaged), r.stories(noHarm, 1, plainStaged))
	}
	const atOnce = 24
	random, half, sixth := rand.New(rand.NewPCG(opts.Seed, 0)), opts.Faults/2, opts.Faults/6
	r.inject(random, half, atOnce, shuffledModes(random), append(faults, fault{"agent kill", 2, r.killAgent}, fault{"two agents", 1, r.doubleAgent})...)
	// A restart would hide a leak, so one agent sees the second half through.
	r.inject(random, 1, 1, nil, fault{"agent kill", 1, r.killAgent})
	r.inject(random, 1, 1, nil, fault{"overflow", 1, r.overflow})
	r.inject(random, sixth, atOnce, []repairMode{first}, faults...)
	before := r.atRest()
	r.inject(random, opts.Faults-half-sixth-2, atOnce, shuffledModes(random), faults...)
	r.expectNoGrowth(before, r.atRest())
	return r.finish()
}

// startNodeRun starts the plain drivers, and some more.
func startNodeRun(t rig.T, api *rig.API, opts Options, bystanders int, drivers ...driver) *nodeRun {
	node := rig.NewNode(t, api)
	ctx, cancel := context.WithCancel(context.Background())
	r := &nodeRun{
		Node: node, Options: opts, proxy: rig.StartProxy(t, api), bystanders: make(chan bystander, bystanders),
		ctx: ctx, plugins: map[string]csi.NodeClient{}, containerRoot: rig.TempDir(t),
	}
	r.checker, r.cluster = newChecker(t, api, node.Name, node.Namespace, openHost(t, os.Getpid(), node.Dir, node.Data, node.Data)), r
	r.StartPlugin(handStaged, "-stage")
	if !opts.NoContainers {
		for _, d := range append(drivers, plainDirect, plainStaged) {
			r.startDriver(d)
		}
	}
	t.Cleanup(func() { cancel(); r.controllers.Wait() })
	for range bystanders {
		pod := r.Pod()
		r.bystanders <- bystander{r.serve(pod), pod}
	}
	r.setMode(never)
	r.agent = r.startAgent()
	return r
}

func (r *nodeRun) startDriver(d driver) {
	if r.plugins[d.name] != nil {
		return
	}
	// Another run on this API server may have declared it.
	_, _, err := r.Request(http.MethodPost, "/apis/storage.k8s.io/v1/csidrivers", fmt.Sprintf(`{"metadata":{"name":%q},"spec":{"attachRequired":false,"fsGroupPolicy":"None"}}`, d.name))
	rig.Check(r.T, err)
	r.StartPlugin(d.name, fmt.Sprint("-stage=", d.advertisesStaging()))
	r.plugins[d.name] = rig.ConnectPlugin(r.T, r.Dir, d.name)
}

func (r *nodeRun) configure() {
	r.agentMu.Lock()
	defer r.agentMu.Unlock()
	// Each agent begins the wait for a driver's repair anew, and few of the run's agents last for JuiceFS's 30 s.
	const config = "%s\ndriverSettings: {%s: {remount: false}, %s: {remount: false}, %s: {wait: 3s}}"
	rig.Write(r.T, r.Dir+"/config.yaml", fmt.Sprintf(config, r.mode.Load().setting(), handDirect, handStaged, rig.LikeJuiceFS))
}

func (r *nodeRun) startAgent() *rig.Agent {
	address := rig.FreeAddress()
	agent := rig.LaunchAgent(r.T, address, r.Binary, "run", "--node-name", r.Name, "--kubelet-dir", r.Dir, "--kubeconfig", r.proxy.Kubeconfig,
		"--config", r.Dir+"/config.yaml", "--listen-address", address, "--triggers", r.Trigger, "--scan-interval=250ms", "--probe-timeout=100ms")
	agent.Await("trigger is live")
	return agent
}

func (r *nodeRun) killAgent(random *rand.Rand) {
	r.agentMu.Lock()
	defer r.agentMu.Unlock()
	if r.agent.Exited() {
		r.T.Errorf("the agent exited by itself, with %d", r.agent.Wait())
	}
	r.unguarded.Lock()
	defer r.unguarded.Unlock()
	killAgent(r.agent.PID)
	r.agent.Wait()
	pause(random, 200*time.Millisecond)
	r.agent = r.startAgent()
	r.taint.newAgent()
	r.agent.AwaitReady()
}

// doubleAgent is an upgrade with a surge.
func (r *nodeRun) doubleAgent(random *rand.Rand) {
	r.agentMu.Lock()
	defer r.agentMu.Unlock()
	old := r.agent
	r.agent = r.startAgent()
	r.taint.newAgent()
	pause(random, 4*time.Second)
	if old.Signal(syscall.SIGTERM); old.Wait() != 0 {
		r.T.Errorf("the old agent exited with %d", old.Wait())
	}
}

func (r *nodeRun) atRest() rig.Usage {
	r.wait(func() bool { return r.agent.Metric("fusewatch_connections") == float64(cap(r.bystanders)) })
	// Probes and requests in flight hold descriptors for a moment.
	least := r.lastingUsage(r.agent.PID)
	for range 20 {
		r.proxy.CloseIdle()
		time.Sleep(100 * time.Millisecond)
		if now := r.lastingUsage(r.agent.PID); now.Descriptors < least.Descriptors {
			least = now
		}
	}
	return least
}

func (r *nodeRun) finish() Counts {
	for range cap(r.bystanders) {
		switch b := <-r.bystanders; {
		case rig.TypeAt(r.T, b.Path) != rig.FixtureType:
			r.found(detachedMounts, "the bystander's mount at %s", b.Path)
			if b.Exited() {
				r.T.Logf("its daemon has exited with %d:\n%s", b.Wait(), b.Output())
			}
		case b.Exited():
			// This tells a wrong deletion from the deletion of a pod whose daemon has ended by accident.
			r.T.Errorf("the daemon of %s was to stay up, but exited with %d:\n%s", b.Path, b.Wait(), b.Output())
		default:
			r.end(b.pod, b.Path)
		}
	}
	return r.verdict()
}
