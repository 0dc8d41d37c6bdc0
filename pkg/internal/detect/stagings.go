package detect

import (
	"path/filepath"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// stagings follows each volume whose fault a new pod would inherit, until kubelet unstages it or its driver repairs it.
type stagings struct {
	dir      kubelet.Dir
	tracker  *drivers.Tracker
	attempts kubelet.UnstageWatch
	broken   map[fault.Volume]*staging
	serial   uint64

	profiles     func() profile.Table
	unitUnmounts func(path string) bool
	// handedOn has the drivers that have given a new pod a dead staging mount or, worse, a bare directory.
	handedOn map[string]fault.Supply
	// servedDirectly has the stagings during which a driver has served a volume with no staging mount.
	servedDirectly map[fault.Volume]fault.StagingID
}

type staging struct {
	fault.Staging
	// kept is the dead connection of a driver that keeps a mount for itself.
	kept *conn
	// A dead staging mount is settling while its daemon's systemd unit may yet unmount it. The snapshot leaves it out.
	settling  bool
	settlesBy time.Time
}

// suspectStagings looks at the staging of each volume that a dead connection serves.
func (r *records) suspectStagings(c *conn) {
	if c.state != fault.Dead || r.outdated(c) {
		return
	}
	r.learnFromDeath(c)
	// The targets are those of the pods that put each volume under suspicion.
	targets := map[fault.Volume][]string{}
	add := func(use fault.Use) { targets[use.Volume] = append(targets[use.Volume], use.Path) }
	if c.site != nil {
		for _, volume := range c.site.staged {
			targets[volume] = nil
		}
		for _, use := range c.site.uses {
			// A mount nested in a volume, as under autofs, does not come from the staging mount.
			if r.layout.occupied(use.Path) {
				add(use)
			}
		}
	}
	for _, use := range c.links {
		add(use)
	}
	for _, seen := range r.sightingsOf(c) {
		if use := c.volumeOf(seen.pod); r.layout.occupied(use.Path) {
			add(use)
		}
		for _, use := range r.view.records[seen.pod] {
			if !r.layout.occupied(use.Path) {
				add(use)
			}
		}
	}
	for volume, paths := range targets {
		r.suspect(volume, r.condition(c), paths)
	}
}

// suspect starts following a volume if its staging is broken.
func (r *records) suspect(volume fault.Volume, dead fault.Condition, targets []string) {
	s := &r.stagings
	if s.broken[volume] != nil || volume.Handle == "" || !s.tracker.Stages(volume.Driver) && !s.profileOf(volume.Driver).KeepsMount() {
		return
	}
	id, _ := s.dir.Staged(volume)
	// Every staging directory is empty until its driver has mounted it. If the survey was late, the
	// pods that it shows have gone, and kubelet has begun the next staging. That one is not bare.
	if id.BeganAfter(dead.Noticed) && !r.usesStagingPath(volume) && !slices.ContainsFunc(targets, isOnRecord) {
		id = fault.StagingID{} // the broken one has ended, but a driver may still keep its dead mount
	}
	r.follow(fault.Staging{Volume: volume, ID: id, Condition: dead})
}

func isOnRecord(target string) bool { return !kubelet.TornDown(filepath.Dir(target)) }

func (r *records) follow(suspected fault.Staging) {
	s, volume := &r.stagings, suspected.Volume
	b := &staging{Staging: suspected}
	if r.supply(b) == fault.Fresh {
		return
	}
	if s.profileOf(volume.Driver).Restores == profile.RestoresMissing && s.unitUnmounts(b.Path) {
		b.settlesBy = suspected.Condition.Noticed.Add(supervisorTime)
	}
	s.serial++
	b.Serial = s.serial
	if s.attempts.Add(s.dir, volume) == nil {
		b.Watched = time.Now()
	}
	s.broken[volume] = b
}

// judgeStagings brings the broken stagings up to date. The kernel does not announce an unstage, so it reads the disk.
func (r *records) judgeStagings() {
	s, now := &r.stagings, time.Now()
	r.learnFromSurvivors()
	for _, volume := range s.attempts.Attempts() {
		s.broken[volume].Tried = now
	}
	for volume, b := range s.broken {
		if b.Supply = r.supply(b); b.Supply == fault.Fresh {
			s.attempts.Remove(volume)
			delete(s.broken, volume)
			continue
		}
		if b.Supply == fault.DeadShared && !b.DriversOwn {
			r.noteStagingMount(b)
		}
	}
	if len(s.broken) == 0 {
		return
	}
	users := r.podsByVolume()
	for volume, b := range s.broken {
		if b.Pods = users[volume]; b.DriversOwn {
			// The driver has another mount of the volume for these, as it may for pods with other credentials.
			live := r.livePods(volume)
			b.Pods = slices.DeleteFunc(b.Pods, func(pod fault.PodUID) bool { return slices.Contains(live, pod) })
		}
		if len(b.Pods) > 0 {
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
		b.ID, _ = s.dir.Staged(b.Volume)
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
