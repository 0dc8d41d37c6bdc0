package guard

import (
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// target is a pod's CSI volume or flexVolume for which kubelet has a folder.
type target struct {
	fault.Use
	volume fault.VolumeID // empty until the record has been read
	// A target that a job has claimed is sealed like any other. It is not plugged, set aside or unsealed.
	claimed bool
	// inspected is false while the directory may have a seal that is not the guard's own: an earlier agent's, or a job's.
	inspected bool
	sealed    time.Time // zero if it is not
	bound     bool
	kept      fault.Kept
	wasBind   bool // its plug stands for a bind of the bare staging directory
	// told is set from a plug until the next real mount. Each attempt at a remount takes the plug off.
	told bool
	// hasFiles is set if they could not be set aside. A plug would hide them, so the seal has to do.
	hasFiles bool
}

// pass is one look at every target.
type pass struct {
	*Guard
	orders *fault.Orders
	table  *mounts.Table
	disk   *bare.Disk
	// processes is read when first needed, and so after the table. A pod whose target is unpublished in the ordinary way has none by then.
	processes map[fault.PodUID][]kubelet.Process
	// unsettled is set if a process that starts or ends would call for another pass.
	unsettled bool
	failures  map[string]bool
}

// pass protects every target before it plugs any, since a plug costs a reading of the table.
func (g *Guard) pass(patience time.Duration) (unsettled bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	table, err := g.Tables.Table()
	if err != nil {
		g.Log.Error("the guard cannot read the mount table", "error", err)
		return true
	}
	p := &pass{Guard: g, orders: g.orders.Load(), table: table, disk: bare.NewDisk(g.Dir), failures: map[string]bool{}}
	defer p.disk.Close()
	targets, stagings := g.listTargets(), g.Dir.Stagings()
	p.learn(targets, stagings)

	var toPlug []*target
	for _, t := range targets {
		if p.protect(t, patience) && !t.claimed && !t.hasFiles {
			toPlug = append(toPlug, t)
		}
	}
	for _, t := range toPlug {
		p.plug(t)
	}
	if g.evidence.hasNews {
		g.evidence.hasNews = false
		g.remember(g.evidence.list())
	}
	p.rescueStagings(stagings, toPlug)
	p.liftSeals(targets)
	p.liftStagingSeals(targets)
	g.lastFailures = p.failures
	g.anyClaimed = slices.ContainsFunc(targets, func(t *target) bool { return t.claimed })
	g.publish(reportOn(targets))
	return p.unsettled
}

// protect reports whether a target is now due for a plug.
func (p *pass) protect(t *target, patience time.Duration) (due bool) {
	if !t.inspected {
		p.adoptSeal(t)
	}
	top, mounted := p.table.Top(t.Path)
	switch {
	case !mounted:
		// A seal that is there already is seen through, whatever the orders are now.
		return (p.guards(t) || !t.sealed.IsZero()) && p.protectBare(t, patience)
	case kubelet.IsBindOfStaging(top, t.volume) && p.guards(t):
		return p.unbind(t, top)
	default:
		t.wasBind, t.told = t.wasBind && top.Plug, t.told && top.Plug
		return false
	}
}

func (p *pass) guards(t *target) bool {
	return p.evidence.of(t.volume).ID != "" && p.orders.Guards(t.Pod, t.volume)
}

func (p *pass) protectBare(t *target, patience time.Duration) (due bool) {
	directory, err := p.disk.Inspect(t.Path)
	if errors.Is(err, unix.ENOTDIR) {
		return false // the driver publishes a link
	}
	p.unsettled = true
	if t.claimed && directory.HasFiles {
		return false // the job is setting them aside, which a seal would prevent
	}
	t.hasFiles = directory.HasFiles && !p.setTargetAside(t)
	if !t.claimed && len(p.processesOf(t.Pod)) == 0 {
		p.lift(t) // the pod is ending, or has yet to start
		return false
	}
	return !p.seal(t) || time.Since(t.sealed) >= patience
}

// unbind does not wait for a process: the container is about to be created.
func (p *pass) unbind(t *target, bind mounts.Mount) (due bool) {
	p.unsettled = true
	p.seal(t)
	if !p.worked(t.Path, bare.Unbind(bind)) {
		return false
	}
	t.wasBind = true
	p.evidence.add(fault.KnownVolume{ID: t.volume, Staged: strings.HasSuffix(bind.Origin().Path, "/globalmount")})
	if directory, _ := p.disk.Inspect(t.Path); directory.HasFiles && !t.claimed {
		t.hasFiles = !p.setTargetAside(t)
		p.seal(t)
	}
	return true
}

func (p *pass) plug(t *target) {
	plugged, err := bare.Plug(t.Path, bare.Dead, p.Tables)
	if p.worked(t.Path, err) && plugged && !t.told {
		t.told = true
		p.Tell(fault.MountChange{Action: fault.PlugTarget, Path: t.Path}, t.Pod)
	}
}

func (p *pass) processesOf(pod fault.PodUID) []kubelet.Process {
	if p.processes == nil {
		p.processes = p.Dir.ProcessesByPod()
	}
	return p.processes[pod]
}

// worked logs a path's error, unless the last pass had one there too.
func (p *pass) worked(path string, err error) bool {
	if err == nil {
		return true
	}
	if p.failures[path] = true; !p.lastFailures[path] {
		p.Log.Warn("the guard cannot protect a directory; trying again", "path", path, "error", err)
	}
	return false
}

// listTargets reads each of kubelet's records once.
func (g *Guard) listTargets() (targets []*target) {
	listed := make(map[string]*target, len(g.targets))
	for _, use := range g.Dir.AllTargets() {
		t := g.target(use)
		switch {
		case t.volume != "":
		case t.Kind == fault.Flex:
			t.volume = use.FlexID()
		default:
			t.Volume, _ = kubelet.ReadVolume(strings.TrimSuffix(t.Path, "/mount"))
			t.volume = t.Volume.ID()
		}
		listed[t.Path], targets = t, append(targets, t)
	}
	g.targets = listed
	return targets
}

func (g *Guard) target(use fault.Use) *target {
	if g.targets[use.Path] == nil {
		g.targets[use.Path] = &target{Use: use}
	}
	return g.targets[use.Path]
}

func reportOn(targets []*target) (report fault.Guarded) {
	for _, t := range targets {
		// A seal counts as a dead mount, whose pod may be deleted. A pod whose files are still in its folder must not be.
		if !t.sealed.IsZero() && !t.hasFiles {
			report.Seals = append(report.Seals, fault.Seal{Use: t.Use, Since: t.sealed, Bound: t.bound, Kept: t.kept})
		}
		if t.wasBind {
			report.BareBinds = append(report.BareBinds, t.Use)
		}
	}
	return report
}
