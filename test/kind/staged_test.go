//go:build rig

package kind

import (
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestWholeNodes(t *testing.T) {
	oneANode(t, scenarios{
		"a staged Deployment is healed":  restaged(func(s *rig.Scene, use rig.PodOption) []*rig.Workload { return []*rig.Workload{s.Deployment(2, use)} }),
		"a staged StatefulSet is healed": restaged(func(s *rig.Scene, use rig.PodOption) []*rig.Workload { return []*rig.Workload{s.StatefulSet(use)} }),
		"a staged DaemonSet is healed":   restaged(func(s *rig.Scene, use rig.PodOption) []*rig.Workload { return []*rig.Workload{s.DaemonSet(use)} }),
		"two workloads on a staged volume are healed": restaged(func(s *rig.Scene, use rig.PodOption) []*rig.Workload {
			return []*rig.Workload{s.Deployment(1, use), s.StatefulSet(use)}
		}),
		"pending, landing, finished and terminating users":     mixedUsers,
		"overlapping holds end with the last":                  overlappingHolds,
		"a hold ends at its deadline":                          unstageNeverComes(false),
		"it ends then too if its agent is killed":              unstageNeverComes(true),
		"a daemon unmounts its staging mount":                  selfUnmount(false),
		"a daemon unmounts it before the agent runs":           selfUnmount(true),
		"a plugin's pod takes its daemons along":               pluginDeleted(rig.Direct),
		"a staging plugin's pod takes its daemons along":       pluginDeleted(rig.Staged),
		"a pod that names its node is in the way of restaging": pinnedUser,
	})
}

func awaitTaint(s *rig.Scene, want bool) {
	s.T.Helper()
	rig.Eventually(s.T, fmt.Sprint("the taint's presence to be ", want), func() bool { return s.Tainted(s.T, s.Node) == want })
}

func restaged(start func(*rig.Scene, rig.PodOption) []*rig.Workload) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume, holds := s.Volume(rig.Staged), rig.WatchHolds(t, s.API, s.Node)
		workloads := start(s, rig.UsingClaim(volume))
		var old []rig.PodHistory
		for _, w := range workloads {
			old = append(old, w.AwaitWorking(nil, volume)...)
		}
		s.Kill(t, s.Node, volume)
		for _, w := range workloads {
			w.AwaitWorking(old, volume)
		}
		if len(holds.All()) != 1 || s.Tainted(t, s.Node) {
			t.Errorf("%d holds, want 1, and no taint afterwards", len(holds.All()))
		}
	}
}

func TestAStagedVolumeIsHealedOnOneNodeOfTwo(t *testing.T) {
	s := cluster.NewScene(t, cluster.Nodes[0])
	volume, other := s.Volume(rig.Staged), cluster.Nodes[1]
	holds, otherHolds := rig.WatchHolds(t, s.API, s.Node), rig.WatchHolds(t, s.API, other)
	far := s.Deployment(1, rig.UsingClaim(volume), rig.On(other)).AwaitWorking(nil, volume)[0]
	// These prefer the first node, and so move to the other while it is held.
	killAndHeal(s.Deployment(2, rig.UsingClaim(volume), func(p *corev1.Pod) {
		here := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{s.Node}}
		p.Spec.NodeSelector, p.Spec.Affinity = nil, &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
				{Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{here}}},
			},
		}}
	}), volume)
	awaitTaint(s, false)
	s.AwaitStillWorking(far, volume)
	if len(holds.All()) != 1 || len(otherHolds.All()) != 0 {
		t.Errorf("%d holds here and %d on the other node, want 1 and 0", len(holds.All()), len(otherHolds.All()))
	}
}

// deletablePod makes a pod that has no owner, and that the annotation lets the agent delete.
func deletablePod(s *rig.Scene, options ...rig.PodOption) *corev1.Pod {
	s.T.Helper()
	return rig.Get[corev1.Pod](s.T, s.API, s.BarePod(append(options, rig.Annotated("delete"))...).Path)
}

