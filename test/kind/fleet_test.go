//go:build rig

package kind

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

const leases = "/apis/coordination.k8s.io/v1/namespaces/fusewatch/leases"

// watchMostTainted follows the largest number of nodes that have had the taint at once.
func watchMostTainted(t *testing.T) *atomic.Int32 {
	most, tainted := &atomic.Int32{}, map[string]bool{}
	rig.Watch(t, cluster.API, "/api/v1/nodes?", func(c rig.Change[corev1.Node]) {
		if delete(tainted, c.Object.Name); rig.HasTaint(c.Object) {
			tainted[c.Object.Name] = true
		}
		most.Store(max(most.Load(), int32(len(tainted))))
	})
	return most
}

func TestNodesTakeTurns(t *testing.T) {
	t.Cleanup(func() { reinstall(t) })
	reinstall(t, "config.maxHeldNodes=25%")
	most := watchMostTainted(t)
	first, second := prepareRestage(wholeNode(t, cluster.Nodes[0]), 1), prepareRestage(wholeNode(t, cluster.Nodes[1]), 1)
	rig.InParallel(2, 2, func(i int) {
		r := []*slowRestage{first, second}[i]
		r.Kill(t, r.Node, r.volume)
	})
	rig.Eventually(t, "a node to have its turn", func() bool { return most.Load() > 0 })
	if second.Tainted(t, second.Node) {
		first, second = second, first
	}
	first.AwaitEvent(t, first.Namespace, first.old[0].UID, "FusePodDeleted")
	rig.Eventually(t, "the other to wait", func() bool { return cluster.Status(t).Pod(second.old[0].Name).Reason == "AwaitingTurn" })
	contains(t, fmt.Sprint(cluster.Status(t).TaintedNodes), first.Node)

	t.Log("a pod arrives on the node that waits, and the other node's agent is killed")
	rig.Eventually(t, "its staging directory to be bare", func() bool { return bare(second.Scene, second.volume) })
	arrival := second.Deployment(1, rig.UsingClaim(second.volume), witnessed(second.Scene), rig.Grace(1))
	endAgent(first.Scene, syscall.SIGKILL, agentProcess(first.Scene))
	awaitArrivals(arrival)
	wantNoWriteToDisk(second.Scene)
	remove(arrival)
	wantDeletes(t, second.Scene, 0)
	first.finish(t)
	second.AwaitEvent(t, second.Namespace, second.old[0].UID, "FusePodDeleted")
	second.finish(t)
	if most.Load() != 1 {
		t.Errorf("%d nodes were tainted at once", most.Load())
	}
	rig.Eventually(t, "the Lease to go", func() bool { return len(rig.Get[coordinationv1.LeaseList](t, cluster.API, leases).Items) == 0 })
	contains(t, cluster.Kubectl(t, "describe", "node", first.Node), "FuseNodeTainted")
	contains(t, cluster.Kubectl(t, "-n", first.Namespace, "describe", "deployments"), "FusePodDeleted")
	contains(t, cluster.Kubectl(t, "-n", first.Namespace, "describe", "persistentvolumeclaims"), "FusePodDeleted")
}

func TestAnAgentMayWriteOnlyItsOwnLease(t *testing.T) {
	s := cluster.NewScene(t, cluster.Nodes[0])
	agent, other := agentsClient(s), cluster.Nodes[1]
	lease := func(name, holder string, age time.Duration) *coordinationv1.Lease {
		return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: coordinationv1.LeaseSpec{
			HolderIdentity: &holder, LeaseDurationSeconds: new(int32(30)), RenewTime: &metav1.MicroTime{Time: time.Now().Add(-age)},
		}}
	}
	for _, existing := range []*coordinationv1.Lease{lease("fusewatch-turn-7", s.Node, 0), lease("fusewatch-turn-8", other, 0), lease("fusewatch-turn-9", other, time.Minute), lease("leader", other, time.Minute)} {
		rig.Create(t, s.API, leases, existing)
	}
	defer s.Do(t, http.MethodDelete, leases, nil)
	takeOver := func(name string) *coordinationv1.Lease {
		taken := lease(name, s.Node, 0)
		taken.ResourceVersion = rig.Get[coordinationv1.Lease](t, s.API, leases+"/"+name).ResourceVersion
		return taken
	}
	for _, c := range []struct {
		method, path string
		body         *coordinationv1.Lease
		allowed      bool
	}{
		{http.MethodPost, leases, lease("fusewatch-turn-1", s.Node, 0), true},
		{http.MethodPost, leases, lease("fusewatch-turn-1", other, 0), false},
		{http.MethodPost, leases, lease("other", s.Node, 0), false},
		{http.MethodPost, leases, lease("fusewatch-turn-other", s.Node, 0), false},
		{http.MethodPost, strings.Replace(leases, "fusewatch", "kube-system", 1), lease("fusewatch-turn-1", s.Node, 0), false},
		{http.MethodPut, leases + "/fusewatch-turn-7", takeOver("fusewatch-turn-7"), true},
		{http.MethodPut, leases + "/fusewatch-turn-8", takeOver("fusewatch-turn-8"), false},
		{http.MethodPut, leases + "/fusewatch-turn-9", takeOver("fusewatch-turn-9"), true},
		{http.MethodPut, leases + "/leader", takeOver("leader"), false},
	} {
		wantConfinement(t, agent, c.method, c.path, c.body, c.allowed)
	}
	wantConfinement(t, agent, http.MethodDelete, leases+"/fusewatch-turn-7", "", true)
	wantConfinement(t, agent, http.MethodDelete, leases+"/fusewatch-turn-8", "", false)
}

