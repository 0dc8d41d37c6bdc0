package detect

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// stagings follows each broken staged volume until kubelet unstages it or its driver repairs it.
type stagings struct {
	dir      kubelet.Dir
	tracker  *drivers.Tracker
	attempts kubelet.UnstageWatch
	broken   map[fault.Volume]*staging
	serial   uint64
}

type staging struct {
	fault.Staging
	id kubelet.StagingID
}

// suspectStagings looks at the staging of each volume that a dead connection serves.
func (r *records) suspectStagings(c *conn) {
	if c.state != fault.Dead || r.outdated(c) {
		return
	}
	var volumes []fault.Volume
	if c.site != nil {
		volumes = slices.Clone(c.site.staged)
		for _, use := range c.site.uses {
			// A mount nested in a volume, as under autofs, does not come from the staging mount.
			if r.layout.occupied(use.Path) {
				volumes = append(volumes, use.Volume)
			}
		}
	}
	for _, seen := range r.view.sightings[c.id] {
		for _, use := range r.view.records[seen.pod] {
			if !r.layout.occupied(use.Path) {
				volumes = append(volumes, use.Volume)
			}
		}
	}
	for i, volume := range volumes {
		if i == 0 || volume != volumes[i-1] {
			r.suspect(volume, r.condition(c))
		}
	}
}

// suspect starts following a volume if its staging is broken.
func (r *records) suspect(volume fault.Volume, dead fault.Condition) {
	s := &r.stagings
	if s.broken[volume] != nil || volume.Handle == "" || !s.tracker.Stages(volume.Driver) {
		return
	}
	b := &staging{Staging: fault.Staging{Volume: volume, Condition: dead}}
	if b.id, _ = s.dir.Staged(volume); r.supply(b) == fault.Fresh {
		return
	}
	s.serial++
	b.Serial, b.Path = s.serial, s.dir.StagingPath(volume)
	if s.attempts.Add(s.dir, volume) == nil {
		b.Watched = time.Now()
	}
	s.broken[volume] = b
}

// supply works out what a new pod would get.
func (r *records) supply(b *staging) fault.Supply {
	s := &r.stagings
	if m, mounted := r.layout.stagings[s.dir.StagingFolder(b.Volume)]; mounted {
		switch c := r.conns[m.Device]; {
		case !m.IsFUSE():
			return fault.Fresh
		case c == nil || c.site == nil:
			return fault.SupplyUnknown // the connection has just gone, or just come
		case c.state == fault.Dead:
			return fault.DeadShared
		case c.end != nil || m.Plug:
			return fault.SupplyUnknown // its probe is under way
		default:
			return fault.Fresh
		}
	}
	id, staged := s.dir.Staged(b.Volume)
	switch {
	case !staged, id != b.id, !s.tracker.Stages(b.Volume.Driver):
		return fault.Fresh
	case r.servedLive(b.Volume):
		return fault.Fresh // some drivers advertise staging, but serve each pod by itself
	default:
		return fault.Bare
	}
}

func (r *records) servedLive(volume fault.Volume) bool {
	for _, c := range r.conns {
		if c.site != nil && c.end == nil && slices.ContainsFunc(c.site.uses, func(use fault.Use) bool { return use.Volume == volume }) {
			return true
		}
	}
	return false
}

// judgeStagings brings the broken stagings up to date. The kernel does not announce an unstage, so it reads the disk.
func (r *records) judgeStagings() {
	s, now := &r.stagings, time.Now()
	for _, volume := range s.attempts.Attempts() {
		s.broken[volume].Tried = now
	}
	for volume, b := range s.broken {
		if b.Supply = r.supply(b); b.Supply == fault.Fresh {
			s.attempts.Remove(volume)
			delete(s.broken, volume)
			continue
		}
		if b.Supply == fault.DeadShared {
			r.noteStagingMount(b)
		}
	}
	if len(s.broken) == 0 {
		return
	}
	users := r.podsByVolume()
	for volume, b := range s.broken {
		if b.Pods = users[volume]; len(b.Pods) > 0 {
			b.Vacant = time.Time{}
		} else if b.Vacant.IsZero() {
			b.Vacant = now
		}
	}
}

// noteStagingMount records which dead connection is at the staging path now.
func (r *records) noteStagingMount(b *staging) {
	s := &r.stagings
	dead := r.condition(r.conns[r.layout.stagings[s.dir.StagingFolder(b.Volume)].Device])
	if dead.ID != b.Condition.ID && !dead.Plug {
		// The volume was staged again, and died before it was seen alive.
		s.serial++
		b.Serial = s.serial
		b.id, _ = s.dir.Staged(b.Volume)
		if s.attempts.Add(s.dir, b.Volume) != nil {
			b.Watched = time.Time{}
		}
	}
	b.Condition = dead
}

// podsByVolume lists the pods that have each broken staged volume mounted, or on record.
func (r *records) podsByVolume() map[fault.Volume][]fault.PodUID {
	pods := map[fault.Volume][]fault.PodUID{}
	add := func(use fault.Use) {
		if r.stagings.broken[use.Volume] != nil {
			pods[use.Volume] = append(pods[use.Volume], use.Pod)
		}
	}
	for _, use := range r.layout.uses {
		add(use)
	}
	for _, use := range slices.Concat(r.layout.bareUses, r.view.vacated) {
		add(use)
	}
	for _, uses := range r.view.records {
		for _, use := range uses {
			add(use)
		}
	}
	for volume, list := range pods {
		slices.Sort(list)
		pods[volume] = slices.Compact(list)
	}
	return pods
}
