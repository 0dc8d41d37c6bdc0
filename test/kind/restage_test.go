//go:build rig

package kind

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func witness(s *rig.Scene) string { return "/" + s.Namespace + ".wrote-to-disk" }

// witnessed has the app leave word if what it writes to is not on FUSE.
func witnessed(s *rig.Scene) rig.PodOption {
	return func(p *corev1.Pod) {
		rig.With(rig.HostPath("/fixture"), rig.At("/fixture"))(p)
		rig.Flags("-witness", "/fixture"+witness(s))(p)
	}
}

func wantNoWriteToDisk(s *rig.Scene) {
	s.T.Helper()
	if rig.Exists(s.Shared + witness(s)) {
		s.T.Fatalf("a container wrote to the node's disk")
	}
}

// awaitHealed is AwaitWorking for witnessed pods.
func awaitHealed(w *rig.Workload, old []rig.PodHistory, volumes ...string) {
	w.T.Helper()
	rig.Eventually(w.T, w.Name+" to be healed", func() bool {
		healed := len(w.Working(old, volumes...)) == w.Replicas
		wantNoWriteToDisk(w.Scene)
		return healed
	})
}

// awaitHealedInOneRound also wants one hold, which has ended, and one deletion for each old pod.
func awaitHealedInOneRound(t *testing.T, w *rig.Workload, holds *rig.Log[time.Time], old []rig.PodHistory, volume string) {
	t.Helper()
	rig.Eventually(t, w.Name+" to be healed", func() bool {
		wantNoWriteToDisk(w.Scene)
		return len(w.Working(old, volume)) == w.Replicas || len(holds.All()) > 1
	})
	if len(holds.All()) != 1 || w.Tainted(t, w.Node) {
		t.Fatalf("%d holds, want 1, and no taint afterwards", len(holds.All()))
	}
	wantDeletes(t, w.Scene, len(old))
}

func bare(s *rig.Scene, volume string) bool {
	s.T.Helper()
	return !s.Succeeds("grep " + s.Staging(volume) + "/globalmount /proc/mounts")
}

// slowRestage is a restage over a bare staging directory, whose deleted users
// linger until told. If the taint lapses, their replacements write to the node's disk.
type slowRestage struct {
	*rig.Workload
	volume string
	old    []rig.PodHistory
	holds  *rig.Log[time.Time]
}

// prepareRestage starts the users. The hold's deadline will be two minutes away.
func prepareRestage(s *rig.Scene, replicas int) *slowRestage {
	s.T.Helper()
	r := &slowRestage{volume: s.Volume(rig.Staged, "quirks", "unit-unmounts"), holds: rig.WatchHolds(s.T, s.API, s.Node)}
	s.Touch(r.volume+".linger", "yes")
	s.T.Cleanup(r.endUsers)
	r.Workload = s.Deployment(replicas, rig.UsingClaim(r.volume), witnessed(s), rig.Flags("-linger-while", "/fixture/"+r.volume+".linger"), rig.Grace(90))
	r.old = r.AwaitWorking(nil, r.volume)
	return r
}

func (r *slowRestage) begin() *slowRestage {
	r.T.Helper()
	r.Kill(r.T, r.Node, r.volume)
	for _, pod := range r.old {
		r.AwaitEvent(r.T, r.Namespace, pod.UID, "FusePodDeleted", "node is held")
	}
	rig.Eventually(r.T, "the staging directory to be bare", func() bool { return bare(r.Scene, r.volume) })
	return r
}

func (r *slowRestage) wantStillHeld() {
	r.T.Helper()
	rig.Throughout(r.T, 3*time.Second, "the taint stays on without a lapse", func() bool { return r.Tainted(r.T, r.Node) && len(r.holds.All()) == 1 })
}

// endUsers lets kubelet unstage the volume.
func (r *slowRestage) endUsers() {
	r.T.Helper()
	r.Touch(r.volume+".linger", "")
}

// finish checks that the hold is still on, and that it ends well.
func (r *slowRestage) finish(t *testing.T) {
	t.Helper()
	r.wantStillHeld()
	r.endUsers()
	r.awaitRelease()
	awaitHealedInOneRound(t, r.Workload, r.holds, r.old, r.volume)
}

func (r *slowRestage) awaitRelease() {
	r.T.Helper()
	rig.Within(r.T, 40*time.Second, "the taint to go, well before its deadline", func() bool { return !r.Tainted(r.T, r.Node) })
}
