//go:build rig

package kind

import (
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestAHoldPassesBetweenAgents(t *testing.T) {
	oneANode(t, scenarios{
		"the agent is killed":                       agentEnds(syscall.SIGKILL),
		"the agent is stopped":                      agentEnds(syscall.SIGTERM),
		"a second agent runs beside it":             agentDoubled,
		"the journal is corrupt, and its disk full": journalLost,
	})
}

// endAgent signals some of the agent's processes, and waits for the next agent.
func endAgent(s *rig.Scene, signal syscall.Signal, pids string) {
	s.T.Helper()
	restarts := func() int32 { return s.Agent(s.T, s.Node).Status.ContainerStatuses[0].RestartCount }
	before := restarts()
	s.Signal(s.T, s.Node, signal, pids)
	rig.Eventually(s.T, "kubelet to restart the agent", func() bool { return restarts() > before })
	awaitAgent(s)
}

func agentEnds(signal syscall.Signal) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		r := prepareRestage(s, 2).begin()
		endAgent(s, signal, agentProcess(s))
		r.finish(t)
		restartAgent(s)
	}
}

// The successor cannot explain the taint, which therefore stands until its deadline.
func journalLost(t *testing.T, s *rig.Scene) {
	const folder = "/var/lib/kubelet/fusewatch"
	volume := s.Volume(rig.Staged, "quirks", "unit-unmounts")
	w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), rig.Grace(8), rig.Flags("-linger"))
	old := w.AwaitWorking(nil, volume)
	agent := agentProcess(s)
	s.Exec(t, s.Node, "mkdir -p "+folder+"; mount -t tmpfs -o size=4k full "+folder+"; head -c 4096 /dev/zero >"+folder+"/journal.json")
	defer restartAgent(s)
	defer s.Exec(t, s.Node, "umount -l "+folder)
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodDeleted", "node is held")
	endAgent(s, syscall.SIGKILL, agent)
	s.AwaitEvent(t, "default", types.UID(s.Node), "FuseJournalFailed", "corrupt")
	awaitHealed(w, old, volume)
	awaitTaint(s, false)
	wantDeletes(t, s, 1)
}

func agentDoubled(t *testing.T, s *rig.Scene) {
	r := prepareRestage(s, 2).begin()
	// Without the labels, the DaemonSet leaves it alone.
	twin := rig.Create(t, s.API, rig.In("fusewatch", "pods"), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: rig.Unique("twin")}, Spec: s.Agent(t, s.Node).Spec})
	defer s.Kubectl(t, "-n", "fusewatch", "delete", "pod", twin.Name)
	defer func() {
		if t.Failed() {
			t.Logf("the second agent's log:\n%s", s.Kubectl(t, "-n", "fusewatch", "logs", twin.Name))
		}
	}()
	rig.Eventually(t, "the second agent", func() bool {
		return rig.SumMetric(rig.MetricsOf(rig.Get[corev1.Pod](t, s.API, rig.PathOf(twin))), "fusewatch_ready") == 1
	})
	r.finish(t)
}

func TestAHoldOutlastsAnUpgrade(t *testing.T) {
	s := wholeNode(t, cluster.Nodes[1])
	r, old := prepareRestage(s, 2).begin(), s.Agent(t, s.Node)
	s.Install(t, append([]string{"podAnnotations.release=" + rig.Unique("next")}, values...)...)
	rig.Eventually(t, "the old agent to go", func() bool {
		status, _, _ := s.Request(http.MethodGet, rig.PathOf(old), nil)
		return status == http.StatusNotFound
	})
	r.finish(t)
}

// This is the first of the two steps that uninstall the plain manifests. The second takes the agents' rights.
func TestDeletingTheDaemonSetDuringAHoldLeavesNoTaint(t *testing.T) {
	s := wholeNode(t, cluster.Nodes[1])
	prepareRestage(s, 1).begin()
	defer s.Install(t, values...)
	s.Kubectl(t, "-n", "fusewatch", "delete", "daemonset", "fusewatch", "--cascade=foreground")
	if s.Tainted(t, s.Node) {
		t.Error("the taint is still there")
	}
	// The replacement lands now, while the old pod keeps the volume staged.
	rig.Eventually(t, "a replacement to try to start", func() bool {
		return len(s.Pods.Where(func(p rig.PodHistory) bool { return p.Deleted.IsZero() && triedToStart(p) })) > 0
	})
	rig.Throughout(t, time.Second, "no container writes to the node's disk", func() bool { return !rig.Exists(s.Shared + witness(s)) })
}

func triedToStart(pod rig.PodHistory) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool {
		return c.State.Waiting == nil || c.State.Waiting.Reason != "ContainerCreating"
	})
}
