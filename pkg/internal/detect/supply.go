package detect

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// supply works out what a new pod would get: from the mounts, and from what its driver does with those.
func (r *records) supply(b *staging) fault.Supply {
	p := r.stagings.profileOf(b.Volume.Driver)
	supply := r.atStagingPath(b)
	if b.settling = false; !b.Unrestored {
		supply = r.afterPublishing(b, p, supply)
	}
	b.DriversOwn, b.Path = false, r.stagings.dir.StagingPath(b.Volume)
	if supply == fault.Fresh && p.KeepsMount() {
		return r.ofDriversMount(b, p)
	}
	return supply
}

// atStagingPath is what a driver would give a new pod if it only bound the staging path.
func (r *records) atStagingPath(b *staging) fault.Supply {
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
	case !staged, id != b.ID, !s.tracker.Stages(b.Volume.Driver):
		return fault.Fresh
	case s.isServedDirectly(b.Volume, id), len(r.livePods(b.Volume)) > 0:
		return fault.Fresh // some drivers advertise staging, but serve each pod by itself
	default:
		return fault.Bare
	}
}

// afterPublishing allows for drivers that do more than bind the staging path.
func (r *records) afterPublishing(b *staging, p profile.Profile, found fault.Supply) fault.Supply {
	plugged := r.layout.stagings[r.stagings.dir.StagingFolder(b.Volume)].Plug
	switch {
	case found == fault.Bare && (p.RestoresMissing() || p.HoldUntil == profile.Nothing):
		return fault.Fresh
	case found != fault.DeadShared || plugged:
		return found
	case p.Restores == profile.RestoresDead:
		return fault.Fresh
	case p.Restores == profile.RestoresMissing && time.Now().Before(b.settlesBy):
		b.settling = true
		return fault.SupplyUnknown
	default:
		return found
	}
}

// ofDriversMount is for a driver that keeps one mount of a volume for all of the node's pods.
func (r *records) ofDriversMount(b *staging, p profile.Profile) fault.Supply {
	if b.kept == nil {
		b.kept = r.deadSharedMount(b.Volume)
	}
	c := b.kept
	if c == nil || r.conns[c.device] != c || r.renewed(b.Volume, c) {
		return fault.Fresh
	}
	b.DriversOwn, b.Path, b.Condition = true, c.origin(), r.condition(c)
	switch {
	case p.Restores == profile.RestoresMissing && r.stagings.dir.Contains(b.Path):
		return fault.DeadShared // it is cleared, as a dead staging mount is
	case c.serves(b.Volume):
		return fault.Retained
	default:
		return fault.Fresh
	}
}

// deadSharedMount passes over a connection that only one pod has ever had. Some drivers serve volumes in either way.
func (r *records) deadSharedMount(volume fault.Volume) *conn {
	for _, c := range r.conns {
		if c.state != fault.Dead || !c.serves(volume) {
			continue
		}
		uses := slices.Concat(c.uses(), c.former)
		if len(c.hostPoints) > 0 || slices.ContainsFunc(uses, func(use fault.Use) bool { return use.Pod != uses[0].Pod }) {
			return c
		}
	}
	return nil
}

// renewed reports whether a driver has started another daemon for a volume since one died.
func (r *records) renewed(volume fault.Volume, dead *conn) bool {
	if successor := r.successorOnHost(dead); successor != nil && successor.end == nil {
		return true
	}
	for _, c := range r.conns {
		if c.end == nil && c.opened.After(dead.end.began) && c.serves(volume) {
			return true
		}
	}
	return false
}

// livePods lists the pods whose target is on a connection that is up, and that did not come from a staging mount.
func (r *records) livePods(volume fault.Volume) (pods []fault.PodUID) {
	for _, c := range r.conns {
		if c.end != nil || c.wasStaged {
			continue
		}
		for _, use := range c.uses() {
			if use.Volume == volume && (r.layout.occupied(use.Path) || slices.Contains(c.links, use)) {
				pods = append(pods, use.Pod)
			}
		}
	}
	return pods
}

// linkIsBroken reports whether a volume's targets are links to a mount that is dead or gone, and that publishing would not restore.
// A dead one may be unmounted at any moment, and a new link would then lead to the node's disk.
func (r *records) linkIsBroken(volume fault.Volume) bool {
	broken := func(c *conn) bool { return c == nil || c.end != nil }
	return slices.ContainsFunc(r.linkedTo[volume], broken) && !r.stagings.profileOf(volume.Driver).RestoresMissing()
}
