package detect

import (
	"maps"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// assemble turns the records into a snapshot. With paths, it lists where each connection is mounted.
func (r *records) assemble(paths bool) *fault.Snapshot {
	s := &fault.Snapshot{
		Connections: make([]*fault.Connection, 0, len(r.conns)),
		Stagings:    map[fault.Volume]fault.Staging{},
		Drivers:     maps.Clone(r.drivers),
		Leftovers:   slices.Clone(r.layout.plugs),
		HostMounts:  map[string]fault.State{},
		Containers: fault.Containers{
			Read: r.view.containersRead, Running: r.view.running, MountPoints: r.view.census.mountPoints, Supplies: map[fault.Volume]fault.Supply{},
		},
		Surveyed: r.view.started,
	}
	s.Faults = make([]fault.Fault, 0, r.brokenUses())
	for volume, b := range r.stagings.broken {
		if !b.settling {
			s.Stagings[volume] = b.Staging
		}
	}
	for _, c := range r.conns {
		for _, m := range c.host {
			if s.HostMounts[m.Path] = c.state; c.end != nil {
				s.HostMounts[m.Path] = fault.Dead
			}
		}
		if r.probeTargets(c) != nil || len(r.view.sightings[c.id]) > 0 {
			connection := r.describe(c, paths)
			s.Connections = append(s.Connections, connection)
			r.addFaults(s, c, connection)
		}
	}
	for _, point := range r.usedPoints {
		if _, mounted := s.HostMounts[point]; !mounted {
			s.BarePoints = append(s.BarePoints, point)
		}
	}
	r.addPlainDirectories(s)
	s.Faults = append(s.Faults, r.view.census.standIns...)
	for beneath, uses := range r.layout.overlays {
		if c := r.conns[beneath.Device]; c != nil && c.end != nil {
			s.Overlays = append(s.Overlays, fault.Overlay{Condition: r.death(c), Uses: uses})
		}
	}
	for _, use := range r.view.vacated {
		if !r.layout.occupied(use.Path) {
			s.Leftovers = append(s.Leftovers, fault.Leftover{Kind: fault.EmptyTarget, Pod: use.Pod, Path: use.Path, Volume: use.Volume})
		}
	}
	r.markUnsettled(s)
	return s
}

// brokenUses is about how many faults there are. Each is large, and a node can have ten thousand.
func (r *records) brokenUses() (count int) {
	for _, c := range r.conns {
		if c.site != nil && c.state != fault.Healthy && c.state != fault.Unprobed {
			count += len(c.site.uses)
		}
	}
	return count
}

// markUnsettled is for a staged volume whose connection has ended, but has not been judged yet.
// Deleting one of its pods for another of its volumes, with no taint, could put its replacement on a bare directory.
func (r *records) markUnsettled(s *fault.Snapshot) {
	unsettled := map[fault.PodUID]bool{}
	for _, c := range r.conns {
		// The same goes for a host mount, until the containers have been read again.
		if _, read := r.view.sightings[c.id]; c.end != nil && !read {
			for _, seen := range r.view.census.holders[c.id] {
				unsettled[seen.pod] = true
			}
		}
		unprobed := c.state == fault.Healthy || c.state == fault.Unprobed
		if c.end != nil && c.end.mayBeStaged && c.site != nil && (unprobed || r.outdated(c)) {
			for _, use := range c.site.uses {
				unsettled[use.Pod] = true
			}
		}
	}
	for i, f := range s.Faults {
		if unsettled[f.Pod] {
			s.Faults[i].Supply = fault.SupplyUnknown
		}
	}
}

func (r *records) condition(c *conn) fault.Condition {
	if c.state == fault.Dead {
		return r.death(c)
	}
	return fault.Condition{
		ID: c.id, Device: c.device, State: c.state, Detail: c.detail, Trigger: fault.Scan,
		Began: c.noticed, Noticed: c.noticed, Recovered: c.recovered, Plug: c.isPlug(), Daemon: c.daemon,
	}
}

// death is the condition of a connection that has ended. It may have been covered before it could be probed.
func (r *records) death(c *conn) fault.Condition {
	condition := fault.Condition{
		ID: c.id, Device: c.device, State: fault.Dead, Detail: c.detail, Trigger: c.end.trigger, Cause: c.end.cause,
		Began: c.end.began, Noticed: c.noticed, Plug: c.isPlug(), Origin: c.origin(), Daemon: c.daemon,
	}
	if c.state != fault.Dead {
		condition.Noticed = c.end.began
	}
	return condition
}

func (c *conn) isPlug() bool { return c.site != nil && c.site.mounts[0].Plug }

func (r *records) describe(c *conn, paths bool) *fault.Connection {
	connection := &fault.Connection{Condition: r.condition(c), Type: "fuse", Uses: c.uses(), HostUsers: r.hostUsers(c)}
	if c.state == fault.Dead {
		connection.Mended = r.mended(c)
	}
	if _, lookedFor := r.view.census.holders[c.id]; lookedFor {
		connection.HoldersRead = r.view.census.read
	}
	for _, seen := range r.sightingsOf(c) {
		connection.Holders = append(connection.Holders, seen.pod)
	}
	for _, m := range c.host {
		connection.Type, connection.HostMounts = m.Type, append(connection.HostMounts, m.Path)
	}
	if paths {
		connection.Paths = c.paths()
	}
	if c.site == nil {
		return connection
	}
	connection.Type, connection.Staged = c.site.mounts[0].Type, c.site.staged
	if r.outdated(c) {
		// A driver may have moved pods to another daemon before ending this one.
		// Until the survey that is now due, name only the mount that was probed.
		connection.Staged = nil
		connection.Uses = slices.DeleteFunc(slices.Clone(connection.Uses), func(use fault.Use) bool { return use.Path != c.end.probedPath })
	}
	return connection
}

func (c *conn) paths() (paths []string) {
	if c.site != nil {
		for _, m := range c.site.mounts {
			paths = append(paths, m.Path)
		}
	}
	for _, m := range c.host {
		if !slices.Contains(paths, m.Path) {
			paths = append(paths, m.Path)
		}
	}
	return paths
}

func (r *records) addFaults(s *fault.Snapshot, c *conn, connection *fault.Connection) {
	if c.state == fault.Healthy || c.state == fault.Unprobed {
		return
	}
	hostPoints := slices.Sorted(maps.Keys(c.hostPoints))
	for _, use := range connection.Uses {
		f := fault.Fault{Use: use, Condition: connection.Condition, Where: fault.OnHost, Supply: r.supplyOf(use.Volume), KubeletMade: true, HostPoints: hostPoints}
		f.Nested = use.Nested || use.Kind == fault.SubPath && c.liesInVolumeOf(use.Pod)
		// A plug on a staging directory propagates to the binds of that directory, where a container may have written already.
		if target := r.layout.targets[use.Path]; target.Plug && target.Covers {
			f.State, f.Directory = fault.Missing, r.stagings.dir.StagingPath(use.Volume)
		}
		s.Faults = append(s.Faults, f)
	}
	for _, seen := range r.sightingsOf(c) {
		r.addSighting(s, c, connection.Condition, seen)
	}
	if c.state != fault.Dead {
		return
	}
	s.Faults = append(s.Faults, c.sourceFaults(connection.Condition)...)
	for _, use := range without(connection.Uses, c.links) {
		s.Leftovers = append(s.Leftovers, fault.Leftover{Kind: fault.DeadMount, Pod: use.Pod, Path: use.Path, Device: c.device, Volume: use.Volume, Plug: r.condition(c).Plug})
	}
	if c.site != nil && !r.outdated(c) {
		s.Leftovers = append(s.Leftovers, c.site.strays...)
	}
}

func (r *records) addSighting(s *fault.Snapshot, c *conn, condition fault.Condition, seen sighting) {
	f := fault.Fault{
		Use: c.volumeOf(seen.pod), Condition: condition,
		Where: fault.InContainer, KubeletMade: c.kubeletMade, Placing: seen.placing, Kept: seen.kept, HostPoints: slices.Sorted(maps.Keys(c.hostPoints)),
	}
	f.Pod, f.Path, f.Nested = seen.pod, seen.path, c.liesInVolumeOf(seen.pod)
	if !r.outdated(c) {
		f.Supply = r.supplyOf(f.Volume)
		for _, use := range r.view.records[seen.pod] {
			s.Containers.Supplies[use.Volume] = r.supplyOf(use.Volume)
		}
	}
	s.Faults = append(s.Faults, f)
}

// supplyOf relies on suspectStagings having looked at every volume of every dead connection.
func (r *records) supplyOf(volume fault.Volume) fault.Supply {
	switch b := r.stagings.broken[volume]; {
	case b != nil:
		return b.Supply
	case volume.Driver == "":
		return fault.SupplyUnknown
	case r.linkIsBroken(volume):
		return fault.BrokenLink
	default:
		return fault.Fresh
	}
}

func (r *records) mayBeStaged(volume fault.Volume) bool {
	s := &r.stagings
	if s.profileOf(volume.Driver).KeepsMount() {
		return true
	}
	if !s.tracker.Stages(volume.Driver) {
		return false
	}
	_, mounted := r.layout.stagings[s.dir.StagingFolder(volume)]
	_, staged := s.dir.Staged(volume)
	return mounted || staged
}
