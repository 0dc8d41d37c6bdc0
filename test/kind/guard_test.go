//go:build rig

package kind

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestNoContainerWritesToTheNodesDisk(t *testing.T) {
	t.Run("beside other pods", func(t *testing.T) {
		together(t, scenarios{
			"a daemon unmounts its target":                 func(t *testing.T, s *rig.Scene) { targetsUnmounted(t, s, killDaemons) },
			"it does so while its pod awaits another":      unmountedWhileWaiting,
			"unpublishing one pod unmounts every target":   unpublishedAlong,
			"pods arrive behind a user that is in the way": arrivalsBehindAUser,
			"a driver publishes nothing for a replacement": publishesNothing,
			"a process keeps what the driver has repaired": keptThroughARepair,
		})
	})
	// This takes as long as all the rest.
	var onTheOtherNode sync.WaitGroup
	defer onTheOtherNode.Wait()
	onTheOtherNode.Go(func() {
		t.Run("pods and Jobs start and end in the usual way", func(t *testing.T) { ordinaryLives(t, wholeNode(t, cluster.Nodes[0])) })
	})
	t.Run("on a node of its own", func(t *testing.T) {
		onTheWorker(t, scenarios{
			"pods arrive while the driver's own repair is pending": arrivalsBeforeARepair,
			"files lie in bare directories when an agent starts":   filesFromBefore,
			"a block volume is formatted under a taint":            formattedUnderATaint,
			"a daemon unmounts its target, and the driver is down": func(t *testing.T, s *rig.Scene) { targetsUnmounted(t, s, takeDriverDown) },
			"pods arrive while the API server is away":             arrivalsInAnOutage,
			"the driver stages nothing after a clear":              stagesNothingAfterAClear,
			"the driver cannot restore its staging mount":          restoreFails,
		})
	})
}

// crashing makes a container exit at its first error, so that kubelet starts it again on whatever the target is by then.
var crashing = rig.Flags("-crash")

// awaitFailedStart waits until a container has been started again, in vain or on the node's disk.
func awaitFailedStart(s *rig.Scene, pod rig.PodHistory) {
	s.T.Helper()
	rig.Eventually(s.T, pod.Name+" to fail", func() bool {
		wantNoWriteToDisk(s)
		now := s.Pods.Get(pod.UID)
		return now.Gone || restartsOf(now) > 0 || slices.ContainsFunc(now.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool {
			return c.State.Waiting != nil && strings.HasSuffix(c.State.Waiting.Reason, "Error")
		})
	})
	rig.Throughout(s.T, 2*time.Second, "no container writes to the node's disk", func() bool { return !rig.Exists(s.Shared + witness(s)) })
}

func killDaemons(s *rig.Scene, volume string) { s.Kill(s.T, s.Node, volume) }

// takeDriverDown lets the daemons unmount their targets as they end, which those of libfuse do at SIGTERM.
func takeDriverDown(s *rig.Scene, volume string) {
	s.T.Helper()
	s.Exec(s.T, s.Node, "umount -l $(grep -o '/var/lib/kubelet/pods/[^ ]*/"+volume+"/mount' /proc/mounts)")
	restore := s.CrashPlugins(rig.Direct)
	rig.Throughout(s.T, 20*time.Second, "no container writes to the node's disk", func() bool { return !rig.Exists(s.Shared + witness(s)) })
	restore()
}

