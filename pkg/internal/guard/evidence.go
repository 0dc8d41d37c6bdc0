package guard

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// maxKnown bounds the evidence, and so the journal. A volume that is forgotten while it has a mount is learnt again in the same pass.
const maxKnown = 4096

// evidence has the volumes that have been FUSE on this node. It outlasts their mounts, since a driver may fail to make the next one.
type evidence struct {
	known map[fault.VolumeID]fault.KnownVolume
	order []fault.VolumeID // the oldest first
	// hasNews is set until the volumes have been remembered.
	hasNews bool
}

// of is zero for a volume that is not known.
func (e *evidence) of(volume fault.VolumeID) fault.KnownVolume { return e.known[volume] }

func (e *evidence) add(volume fault.KnownVolume) {
	old, known := e.known[volume.ID]
	if volume.ID == "" || known && (old.Staged || !volume.Staged) {
		return
	}
	if e.known == nil {
		e.known = map[fault.VolumeID]fault.KnownVolume{}
	}
	if e.known[volume.ID] = volume; !known {
		e.order = append(e.order, volume.ID)
	}
	e.hasNews = true
}

func (e *evidence) forgetOldest() {
	excess := max(0, len(e.order)-maxKnown)
	for _, volume := range e.order[:excess] {
		delete(e.known, volume)
	}
	e.order = slices.Delete(e.order, 0, excess)
}

func (e *evidence) list() (all []fault.KnownVolume) {
	for _, volume := range e.order {
		all = append(all, e.known[volume])
	}
	return all
}

// learn goes by the volume and not by its driver, which may serve other kinds of volume too.
func (p *pass) learn(targets []*target, stagings []fault.VolumeID) {
	p.evidence.forgetOldest()
	for _, volume := range stagings {
		if top, _ := p.table.Top(p.Dir.StagingPathOf(volume)); top.IsFUSE() {
			p.evidence.add(fault.KnownVolume{ID: volume, Staged: true})
		}
	}
	for _, t := range targets {
		if p.evidence.of(t.volume).ID != "" {
			continue
		}
		if top, _ := p.table.Top(t.Path); top.IsFUSE() || p.orders.FUSE[t.volume] {
			p.evidence.add(fault.KnownVolume{ID: t.volume})
		}
	}
}