// bindPastTheTaint stands for a binding of the scheduler's that arrives just after the taint.
func bindPastTheTaint(s *rig.Scene, pod *corev1.Pod) {
	s.T.Helper()
	s.Do(s.T, http.MethodPost, rig.PathOf(pod)+"/binding", corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Name: s.Node}})
}

func mixedUsers(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged)
	use := rig.UsingClaim(volume)
	w := s.Deployment(1, use)
	old := w.AwaitWorking(nil, volume)

	s.Touch(volume+".exit", "0")
	finished := deletablePod(s, use, untilTold(volume), func(p *corev1.Pod) { p.Spec.RestartPolicy = corev1.RestartPolicyNever })
	s.Touch(volume+".linger", "yes")
	defer s.Touch(volume+".linger", "")
	terminating := deletablePod(s, use, witnessed(s), rig.Flags("-linger-while", "/fixture/"+volume+".linger"), rig.Grace(80))
	rig.Eventually(t, "the other users", func() bool {
		return !s.FirstUse(volume, terminating.UID).IsZero() && s.Pods.Get(finished.UID).Status.Phase == corev1.PodSucceeded
	})
	s.Touch(volume+"/.refuse-publish", "yes")
	pending := deletablePod(s, use)
	rig.Eventually(t, "a user with no mount", func() bool { pod := s.Pods.Get(pending.UID); return pod.Pod != nil && pod.Spec.NodeName != "" })
	deletePod(s, terminating)

	s.Kill(t, s.Node, volume)
	awaitTaint(s, true)
	s.AwaitEvent(t, s.Namespace, pending.UID, "FusePodDeleted")
	s.Touch(volume+"/.refuse-publish", "")
	lander := deletablePod(s, use)
	bindPastTheTaint(s, lander)
	s.AwaitEvent(t, s.Namespace, lander.UID, "FusePodDeleted")
	s.Touch(volume+".linger", "")
	w.AwaitWorking(old, volume)
	if !s.Pods.Get(finished.UID).Deleted.IsZero() || len(s.Events(t, s.Namespace, terminating.UID)) > 0 {
		t.Error("the finished pod or the terminating one was acted on")
	}
}

// stalledHold begins a hold that lasts until its result is called.
func stalledHold(s *rig.Scene, w *rig.Workload, volume string) (finish func()) {
	s.T.Helper()
	old := w.AwaitWorking(nil, volume)
	s.Touch(volume+"/.keep-staged", "yes")
	s.T.Cleanup(func() { s.Touch(volume+"/.keep-staged", "") })
	s.Kill(s.T, s.Node, volume)
	s.AwaitEvent(s.T, s.Namespace, old[0].UID, "FusePodDeleted", "node is held")
	return func() {
		s.Touch(volume+"/.keep-staged", "")
		rig.Eventually(s.T, "the unstage", func() bool {
			// A replacement can have staged the volume again already.
			return s.Succeeds(fmt.Sprintf("test ! -e %s/vol_data.json || test -d %[1]s/globalmount/sub", s.Staging(volume)))
		})
	}
}

func overlappingHolds(t *testing.T, s *rig.Scene) {
	const foreign = "example.com/maintenance=soon:PreferNoSchedule"
	s.Kubectl(t, "taint", "node", s.Node, foreign)
	defer s.Kubectl(t, "taint", "node", s.Node, foreign+"-")
	a, b, holds := s.Volume(rig.Staged), s.Volume(rig.Staged), rig.WatchHolds(t, s.API, s.Node)
	first, second := s.Deployment(1, rig.UsingClaim(a)), s.Deployment(1, rig.UsingClaim(b))
	old := slices.Concat(first.AwaitWorking(nil, a), second.AwaitWorking(nil, b))

	finishA, finishB := stalledHold(s, first, a), stalledHold(s, second, b)
	finishA()
	rig.Throughout(t, 2*time.Second, "the node stays held for the other volume", func() bool { return s.Tainted(t, s.Node) })
	finishB()
	first.AwaitWorking(old, a)
	second.AwaitWorking(old, b)
	if taints := rig.Get[corev1.Node](t, s.API, "/api/v1/nodes/"+s.Node).Spec.Taints; len(taints) != 1 || taints[0].ToString() != foreign || len(holds.All()) != 1 {
		t.Errorf("%d holds, and the taints are now %v", len(holds.All()), taints)
	}
}

