package detect

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

var volume = fault.Volume{Driver: "driver", Handle: "handle"}

// node feeds the records with observations of a kubelet directory on disk, and of a mount table that is only text.
type node struct {
	*records
	t       *testing.T
	dir     kubelet.Dir
	listed  map[fault.Device]listed
	lastID  uint64
	version uint64
}

// mounted is one line of a mount table. Device 1 is the node's disk.
type mounted struct {
	device       fault.Device
	path, source string
}

func newNode(t *testing.T) *node {
	dir := kubelet.Dir(t.TempDir())
	n := &node{records: newRecords(dir, drivers.NewTracker(dir), profile.BuiltIn), t: t, dir: dir, listed: map[fault.Device]listed{}}
	t.Cleanup(n.stagings.attempts.Close)
	return n
}

func (n *node) check(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) record(folder string) {
	n.check(os.MkdirAll(folder, 0o755))
	n.check(os.WriteFile(folder+"/vol_data.json", fmt.Appendf(nil, `{"driverName":%q,"volumeHandle":%q}`, volume.Driver, volume.Handle), 0o644))
}

func (n *node) target(pod string) string {
	folder := string(n.dir) + "/pods/" + pod + "/volumes/kubernetes.io~csi/pv"
	n.record(folder)
	return folder + "/mount"
}

func (n *node) staging() string {
	n.record(n.dir.StagingFolder(volume))
	return n.dir.StagingPath(volume)
}

// mount makes the table consist of some mounts. One at the same path as the last is on top of that.
func (n *node) mount(all ...mounted) {
	var text strings.Builder
	text.WriteString("1 0 8:1 / / rw - ext4 disk rw\n")
	for i, m := range all {
		parent := 1
		if i > 0 && all[i-1].path == m.path {
			parent = i + 1
		}
		if m.device == 1 {
			fmt.Fprintf(&text, "%d %d 8:1 /staging/globalmount %s rw - ext4 disk rw\n", i+2, parent, m.path)
			continue
		}
		fmt.Fprintf(&text, "%d %d %v / %s rw - fuse %s rw,allow_other\n", i+2, parent, m.device, m.path, m.source)
		if _, known := n.listed[m.device]; !known {
			n.connect(m.device)
		}
	}
	l := newLayout(mounts.Parse([]byte(text.String())), n.dir, false, n.layout)
	n.version++
	l.version = n.version
	n.tablesRead(tables{listed: n.listed, layout: l})
}

func fuse(device fault.Device, path string) mounted { return mounted{device, path, "daemon"} }

func (n *node) connect(device fault.Device) {
	n.lastID++
	n.listed[device] = listed{id: n.lastID, device: device, opened: time.Now()}
}

func (n *node) probe(device fault.Device, outcome probe.Outcome) {
	c := n.conns[device]
	n.probed(c, probed{Result: probe.Result{Outcome: outcome}, path: c.site.mounts[0].Path, tableVersion: n.version})
}

func (n *node) kill(device fault.Device) {
	n.ended(n.conns[device], fault.Scan, time.Now())
	n.probe(device, probe.Failed)
}

func (n *node) snapshot() *fault.Snapshot {
	n.judgeStagings()
	return n.assemble(false)
}

// want compares the faults, each written as pod, state, place and supply.
func (n *node) want(faults ...string) {
	n.t.Helper()
	var got []string
	for _, f := range n.snapshot().Faults {
		got = append(got, strings.TrimSpace(fmt.Sprint(f.Pod, " ", f.State, " ", f.Where, " ", f.Supply)))
	}
	if slices.Sort(got); !slices.Equal(got, faults) {
		n.t.Errorf("the faults are %q, want %q", got, faults)
	}
}

func TestOnlyAFailedProbeOfAnEndedConnectionIsADeath(t *testing.T) {
	for _, c := range []struct {
		ended   bool
		outcome probe.Outcome
		want    fault.State
	}{
		{true, probe.Failed, fault.Dead}, {false, probe.Failed, fault.Failing}, {true, probe.Answered, fault.Healthy},
		{false, probe.Late, fault.Hung}, {true, probe.Unreachable, fault.Unknown},
	} {
		n := newNode(t)
		if n.mount(fuse(40, n.target("a"))); c.ended {
			n.ended(n.conns[40], fault.Scan, time.Now())
		}
		n.probe(40, c.outcome)
		if s := n.snapshot(); s.Connections[0].State != c.want || (len(s.Leftovers) > 0) != (c.want == fault.Dead) {
			t.Errorf("%+v gave %s and the leftovers %v", c, s.Connections[0].State, s.Leftovers)
		}
	}
}

func TestANewConnectionInheritsNothingFromItsNumber(t *testing.T) {
	n := newNode(t)
	n.mount(fuse(40, n.target("a")))
	earlier := trigger.Teardown{Device: 40, Time: time.Now()}
	n.kill(40)
	n.want("a dead host fresh")

	n.connect(40)
	n.mount(fuse(40, n.target("b")))
	if n.tornDown(earlier) != nil {
		t.Error("the first connection's event has ended the second")
	}
	n.want()
}

