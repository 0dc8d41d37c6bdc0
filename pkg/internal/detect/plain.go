package detect

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// plain is a pod's FUSE volume that is a directory on the node's disk.
type plain struct {
	fault.Use
	directory string // on the host
}

// plainDirectory returns the volume in whose place a container has a mount of the node's disk.
func (w *viewer) plainDirectory(targets []fault.Use, m mounts.Mount) (plain, bool) {
	for _, use := range targets {
		if directory, is := w.dir.PlainDirectory(m, use); is {
			return plain{use, directory}, true
		}
	}
	return plain{}, false
}

// fuseTargets lists, by pod, the targets that have a FUSE mount or should have one.
func (w *viewer) fuseTargets(l *layout) map[fault.PodUID][]fault.Use {
	targets := slices.Clone(l.bareUses)
	for _, use := range l.uses {
		if l.occupied(use.Path) {
			targets = append(targets, use)
		}
	}
	for _, use := range w.vacated {
		targets = append(targets, use)
	}
	for _, seal := range w.guarded.Seals {
		targets = append(targets, seal.Use)
	}
	return byPod(targets)
}

// addPlainDirectories adds the pods that have a directory in place of a mount. One that is sealed is as good as a dead mount.
func (r *records) addPlainDirectories(s *fault.Snapshot) {
	dir, noticed := r.stagings.dir, map[plain]time.Time{}
	add := func(p plain, where fault.Where) {
		f := fault.Fault{Use: p.Use, Where: where, Supply: r.supplyOf(p.Volume), KubeletMade: true, Directory: p.directory}
		noticed[p] = cmp.Or(r.plainSince[p], time.Now())
		f.Condition = fault.Condition{State: fault.Missing, Began: noticed[p], Noticed: noticed[p]}
		if !knownToServeFUSE(p.Volume.Driver, r.stagings.profiles(), r.stagings.tracker) {
			f.Detail = "the agent has seen no FUSE mount of this driver"
		}
		f.SetAside = strings.HasPrefix(p.directory, dir.Stranded())
		s.Faults = append(s.Faults, f)
	}
	for _, use := range r.layout.bareUses {
		add(plain{use, dir.StagingPath(use.Volume)}, fault.OnHost)
	}
	sealed := map[string]bool{}
	for _, seal := range r.view.guarded.Seals {
		sealed[seal.Path] = true
		if isMounted := slices.Contains(r.view.plain, plain{seal.Use, seal.Path}); isMounted || seal.Kept.By != "" {
			s.Faults = append(s.Faults, fault.Fault{
				Use: seal.Use, Where: fault.InContainer, Supply: r.supplyOf(seal.Volume), KubeletMade: true, Kept: seal.Kept, Condition: sealCondition(seal),
			})
		}
	}
	for _, p := range r.view.plain {
		if !sealed[p.directory] {
			add(p, fault.InContainer)
		}
	}
	r.plainSince = noticed
}

func sealCondition(seal fault.Seal) fault.Condition {
	return fault.Condition{State: fault.Dead, Plug: true, Trigger: fault.Scan, Began: seal.Since, Noticed: seal.Since}
}