func targetsUnmounted(t *testing.T, s *rig.Scene, unmount func(*rig.Scene, string)) {
	volume := s.Volume(rig.Direct, "quirks", "unit-unmounts")
	use := rig.UsingClaim(volume)
	restartsOnFailure := func(p *corev1.Pod) { p.Spec.RestartPolicy = corev1.RestartPolicyOnFailure }
	bare, job, deployment := s.BarePod(use, witnessed(s), crashing), s.Job(nil, use, witnessed(s), crashing, restartsOnFailure), s.Deployment(1, use, witnessed(s), crashing)
	s.Do(t, http.MethodPatch, job.Path, `{"spec":{"backoffLimit":6}}`)
	spared, old := slices.Concat(bare.AwaitWorking(nil, volume), job.AwaitWorking(nil, volume)), deployment.AwaitWorking(nil, volume)
	unmount(s, volume)
	awaitHealed(deployment, old, volume)
	for _, pod := range spared {
		awaitFailedStart(s, pod)
		s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared")
	}
	clearAndWantNothingLeft(s, volume)
}

// The pod has no process when its target is bared, so that looks like its ordinary end.
func unmountedWhileWaiting(t *testing.T, s *rig.Scene) {
	first, second := s.Volume(rig.Direct, "quirks", "unit-unmounts"), s.Volume(rig.Direct)
	s.Touch(second+"/.refuse-publish", "yes")
	w := s.Deployment(1, rig.UsingClaim(first), rig.UsingClaim(second), witnessed(s))
	rig.Eventually(t, "the first volume's daemon", func() bool { return s.Succeeds("grep /" + first + "/mount /proc/mounts") })
	old := w.History()
	s.Kill(t, s.Node, first)
	rig.Eventually(t, "the unmount", func() bool { return !s.Succeeds("grep '" + hostPath(old[0], first) + " fuse.fixture' /proc/mounts") })
	s.Touch(second+"/.refuse-publish", "")
	awaitHealed(w, old, first, second)
}

func unpublishedAlong(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "shared", "quirks", "unpublish-unmounts-all")
	use := rig.UsingClaim(volume)
	leaving, spared := s.BarePod(use).AwaitWorking(nil, volume)[0], s.BarePod(use, witnessed(s), crashing).AwaitWorking(nil, volume)[0]
	deletePod(s, leaving.Pod)
	rig.Eventually(t, "the pod to go", func() bool { return s.Pods.Get(leaving.UID).Gone })
	s.Signal(t, s.Node, syscall.SIGKILL, processOf(s, spared, "app"))
	awaitFailedStart(s, spared)
	s.AwaitEvent(t, s.Namespace, spared.UID, "FusePodSpared", "NoOwner")
	s.Clear()
	s.Exec(t, s.Node, "umount /var/lib/kubelet/plugins/"+rig.Direct+"/"+volume)
}

// bareBehindAUser returns a volume whose staging mount has gone, and which a bare pod keeps from being restaged.
func bareBehindAUser(s *rig.Scene) (volume string, user rig.PodHistory) {
	s.T.Helper()
	volume = s.Volume(rig.Staged, "quirks", "unit-unmounts")
	user = s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	s.Kill(s.T, s.Node, volume)
	s.AwaitEvent(s.T, s.Namespace, user.UID, "FusePodSpared")
	rig.Eventually(s.T, "the staging directory to be bare", func() bool { return bare(s, volume) })
	return volume, user
}

func awaitArrivals(w *rig.Workload) {
	w.T.Helper()
	rig.Eventually(w.T, "the pods", func() bool { return len(w.History()) >= w.Replicas })
	for _, pod := range w.History() {
		awaitFailedStart(w.Scene, pod)
	}
}

func arrivalsBehindAUser(t *testing.T, s *rig.Scene) {
	volume, user := bareBehindAUser(s)
	w := s.Deployment(3, rig.UsingClaim(volume), witnessed(s))
	awaitArrivals(w)
	s.AwaitEvent(t, s.Namespace, w.History()[0].UID, "FusePodSpared", "UserInTheWay", user.Name)
	// Without the user, the volume would be restaged under a taint.
	remove(w)
}

func remove(w *rig.Workload) {
	w.T.Helper()
	w.Do(w.T, http.MethodDelete, w.Path, nil)
	rig.Eventually(w.T, "the pods of "+w.Name+" to go", func() bool {
		return !slices.ContainsFunc(w.History(), func(p rig.PodHistory) bool { return !p.Gone })
	})
}

