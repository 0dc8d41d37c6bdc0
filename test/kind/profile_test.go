//go:build rig

package kind

import (
	"slices"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestDriversThatNeedNoTaint(t *testing.T) {
	var holds []*rig.Log[time.Time]
	for _, node := range cluster.Nodes {
		holds = append(holds, rig.WatchHolds(t, cluster.API, node))
	}
	t.Cleanup(func() {
		if count := len(holds[0].All()) + len(holds[1].All()); count > 0 {
			t.Errorf("a node was tainted %d times", count)
		}
	})
	together(t, scenarios{
		"publishing restores a missing staging mount":  besideASparedPod(rig.LikeS3, "unit-unmounts,publish-restages"),
		"publishing restores a dead staging mount":     besideASparedPod(rig.LikeCeph, "publish-remounts"),
		"an unknown driver is seen to mount none":      besideASparedPod(rig.Unstaging, "stages-nothing"),
		"a repair that is under way gets more time":    slowRepair,
		"a pod that no repair reaches does not wait":   beyondRepair,
		"peers of a repair get one decision":           peersOfARepair(rig.LikeJuiceFS),
		"so do those that the agent finds to be peers": peersOfARepair(rig.Repairing),
		"a pod on a bare directory is reported":        neverSeenDriver,
		"a link in the image does not hide a mount":    linkInTheImage,
		"a target that is a link is healed":            linkToARepairedMount,
	})
}

func besideASparedPod(driver, quirks string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(driver, "quirks", quirks)
		use := rig.UsingClaim(volume)
		tolerant := func(p *corev1.Pod) { p.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}} }
		deployment, daemons := s.Deployment(1, use, witnessed(s)), s.DaemonSet(use, witnessed(s), tolerant)
		spared := s.BarePod(use).AwaitWorking(nil, volume)[0]
		old := slices.Concat(deployment.AwaitWorking(nil, volume), daemons.AwaitWorking(nil, volume))
		rig.Throughout(t, 2*time.Second, "the daemons serve their pods for a while", func() bool { return s.Deletes() == 0 })

		s.Kill(t, s.Node, volume)
		awaitHealed(deployment, old, volume)
		awaitHealed(daemons, old, volume)
		for _, pod := range old {
			s.AwaitEvent(t, s.Namespace, pod.OwnerReferences[0].UID, "FuseHealed")
		}
		s.AwaitEvent(t, s.Namespace, spared.UID, "FusePodSpared", "NoOwner")
		wantDeletes(t, s, 2)
	}
}

// The wait is 20 s. The new daemon is there after 11 s, and reaches the pod after 22 s.
func slowRepair(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Repairing, "daemon", "shared", "quirks", "repairs-on-top,repairs-slowly", "delay", "11s")
	pod := s.Deployment(1, rig.Using(rig.Claim(volume), propagated)).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "an outcome", func() bool { return len(s.Events(t, s.Namespace, pod.UID)) > 0 })
	wantDeletes(t, s, 0)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountRepaired")
	s.AwaitStillWorking(pod, volume)
}

func wantNoWait(t *testing.T, s *rig.Scene, pod rig.PodHistory, died time.Time) {
	t.Helper()
	if waited := s.DeleteAsked(pod).Sub(died); waited > 18*time.Second {
		t.Errorf("pod %s was deleted after %v, so it has waited for its driver", pod.Name, waited)
	}
}

func beyondRepair(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.LikeJuiceFS)
	w := s.Deployment(1, rig.UsingClaim(volume))
	old := w.AwaitWorking(nil, volume)
	died := s.Kill(t, s.Node, volume)
	w.AwaitWorking(old, volume)
	wantNoWait(t, s, old[0], died)
}

// The repair reaches one pod, and would be lost when the other is unpublished.
func peersOfARepair(driver string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(driver, "daemon", "shared", "quirks", "repairs-on-top", "delay", "1ms")
		reached, cutOff := s.Deployment(1, rig.Using(rig.Claim(volume), propagated)), s.Deployment(1, rig.UsingClaim(volume))
		old := slices.Concat(reached.AwaitWorking(nil, volume), cutOff.AwaitWorking(nil, volume))
		died := s.Kill(t, s.Node, volume)
		reached.AwaitWorking(old, volume)
		cutOff.AwaitWorking(old, volume)
		for _, pod := range old {
			if driver == rig.LikeJuiceFS {
				wantNoWait(t, s, pod, died)
			}
			owner := pod.OwnerReferences[0].UID
			s.AwaitEvent(t, s.Namespace, owner, "FuseHealed")
			if events := s.Events(t, s.Namespace, owner); len(events) != 2 {
				t.Errorf("want one deletion and one outcome for pod %s, got %v", pod.Name, events)
			}
		}
		wantDeletes(t, s, 2)
	}
}