func TestTheSupplyOfAStagedVolume(t *testing.T) {
	n := newNode(t)
	staging, a := n.staging(), n.target("a")
	n.mount(fuse(40, staging), fuse(40, a))
	n.kill(40)
	n.want("a dead host dead")
	first := n.snapshot().Stagings[volume]

	// kubelet has restarted, and is in the middle of writing its records again.
	n.check(os.Truncate(filepath.Dir(staging)+"/vol_data.json", 0))
	n.check(os.Truncate(filepath.Dir(a)+"/vol_data.json", 0))
	n.mount(fuse(40, staging), fuse(40, a))
	n.want("a dead host dead")

	n.mount(fuse(40, a))
	n.staging()
	n.want("a dead host bare")

	n.mount(mounted{41, staging, mounts.PlugSource}, fuse(40, a))
	n.want("a dead host")
	n.kill(41)
	n.want("a dead host dead")
	if now := n.snapshot().Stagings[volume]; now.Serial != first.Serial || !now.Condition.Plug || !slices.Equal(now.Pods, []fault.PodUID{"a"}) {
		t.Errorf("the staging went from %+v to %+v", first, now)
	}

	n.mount(fuse(42, staging), fuse(40, a))
	n.want("a dead host fresh")
}

func TestABareStagingIsFollowedUntilKubeletUnstagesIt(t *testing.T) {
	n := newNode(t)
	folder := filepath.Dir(n.staging())
	n.mount(fuse(40, n.target("a")))
	n.kill(40)
	n.mount()
	if s := n.snapshot().Stagings[volume]; s.Supply != fault.Bare || s.Vacant.IsZero() || s.Watched.IsZero() || !s.Tried.IsZero() {
		t.Errorf("with no pod left, the staging is %+v", s)
	}
	_, err := kubelet.ReadVolume(folder)
	if n.check(err); n.snapshot().Stagings[volume].Tried.IsZero() {
		t.Error("kubelet's attempt to unstage went unnoticed")
	}
	n.stageAgain()
	n.wantNoBrokenStaging()
}

func TestAnEmptyStagingDirectoryIsNotAlwaysBare(t *testing.T) {
	for name, arrange := range map[string]func(*node) []mounted{
		"the driver serves each pod by itself": func(n *node) []mounted { return []mounted{fuse(40, n.target("a")), fuse(41, n.target("b"))} },
		"it has been seen to": func(n *node) []mounted {
			n.stagings.tracker.Saw(volume.Driver, drivers.ServesUnstaged)
			return []mounted{fuse(40, n.target("a"))}
		},
		"the mount is nested in the volume": func(n *node) []mounted { return []mounted{fuse(40, n.target("a")+"/nested")} },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.staging()
			n.mount(arrange(n)...)
			n.kill(40)
			n.want("a dead host fresh")
		})
	}
}

func TestADeathAfterAChangeOfMountsNamesOnlyWhatWasProbed(t *testing.T) {
	n := newNode(t)
	table := []mounted{fuse(40, n.target("a")), fuse(40, n.target("b")), fuse(40, n.staging())}
	n.mount(table...)
	n.version++
	n.kill(40)
	n.want("a dead host")
	n.mount(table...)
	n.want("a dead host dead", "b dead host dead")
}

func TestAPodsDirectVolumeWaitsForTheVerdictOnItsStagedOne(t *testing.T) {
	n := newNode(t)
	n.mount(fuse(40, n.staging()), fuse(40, n.target("a")), fuse(41, string(n.dir)+"/pods/a/volumes/vendor~driver/direct"))
	n.ended(n.conns[40], fault.Scan, time.Now())
	n.kill(41)
	n.want("a dead host")
	n.probe(40, probe.Failed)
	n.want("a dead host dead", "a dead host fresh")
}

func TestABindThatIsFirstSeenAfterItsConnectionHasEndedMayBeStaged(t *testing.T) {
	n := newNode(t)
	n.staging()
	n.connect(40)
	n.mount()
	n.ended(n.conns[40], fault.Scan, time.Now())
	table := fuse(40, n.target("a"))
	n.mount(table)
	n.version++
	n.probe(40, probe.Failed)
	n.want("a dead host")
	n.mount(table)
	n.want("a dead host bare")
}

func TestADeadMountThatOnlyAContainerHas(t *testing.T) {
	n := newNode(t)
	n.staging()
	n.target("a")
	n.connect(40)
	n.mount()
	c := n.conns[40]
	n.ended(c, fault.Scan, time.Now())
	n.viewed(view{sightings: map[uint64][]sighting{c.id: {{pod: "a", path: "/data"}}}, records: map[fault.PodUID][]fault.Use{"a": n.dir.CSIUses()}})
	n.want("a dead container")
	if supply := n.snapshot().Containers.Supplies[volume]; supply != fault.Bare {
		t.Errorf("the supply is %q", supply)
	}
	n.viewed(view{searched: n.interest().had, sightings: map[uint64][]sighting{c.id: nil}})
	if n.want(); len(n.interest().ended) > 0 {
		t.Error("containers are still searched for a connection that none has")
	}
}

func TestAPlugDoesNotHideThatAPodWasOnTheBareDirectory(t *testing.T) {
	n := newNode(t)
	n.stagings.tracker.Saw(volume.Driver, drivers.MountsStaging)
	staging, a := n.staging(), n.target("a")
	n.mount(mounted{device: 1, path: a})
	n.want("a missing host fresh")
	n.mount(mounted{41, staging, mounts.PlugSource}, mounted{device: 1, path: a}, mounted{41, a, mounts.PlugSource})
	n.kill(41)
	n.want("a missing host dead")
}

func TestADeadMountElsewhereInAPodsFolderIsOnlyALeftover(t *testing.T) {
	n := newNode(t)
	path := string(n.dir) + "/pods/a/volumes/kubernetes.io~empty-dir/scratch/remote"
	n.mount(fuse(40, path))
	n.kill(40)
	n.want()
	if got, want := n.snapshot().Leftovers, (fault.Leftover{Kind: fault.DeadMount, Pod: "a", Path: path, Device: 40}); len(got) != 1 || got[0] != want {
		t.Errorf("the leftovers are %+v", got)
	}
}
