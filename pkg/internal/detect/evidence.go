package detect

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// profileOf returns a driver's profile, less what this node has shown to be untrue.
func (s *stagings) profileOf(driver string) profile.Profile {
	p, handedOn := s.profiles().Of(driver), s.handedOn[driver]
	if p.HoldUntil == profile.Nothing && (handedOn != "" || s.tracker.Evidence(driver) == drivers.MountsStaging) {
		p.HoldUntil = profile.Unstage
	}
	switch {
	case handedOn == fault.Bare:
		p.Restores = profile.RestoresNothing
	case handedOn == fault.DeadShared && p.Restores == profile.RestoresDead:
		p.Restores = profile.RestoresMissing
	}
	return p
}

// learnFromArrivals takes evidence from pods' mounts that were not in the last reading of the table.
// wasDead says that the connection was known to be dead by then.
func (r *records) learnFromArrivals(c *conn, arrived []fault.Use, wasDead bool, witnessed func(fault.Volume) bool) {
	s := &r.stagings
	if c.site != nil && len(c.site.staged) > 0 {
		c.wasStaged, c.unstagedSince = true, nil
	}
	for _, use := range arrived {
		if use.Volume.Handle == "" || !r.layout.occupied(use.Path) {
			continue
		}
		if wasDead && c.wasStaged && s.handedOn[use.Volume.Driver] == "" {
			s.handedOn[use.Volume.Driver] = fault.DeadShared
		}
		if _, noted := c.unstagedSince[use.Volume]; witnessed(use.Volume) && !noted && !c.wasStaged && c.end == nil {
			if c.unstagedSince == nil {
				c.unstagedSince = map[fault.Volume]time.Time{}
			}
			c.unstagedSince[use.Volume] = time.Now()
		}
	}
}

// bareBinds are the targets that were published from a bare staging directory, whether or not the guard has plugged them yet.
func (r *records) bareBinds() []fault.Use {
	return slices.Concat(r.layout.bareUses, r.view.guarded.BareBinds)
}

func (r *records) learnFromBareBinds() {
	for _, use := range r.bareBinds() {
		r.stagings.handedOn[use.Volume.Driver] = fault.Bare
	}
	r.doubtServedDirectly()
}

// doubtProfiles takes up the volumes that a driver should have restored for a new pod, and has not.
func (r *records) doubtProfiles() {
	s := &r.stagings
	for volume, dead := range r.questions.Unmounted {
		if s.broken[volume] == nil && s.tracker.Evidence(volume.Driver) == drivers.MountsStaging && s.profileOf(volume.Driver).RestoresMissing() {
			id, _ := s.dir.Staged(volume)
			r.follow(fault.Staging{Volume: volume, ID: id, Condition: dead, Unrestored: true})
		}
	}
}

// knownToServeFUSE reports whether a driver has a profile, or has been seen with a FUSE mount.
func knownToServeFUSE(driver string, profiles profile.Table, tracker *drivers.Tracker) bool {
	_, listed := profiles.Find(driver)
	return listed || tracker.Evidence(driver) != drivers.NoFUSE
}