func unstageNeverComes(agentKilled bool) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(rig.Staged)
		w := s.Deployment(1, rig.UsingClaim(volume), rig.Grace(1))
		stalledHold(s, w, volume)
		began, deadline := time.Now(), s.TaintDeadline(t, s.Node)
		s.Do(t, http.MethodDelete, w.Path, nil)
		held := func() bool { return s.Tainted(t, s.Node) }
		if agentKilled {
			// By now, a deadline that began afresh would be too late.
			rig.Throughout(t, 8*time.Second, "the node is held", held)
			s.Signal(t, s.Node, syscall.SIGKILL, agentProcess(s))
			defer restartAgent(s)
		}
		rig.Throughout(t, 20*time.Second-time.Since(began), "the node is held", held)
		if now := s.TaintDeadline(t, s.Node); now.After(deadline.Add(time.Second)) || deadline.After(began.Add(34*time.Second)) {
			t.Errorf("for a hold that began at %v, the deadline went from %v to %v", began, deadline, now)
		}
		rig.Within(t, time.Until(deadline)+5*time.Second, "the deadline", func() bool { return !held() })
	}
}

func agentProcess(s *rig.Scene) string {
	s.T.Helper()
	return s.Exec(s.T, s.Node, "pgrep -f '^/usr/local/bin/fusewatch run'")
}

// restartAgent replaces the node's agent pod, so that kubelet's back-off for its container starts afresh.
func restartAgent(s *rig.Scene) {
	s.T.Helper()
	deletePod(s, s.Agent(s.T, s.Node))
	awaitAgent(s)
}

func awaitAgent(s *rig.Scene) {
	s.T.Helper()
	rig.Eventually(s.T, "the agent", func() bool { return rig.SumMetric(s.Metrics(s.T, s.Node), "fusewatch_ready") == 1 })
}

func selfUnmount(agentLater bool) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(rig.Staged, "daemon", "bindfs")
		w := s.Deployment(2, rig.UsingClaim(volume), witnessed(s))
		old := w.AwaitWorking(nil, volume)
		var stopped string
		if agentLater {
			stopped = agentProcess(s)
			s.Signal(t, s.Node, syscall.SIGSTOP, stopped)
		}
		daemon := s.Daemons(t, s.Node, volume)
		s.Signal(t, s.Node, syscall.SIGTERM, daemon)
		if agentLater {
			s.Exec(t, s.Node, "while kill -0 "+daemon+"; do sleep 0.05; done")
			if !bare(s, volume) {
				t.Fatal("the daemon did not unmount its staging mount")
			}
			s.Signal(t, s.Node, syscall.SIGKILL, stopped)
			defer restartAgent(s)
		}
		awaitHealed(w, old, volume)
	}
}

func pluginDeleted(driver string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		a, b := s.Volume(driver), s.Volume(driver)
		first, second := s.Deployment(2, rig.UsingClaim(a)), s.StatefulSet(rig.UsingClaim(b))
		old := slices.Concat(first.AwaitWorking(nil, a), second.AwaitWorking(nil, b))
		deletePod(s, s.PodOn(t, s.Node, "app="+driver))
		first.AwaitWorking(old, a)
		second.AwaitWorking(old, b)
		awaitTaint(s, false)
	}
}

func pinnedUser(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged)
	pod := s.Deployment(1, rig.UsingClaim(volume), func(p *corev1.Pod) { p.Spec.NodeName = s.Node }).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared", "names its node")
	wantDeletes(t, s, 0)
}