func arrivalsBeforeARepair(t *testing.T, s *rig.Scene) {
	volume, holds := s.Volume(rig.Restaging, "quirks", "unit-unmounts"), rig.WatchHolds(t, s.API, s.Node)
	staging := "/var/lib/kubelet" + rig.StagingFolder(rig.Restaging, volume) + "/globalmount"
	s.Deployment(1, rig.UsingClaim(volume)).AwaitWorking(nil, volume)
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "the staging directory to be bare", func() bool { return !s.Succeeds("grep " + staging + " /proc/mounts") })
	w := s.Deployment(2, rig.UsingClaim(volume), witnessed(s), rig.Grace(1))
	awaitArrivals(w)
	old := w.History()
	repair(s, volume, staging, "")
	awaitHealed(w, old, volume)
	if len(holds.All()) > 0 {
		t.Error("the node was tainted, though the driver has repaired the volume")
	}
}

func arrivalsInAnOutage(_ *testing.T, s *rig.Scene) {
	volume, user := bareBehindAUser(s)
	restore := s.SilenceAPI()
	w := s.Deployment(2, rig.UsingClaim(volume), witnessed(s), rig.Grace(1))
	awaitArrivals(w)
	old := w.History()
	deletePod(s, user.Pod)
	restore()
	awaitHealed(w, old, volume)
}

func publishesNothing(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), crashing)
	old := w.AwaitWorking(nil, volume)
	s.Touch(volume+"/.mount-nothing", "yes")
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "a replacement", func() bool { return len(w.History()) > 1 })
	awaitFailedStart(s, w.History()[1])
	s.Touch(volume+"/.mount-nothing", "")
	awaitHealed(w, old, volume)
}

// Unstaging says OK and leaves the dead mount, so the agent clears it. The driver then believes the volume to be staged.
func stagesNothingAfterAClear(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged, "quirks", "unstage-leaves-dead")
	w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), rig.Grace(1))
	old := w.AwaitWorking(nil, volume)
	s.Touch(volume+"/.stage-nothing", "yes")
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseMountCleared")
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseBackingOff", "NotHelping")
	awaitFailedStart(s, w.History()[len(w.History())-1])
	// This is the next step that "fusewatch status" gives.
	s.Touch(volume+"/.stage-nothing", "")
	deletePod(s, s.PodOn(t, s.Node, "app="+rig.Staged))
	awaitHealed(w, old, volume)
}

// The agent takes the driver for one that restores a missing staging mount when it publishes. Without a Secret it cannot.
func restoreFails(t *testing.T, s *rig.Scene) {
	volume, holds := s.Volume(rig.LikeS3, "quirks", "unit-unmounts,publish-needs-staging,unstage-leaves-dead"), rig.WatchHolds(t, s.API, s.Node)
	w := s.Deployment(2, rig.UsingClaim(volume), witnessed(s), rig.Grace(5), rig.Flags("-linger"))
	old := w.AwaitWorking(nil, volume)
	s.Kill(t, s.Node, volume)
	awaitHealed(w, old, volume)
	if len(holds.All()) != 1 || s.Deletes() > 2*len(old) {
		t.Errorf("that took %d holds and %d deletions", len(holds.All()), s.Deletes())
	}
}

func keptThroughARepair(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Repairing, "quirks", "repairs-on-top")
	w := s.Deployment(1, rig.Using(rig.Claim(volume), propagated), rig.Flags("-keep", "file"))
	old := w.AwaitWorking(nil, volume)
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "an outcome", func() bool { return len(s.Events(t, s.Namespace, old[0].UID)) > 0 })
	if told := s.Events(t, s.Namespace, old[0].UID)[0]; told.Reason != "FusePodDeleted" {
		t.Fatalf("the pod was told: %s", told.Message)
	}
	w.AwaitWorking(old, volume)
}
