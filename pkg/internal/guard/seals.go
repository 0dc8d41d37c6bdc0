package guard

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

func (p *pass) seal(t *target) bool {
	if !p.worked(t.Path, p.disk.Seal(t.Path)) {
		return false
	}
	t.sealed = cmp.Or(t.sealed, time.Now())
	return true
}

func (p *pass) adoptSeal(t *target) {
	directory, err := p.disk.Inspect(t.Path)
	if directory.Sealed {
		t.sealed = cmp.Or(t.sealed, time.Now())
	}
	answered := err == nil || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
	t.inspected = directory.Sealed || answered && !t.claimed
}

func (p *pass) lift(t *target) {
	if !t.sealed.IsZero() && p.worked(t.Path, p.disk.Unseal(t.Path)) {
		t.sealed, t.bound, t.kept, t.hasFiles = time.Time{}, false, fault.Kept{}, false
	}
}

// liftSeals is for the targets that have a mount again. A seal would keep kubelet from ever removing one.
// It reads what pods control, and so comes after all that is urgent.
func (p *pass) liftSeals(targets []*target) {
	for _, t := range targets {
		if t.sealed.IsZero() || t.claimed {
			continue
		}
		top, mounted := p.table.Top(t.Path)
		if justUnbound := kubelet.IsBindOfStaging(top, t.volume) && p.guards(t); mounted && !justUnbound {
			p.liftIfFree(t)
		}
	}
}

func (p *pass) liftIfFree(t *target) {
	directory, _ := p.disk.Inspect(t.Path)
	use := p.useOf(t.Path, directory, t)
	if t.bound, t.kept = use.bound, t.kept.Now(use.keeper); use.any() {
		p.unsettled = true
	} else {
		p.lift(t)
	}
}

// use is how a pod has a bare directory.
type use struct {
	bound, mayBind bool
	keeper         string // names a process that has it open, or works in it
}

func (u use) any() bool { return u.bound || u.mayBind || u.keeper != "" }

// useOf looks for the directory beneath a path in the pod of a target.
func (p *pass) useOf(path string, directory bare.Directory, t *target) use {
	folder, processes := p.table.FolderBeneath(path), p.processesOf(t.Pod)
	anyTable := func(shows func(*mounts.Table) bool) bool {
		read := map[string]bool{}
		return slices.ContainsFunc(processes, func(process kubelet.Process) bool {
			isFirst := !read[process.Namespace]
			read[process.Namespace] = true
			return isFirst && process.MayHave(shows)
		})
	}
	// A runtime binds a container's volumes from a copy of the host's mounts. crun makes that copy private, so a target
	// that was bare stays bare in it. That is asked first, since a bind that is made between the two readings would be missed.
	mayBind := anyTable(func(table *mounts.Table) bool { return table.FolderAt(t.Path) == folder })
	if bound := anyTable(func(table *mounts.Table) bool { return len(table.PathsOf(folder)) > 0 }); bound || mayBind {
		return use{bound: bound, mayBind: mayBind}
	}
	return use{keeper: kubelet.Lost{Directory: directory.ID}.KeptBy(processes)}
}

func (g *Guard) findStagingSeals() {
	disk := bare.NewDisk(g.Dir)
	defer disk.Close()
	for _, volume := range g.Dir.Stagings() {
		path := g.Dir.StagingPathOf(volume)
		if directory, _ := disk.Inspect(path); directory.Sealed {
			g.stagingSeals = append(g.stagingSeals, path)
			g.evidence.add(fault.KnownVolume{ID: volume, Staged: true})
		}
	}
}

func (p *pass) liftStagingSeals(targets []*target) {
	p.stagingSeals = slices.DeleteFunc(p.stagingSeals, func(path string) bool {
		directory, _ := p.disk.Inspect(path)
		inUse := slices.ContainsFunc(targets, func(t *target) bool {
			return p.Dir.StagingPathOf(t.volume) == path && p.useOf(path, directory, t).any()
		})
		p.unsettled = p.unsettled || inUse
		return !inUse && p.disk.Unseal(path) == nil
	})
}
