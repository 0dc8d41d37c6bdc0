//go:build rig

package kind

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestOutages(t *testing.T) {
	onTheWorker(t, scenarios{
		"the taint goes after a reboot":                       rebootWhileHeld,
		"a restage runs out safely while the runtime is down": runtimeDown,
	})
	oneANode(t, scenarios{
		"the taint goes after the API was silent":            silentAPI,
		"a restarted kubelet changes no verdict":             kubeletRestarts,
		"a pod lands on two bare volumes":                    landerOnTwoBareVolumes,
		"nothing is done while only the registrar is up":     pluginsCrash,
		"no hold begins while the mount service is replaced": mounterReplaced,
		"a hold ends to let the mount service in":            mounterReplacedWhileHeld,
	})
}

// silence outlasts the time-out of the agent's requests.
const silence = 15 * time.Second

func rebootWhileHeld(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged)
	w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), rig.Grace(1))
	old := w.AwaitWorking(nil, volume)
	stalledHold(s, w, volume)
	startKubelet := s.Reboot()
	s.Touch(volume+"/.keep-staged", "")
	restore := s.SilenceAPI()
	startKubelet()
	rig.Eventually(t, "the agent to start", func() bool { return s.Processes("fusewatch run") != "" })
	rig.Throughout(t, silence, "the agent cannot reach its Node", func() bool { return s.Tainted(t, s.Node) })
	restore()
	rig.Within(t, time.Minute, "the taint to go", func() bool { return !s.Tainted(t, s.Node) })
	awaitHealed(w, old, volume)
}

func silentAPI(t *testing.T, s *rig.Scene) {
	r := prepareRestage(s, 1).begin()
	restore := s.SilenceAPI()
	r.endUsers()
	rig.Eventually(t, "the unstage", func() bool { return s.Succeeds("test ! -e " + s.Staging(r.volume)) })
	rig.Throughout(t, silence, "the agent cannot reach its Node", func() bool { return s.Tainted(t, s.Node) })
	restore()
	r.awaitRelease()
	awaitHealedInOneRound(t, r.Workload, r.holds, r.old, r.volume)
}

// kubelet gets as far as writing the record only if stat works on the dead mount.
func kubeletRestarts(t *testing.T, s *rig.Scene) {
	volume, holds := s.Volume(rig.Staged, "quirks", "caches-attributes"), rig.WatchHolds(t, s.API, s.Node)
	pod := s.Deployment(1, rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	s.Deployment(1, rig.UsingClaim(volume), rig.Annotated("report")).AwaitWorking(nil, volume)
	killAfterStat(s, volume)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared", "UserInTheWay")

	written := func() string { return s.Exec(t, s.Node, "stat -c %y "+s.Staging(volume)+"/vol_data.json") }
	before := written()
	s.Exec(t, s.Node, "systemctl restart kubelet")
	rig.Eventually(t, "kubelet to write the record again", func() bool { return written() != before })
	// The agent reads the records again when the mount table changes.
	other := s.Volume(rig.Direct)
	s.Deployment(1, rig.UsingClaim(other)).AwaitWorking(nil, other)
	rig.Throughout(t, 6*time.Second, "the pod stays, and the node is not held", func() bool {
		return s.Pods.Get(pod.UID).Deleted.IsZero() && len(holds.All()) == 0
	})
	wantDeletes(t, s, 0)
}

func runtimeDown(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged, "quirks", "unit-unmounts")
	// kubelet can report the node not ready just before the hold ends. That must not be what keeps the replacement out.
	w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), rig.Grace(1), func(p *corev1.Pod) {
		p.Spec.Tolerations = []corev1.Toleration{{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists}}
	})
	old := w.AwaitWorking(nil, volume)
	resume := s.StopRuntime()
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "the hold to run out, and a replacement to land", func() bool {
		return slices.ContainsFunc(w.History()[1:], func(p rig.PodHistory) bool { return p.Spec.NodeName != "" })
	})
	resume()
	awaitHealed(w, old, volume)
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseRestageFailed")
}

func landerOnTwoBareVolumes(t *testing.T, s *rig.Scene) {
	a, b := prepareRestage(s, 1), prepareRestage(s, 1)
	a.begin()
	b.begin()
	w := s.Deployment(1, rig.UsingClaim(a.volume), rig.UsingClaim(b.volume), witnessed(s), rig.Grace(1))
	rig.Eventually(t, "a pod that waits for the node", func() bool { return len(w.History()) > 0 })
	lander := w.History()[0]
	bindPastTheTaint(s, lander.Pod)
	rig.Eventually(t, "the pod to be removed", func() bool {
		wantNoWriteToDisk(s)
		return s.Pods.Get(lander.UID).Gone
	})
	a.endUsers()
	b.endUsers()
	awaitHealed(a.Workload, a.old, a.volume)
	awaitHealed(b.Workload, b.old, b.volume)
	awaitHealed(w, nil, a.volume, b.volume)
}

func pluginsCrash(t *testing.T, s *rig.Scene) {
	direct, staged, holds := s.Volume(rig.Direct), s.Volume(rig.Staged), rig.WatchHolds(t, s.API, s.Node)
	first, second := s.Deployment(1, rig.UsingClaim(direct), witnessed(s)), s.Deployment(1, rig.UsingClaim(staged), witnessed(s))
	old := slices.Concat(first.AwaitWorking(nil, direct), second.AwaitWorking(nil, staged))
	restore := s.CrashPlugins(rig.Direct, rig.Staged)
	rig.Throughout(t, 8*time.Second, "the node is not held, and no pod is deleted", func() bool {
		return len(holds.All()) == 0 && len(s.Pods.Where(func(p rig.PodHistory) bool { return !p.Deleted.IsZero() })) == 0
	})
	restore()
	awaitHealed(first, old, direct)
	awaitHealed(second, old, staged)
	wantDeletes(t, s, 2)
}

// replaceMounter deletes the mount service's pod. Its result reports whether a successor has been given the node.
func replaceMounter(s *rig.Scene) (back func() bool) {
	s.T.Helper()
	old := s.PodOn(s.T, s.Node, "app="+rig.Mounter)
	deletePod(s, old)
	return func() bool {
		here := rig.Get[corev1.PodList](s.T, s.API, "/api/v1/pods?labelSelector=app="+rig.Mounter+"&fieldSelector=spec.nodeName="+s.Node)
		return slices.ContainsFunc(here.Items, func(p corev1.Pod) bool { return p.UID != old.UID })
	}
}

func mounterReplaced(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged, "daemon", "service", "quirks", "unstage-fails-on-dead,remembers,removes-staging")
	w, holds := s.Deployment(2, rig.UsingClaim(volume), witnessed(s)), rig.WatchHolds(t, s.API, s.Node)
	old := w.AwaitWorking(nil, volume)
	back := replaceMounter(s)
	rig.Eventually(t, "the mount service's new pod", func() bool {
		held := len(holds.All()) > 0
		isBack := back()
		if held && !isBack {
			t.Fatal("the taint keeps the mount service out")
		}
		return isBack
	})
	awaitHealedInOneRound(t, w, holds, old, volume)
}

func mounterReplacedWhileHeld(t *testing.T, s *rig.Scene) {
	r := prepareRestage(s, 1).begin()
	rig.Within(t, 30*time.Second, "the mount service's new pod, well before the hold's deadline", replaceMounter(s))
	r.endUsers()
	awaitHealed(r.Workload, r.old, r.volume)
}