func neverSeenDriver(t *testing.T, s *rig.Scene) {
	w := s.Deployment(1, rig.UsingClaim(s.Volume(rig.Unseen, "quirks", "stage-mounts-nothing")))
	rig.Eventually(t, "the pod", func() bool { return len(w.History()) > 0 })
	s.AwaitEvent(t, s.Namespace, w.History()[0].UID, "FuseMountMissing", "plain directory", rig.Unseen)
	wantDeletes(t, s, 0)
	// kubelet cannot remove a staging directory that has files in it.
	t.Cleanup(func() {
		s.Exec(t, s.Node, "rm -f /var/lib/kubelet/plugins/kubernetes.io/csi/"+rig.Unseen+"/*/globalmount/*")
	})
}

// Only the container's own table shows the dead mount, and there it is not at the spec's path.
func linkInTheImage(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.With(rig.Claim(volume), rig.At("/linked/data")), rig.Flags("/linked/data"))
	old := w.AwaitWorking(nil, volume)
	daemon, path := s.Daemons(t, s.Node, volume), hostPath(old[0], volume)
	repair(s, volume, path, "umount "+path)
	s.Signal(t, s.Node, syscall.SIGKILL, daemon)
	w.AwaitWorking(old, volume)
	wantDeletes(t, s, 1)
}

func linkToARepairedMount(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "quirks", "publishes-link,repairs-staging", "delay", "1ms")
	old := killAndHeal(s.Deployment(1, rig.With(rig.Claim(volume), rig.At("/linked/data")), rig.Flags("/linked/data")), volume)
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseHealed")
	wantDeletes(t, s, 1)
}

func TestDriversThatKeepAMount(t *testing.T) {
	cluster.StartAttacher(t)
	oneANode(t, scenarios{
		"the taint lasts until the last user has gone": inOneRound(rig.LikeMountpoint, "daemon", "shared", "quirks", "ends-with-last-user"),
		"the taint lasts until the volume is detached": inOneRound(rig.LikeOSS, "daemon", "shared", "quirks", "stages-nothing,renews-at-detach"),
		"a dead mount behind links is cleared":         inOneRound(rig.Linking, "quirks", "publishes-link"),
		"links to a staging mount are restaged":        inOneRound(rig.Staged, "quirks", "publishes-link"),
		"a daemon that stays hung is aborted":          hungDaemon,
	})
}

func inOneRound(driver string, attributes ...string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume, holds := s.Volume(driver, attributes...), rig.WatchHolds(t, s.API, s.Node)
		w := s.Deployment(2, rig.UsingClaim(volume), witnessed(s))
		old := w.AwaitWorking(nil, volume)
		s.Kill(t, s.Node, volume)
		awaitHealedInOneRound(t, w, holds, old, volume)
		s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseHealed")
	}
}

// With no scan, only the first probe of a new agent finds a hang.
func hungDaemon(t *testing.T, s *rig.Scene) {
	staged, shielded := s.Volume(rig.Staged), s.Volume(rig.Direct)
	w := s.Deployment(2, rig.UsingClaim(staged), witnessed(s))
	excluded := s.Deployment(1, rig.UsingClaim(shielded), rig.Annotated("report")).AwaitWorking(nil, shielded)[0]
	old := w.AwaitWorking(nil, staged)
	hung, spared := s.Daemons(t, s.Node, staged), s.Daemons(t, s.Node, shielded)
	s.Signal(t, s.Node, syscall.SIGSTOP, hung+" "+spared)
	t.Cleanup(func() { s.Succeeds("kill -CONT " + hung + " " + spared) })
	restartAgent(s)

	s.AwaitEvent(t, s.Namespace, old[0].UID, "FuseConnectionAborted")
	awaitHealed(w, old, staged)
	s.AwaitEvent(t, s.Namespace, excluded.UID, "FusePodSpared", "NotAborted", "annotated")
	s.Signal(t, s.Node, syscall.SIGCONT, spared)
	s.AwaitStillWorking(excluded, shielded)
	wantDeletes(t, s, 2)
}
