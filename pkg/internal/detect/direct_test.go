package detect

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// withOneOfTwoDaemonsDead has a driver that advertises staging, and has just given the pods a and b a daemon each.
func withOneOfTwoDaemonsDead(t *testing.T) (n *node, b mounted) {
	n = newNode(t)
	n.staging()
	n.mount()
	b = fuse(41, n.target("b"))
	n.mount(fuse(40, n.target("a")), b)
	n.kill(40)
	n.want("a dead host fresh")
	return n, b
}

// Pod a has been replaced on the first verdict. A restage would now delete its replacement too.
func TestAVolumeThatWasServedDirectlyStaysSoAtTheNextDeath(t *testing.T) {
	t.Run("while the first dead mount is there", func(t *testing.T) {
		n, _ := withOneOfTwoDaemonsDead(t)
		n.kill(41)
		n.want("a dead host fresh", "b dead host fresh")
	})
	t.Run("after it has gone", func(t *testing.T) {
		n, b := withOneOfTwoDaemonsDead(t)
		delete(n.listed, 40)
		n.mount(b)
		n.want()
		n.kill(41)
		n.want("b dead host fresh")
	})
	t.Run("although the driver has given a pod another volume's bare directory", func(t *testing.T) {
		n, _ := withOneOfTwoDaemonsDead(t)
		n.stagings.handedOn[volume.Driver] = fault.Bare
		n.kill(41)
		n.want("a dead host fresh", "b dead host fresh")
	})
}

func TestWhatEndsTheBeliefThatAVolumeIsServedDirectly(t *testing.T) {
	for name, happen := range map[string]func(*node){
		"kubelet stages it anew": func(n *node) {
			// The old folder is kept, so that the new one cannot get its inode.
			folder := n.dir.StagingFolder(volume)
			n.check(os.Rename(folder, folder+".old"))
			n.staging()
		},
		"it gets a staging mount":           func(n *node) { n.mount(fuse(42, n.staging())) },
		"a pod is given the bare directory": func(n *node) { n.mount(mounted{device: 1, path: n.target("new")}) },
	} {
		t.Run(name, func(t *testing.T) {
			n, _ := withOneOfTwoDaemonsDead(t)
			clear(n.listed)
			n.mount()
			happen(n)
			n.mount(fuse(42, n.target("c")))
			n.kill(42)
			n.want("c dead host bare")
		})
	}
}

// A driver has staged the volume twice, and both daemons have unmounted their staging mounts and ended.
func TestTwoDeadConnectionsFromBeforeTheAgentsStartProveNothing(t *testing.T) {
	n := newNode(t)
	n.staging()
	n.mount(fuse(40, n.target("a")), fuse(41, n.target("b")))
	n.ended(n.conns[41], fault.Scan, n.conns[41].opened)
	n.kill(40)
	n.kill(41)
	n.want("a dead host bare", "b dead host bare")
}

func TestADeadConnectionThatStaysDoesNotOutweighALaterStagingMount(t *testing.T) {
	n := newNode(t)
	staging := n.staging()
	n.mount()
	a, b := fuse(40, n.target("a")), fuse(41, n.target("b"))
	n.mount(a)
	n.ended(n.conns[40], fault.Scan, time.Now().Add(2*unmountingTime))
	n.probe(40, probe.Failed)
	n.want("a dead host fresh")
	n.mount(a, b, fuse(41, staging))
	n.mount(a, b)
	n.kill(41)
	n.want("a dead host bare", "b dead host bare")
}

// The volume's one daemon lost its staging mount before the agent started.
func TestTheDeathOfAPodsOtherVolumeProvesNothing(t *testing.T) {
	n := newNode(t)
	n.staging()
	a, b, other := fuse(40, n.target("a")), fuse(40, n.target("b")), fuse(41, string(n.dir)+"/pods/a/volumes/vendor~driver/direct")
	n.mount(a, b, other)
	n.kill(41)
	ofA := fault.Use{Pod: "a", Kind: fault.CSI, Name: filepath.Base(filepath.Dir(a.path)), Volume: volume, Path: a.path}
	n.viewed(view{sightings: map[uint64][]sighting{n.conns[41].id: {{pod: "a", path: "/other"}}}, records: map[fault.PodUID][]fault.Use{"a": {ofA}}})
	n.mount(b)
	delete(n.listed, 41)
	n.mount(b)
	n.kill(40)
	n.want("b dead host bare")
}

// The table is read before fusectl, so a plug, or a daemon that has ended already, seems to be up for a moment.
func TestAConnectionThatIsDeadWhenFirstListedIsNoSurvivor(t *testing.T) {
	n := newNode(t)
	n.staging()
	b := fuse(40, n.target("b"))
	n.mount(b)
	n.kill(40)
	n.want("b dead host bare")
	n.mount(b, mounted{41, n.target("a"), mounts.PlugSource})
	n.kill(41)
	n.want("a dead host bare", "b dead host bare")
}

// The volume's one daemon lost its staging mount before the agent started.
func TestOnlyAVolumesOwnDeadMountCountsAsASecondDaemon(t *testing.T) {
	for name, other := range map[string]func(*node) mounted{
		"a plug":         func(n *node) mounted { return mounted{41, n.target("a"), mounts.PlugSource} },
		"a nested mount": func(n *node) mounted { return fuse(41, n.target("a")+"/nested") },
		"a subPath": func(n *node) mounted {
			n.target("a")
			return fuse(41, string(n.dir)+"/pods/a/volume-subpaths/pv/app/0")
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.staging()
			b := fuse(40, n.target("b"))
			n.mount(b, other(n))
			n.kill(41)
			n.snapshot()
			n.mount(b) // a container keeps the connection
			n.snapshot()
			delete(n.listed, 41)
			n.mount(b)
			n.kill(40)
			n.want("b dead host bare")
		})
	}
}