func TestStatusAcrossNodes(t *testing.T) {
	near, far := cluster.NewScene(t, cluster.Nodes[0]), cluster.NewScene(t, cluster.Nodes[1])
	staged, direct := near.Volume(rig.Staged), far.Volume(rig.Direct)
	blocked := near.Deployment(1, rig.UsingClaim(staged)).AwaitWorking(nil, staged)[0]
	blocker := near.BarePod(rig.UsingClaim(staged)).AwaitWorking(nil, staged)[0]
	healable := far.Deployment(1, rig.UsingClaim(direct)).AwaitWorking(nil, direct)[0]
	job := far.Job(nil, rig.UsingClaim(direct)).AwaitWorking(nil, direct)[0]
	wantRow := func(status *rig.Status, pod rig.PodHistory, claim, reason, nextStep string) {
		t.Helper()
		if row := status.Pod(pod.Name); row.Claim != claim || row.Node != pod.Spec.NodeName || row.Reason != reason || !strings.Contains(fmt.Sprint(row.NextSteps), nextStep) {
			t.Errorf("pod %s has %+v, want %s and %q", pod.Name, row, reason, nextStep)
		}
	}

	t.Log("while all is well")
	rig.Eventually(t, "status to find nothing", func() bool { return cluster.Status(t).ExitCode == 0 })
	forecast := cluster.Status(t, "--what-if")
	wantRow(forecast, blocker, staged, "NoOwner", "repair=fallback")
	wantRow(forecast, blocked, staged, "UserInTheWay", blocker.Name)
	wantRow(forecast, job, direct, "JobWouldFail", "podFailurePolicy")
	if blocks := forecast.Pod(blocker.Name).Blocks; len(forecast.Pods) != 3 || !slices.Equal(blocks, []string{near.Namespace + "/" + blocked.Name}) {
		t.Errorf("the forecast is %+v", forecast)
	}

	t.Log("in dry run")
	t.Cleanup(func() { reinstall(t) })
	setDryRun(t, true)
	near.Kill(t, near.Node, staged)
	far.Kill(t, far.Node, direct)
	near.AwaitEvent(t, near.Namespace, blocked.UID, "FusePodSpared")
	far.AwaitEvent(t, far.Namespace, healable.UID, "FuseDryRun")
	status := cluster.Status(t)
	wantRow(status, blocked, staged, "UserInTheWay", blocker.Name)
	wantRow(status, healable, direct, "DryRun", "dryRun=false")

	t.Log("with no agent on one node")
	cluster.Kubectl(t, "-n", "fusewatch", "patch", "daemonset", "fusewatch", "-p", fmt.Sprintf(`{"spec":{"template":{"spec":{"nodeSelector":{%q:%q}}}}}`, corev1.LabelHostname, near.Node))
	rig.Eventually(t, "status to name the silent node", func() bool {
		status = cluster.Status(t)
		return fmt.Sprint(status.SilentNodes) == "[{"+far.Node+" it has no agent pod}]" && status.Pod(blocker.Name).Reason == "NoOwner"
	})
	if status.ExitCode != 1 {
		t.Errorf("status exited with %d", status.ExitCode)
	}
	cluster.Kubectl(t, "-n", "fusewatch", "delete", "daemonset", "fusewatch")
	near.Clear()
	near.RemoveStagings()
}

func TestASparedPodLeavesItsService(t *testing.T) {
	s := cluster.NewScene(t, cluster.Nodes[1])
	volume := s.Volume(rig.Repairing, "quirks", "repairs-on-top", "delay", "1ms")
	w := s.BarePod(rig.Using(rig.Claim(volume), propagated), rig.Gated)
	pod := w.AwaitWorking(nil, volume)[0]
	s.Kubectl(t, "-n", s.Namespace, "expose", "pod", pod.Name, "--port=80")
	awaitInService := func(want bool) {
		t.Helper()
		rig.Eventually(t, fmt.Sprint("the endpoint's readiness to be ", want), func() bool {
			all := rig.Get[discoveryv1.EndpointSliceList](t, s.API, "/apis/discovery.k8s.io/v1/namespaces/"+s.Namespace+"/endpointslices").Items
			return len(all) == 1 && len(all[0].Endpoints) == 1 && *all[0].Endpoints[0].Conditions.Ready == want
		})
	}
	awaitInService(true)
	s.Touch(volume+"/.hang-calls", "yes")
	defer s.Touch(volume+"/.hang-calls", "")
	s.Kill(t, s.Node, volume)
	awaitInService(false)
	s.Touch(volume+"/.hang-calls", "")
	awaitInService(true)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountRepaired")
	s.AwaitStillWorking(pod, volume)
}

// The cluster has GKE's rule, so each other test shows that the chart's quota satisfies that.
func TestGKEsRuleIsInForce(t *testing.T) {
	template := rig.Template("critical", func(p *corev1.Pod) { p.Name, p.Spec.PriorityClassName = "critical", "system-node-critical" })
	pods := rig.In(cluster.Namespace(t), "pods?dryRun=All")
	rig.Eventually(t, "a critical pod to be refused for want of a quota", func() bool {
		_, answer, _ := cluster.Request(http.MethodPost, pods, corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
		return strings.Contains(string(answer), "insufficient quota to match these scopes")
	})
}
