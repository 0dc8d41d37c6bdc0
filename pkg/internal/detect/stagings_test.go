package detect

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// stageAgain is kubelet unstaging the volume, and beginning to stage it for a new pod. The driver has yet to mount it.
func (n *node) stageAgain() {
	// The old folder is kept, so that the new one cannot get its inode.
	folder := n.dir.StagingFolder(volume)
	n.check(os.Rename(folder, folder+".old"))
	n.staging()
}

// backdateDeath stands for the time that a hold takes. A folder's time of birth is only as exact as the kernel's tick.
func (n *node) backdateDeath(device fault.Device) {
	n.conns[device].noticed = time.Now().Add(-time.Second)
}

func (n *node) wantNoBrokenStaging() {
	n.t.Helper()
	if s, broken := n.snapshot().Stagings[volume]; broken {
		n.t.Errorf("the volume's next staging is taken for broken: %+v", s)
	}
}

// Another agent can end a hold while this one's survey is under way. The survey then shows pods that have gone.
func TestALateSurveyDoesNotBlameTheNextStagingForAnOldDeath(t *testing.T) {
	for name, arrives := range map[string]func(n *node, target string){
		"its table":              func(n *node, target string) { n.mount(fuse(40, target)) },
		"its view of containers": func(n *node, _ string) { n.viewed(view{started: time.Now()}) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			target := n.target("a")
			n.mount(fuse(40, n.staging()), fuse(40, target))
			n.mount(fuse(40, target))
			n.kill(40)
			n.want("a dead host bare")

			n.backdateDeath(40)
			n.check(os.RemoveAll(filepath.Dir(target)))
			n.stageAgain()
			n.wantNoBrokenStaging()
			arrives(n, target)
			n.wantNoBrokenStaging()
		})
	}
}

// kubelet also makes a new folder after a failed stage. A driver that remembers the volume then says OK, and mounts nothing.
func TestANewStagingFolderIsBareWhileAPodStillHasTheDeadMount(t *testing.T) {
	n := newNode(t)
	n.staging()
	table := fuse(40, n.target("a"))
	n.mount(table)
	n.kill(40)
	n.backdateDeath(40)
	n.stageAgain()
	n.snapshot()
	n.mount(table)
	n.want("a dead host bare")
}

func TestTheNextStagingIsBrokenIfItsDriverMountsTheDeadConnectionAgain(t *testing.T) {
	n := newNode(t)
	old := n.target("a")
	n.mount(fuse(40, n.staging()), fuse(40, old))
	n.kill(40)
	n.backdateDeath(40)
	n.check(os.RemoveAll(filepath.Dir(old)))
	n.stageAgain()

	target := n.target("b")
	n.mount(fuse(40, n.staging()), fuse(40, target))
	n.want("b dead host dead")
	n.mount(fuse(40, target))
	n.snapshot()
	n.viewed(view{started: time.Now()})
	n.want("b dead host bare")
}
