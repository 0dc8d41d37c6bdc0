package detect

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

// records is all that has been observed. One goroutine owns it. Its methods
// take observations as plain values, and touch no mount.
type records struct {
	conns       map[fault.Device]*conn
	teardowns   map[fault.Device]trigger.Teardown
	layout      *layout
	hostVersion uint64
	view        view
	stagings    stagings
	drivers     map[string]fault.Driver

	// everything includes the host mounts that no pod has.
	everything bool
	questions  fault.Questions
	// linkedTo has where a volume's links lead, unless that is its staging path. It is nil for no FUSE mount.
	linkedTo   map[fault.Volume][]*conn
	usedPoints map[mounts.Folder]string
	folderUses map[folderUse]string
	plainSince map[plain]time.Time
}

func newRecords(dir kubelet.Dir, tracker *drivers.Tracker, profiles func() profile.Table) *records {
	return &records{
		conns:     map[fault.Device]*conn{},
		teardowns: map[fault.Device]trigger.Teardown{},
		layout:    &layout{},
		stagings: stagings{
			dir: dir, tracker: tracker, profiles: profiles, unitUnmounts: mounts.UnitUnmounts,
			broken: map[fault.Volume]*staging{}, handedOn: map[string]fault.Supply{}, servedDirectly: map[fault.Volume]fault.StagingID{},
		},
		usedPoints: map[mounts.Folder]string{}, folderUses: map[folderUse]string{},
		drivers: map[string]fault.Driver{},
	}
}

// tables is one reading of fusectl and of the mount table.
type tables struct {
	listed      map[fault.Device]listed
	layout      *layout
	host        hostTable
	hostVersion uint64
	// unowned has the device numbers whose mounts may belong to a later connection than the one listed.
	unowned map[fault.Device]bool
	vacated []fault.Use
}

// tablesRead reports whether a connection has been newly mounted.
func (r *records) tablesRead(t tables) (newMount bool) {
	before := r.layout
	witnessed := func(fault.Volume) bool { return true }
	if before.sites == nil {
		// A mount from before the agent started may come from a staging mount that someone has
		// since removed. That cannot be so if another pod has the volume on another connection.
		witnessed = t.layout.onSeveralDevices()
	}
	r.layout, r.hostVersion, r.view.vacated = t.layout, t.hostVersion, t.vacated
	maps.DeleteFunc(r.conns, func(device fault.Device, c *conn) bool { return t.listed[device].id != c.id })
	for device, l := range t.listed {
		c := r.conns[device]
		if c == nil {
			c = &conn{listed: l, history: history{had: map[fault.PodUID]sighting{}}}
			r.conns[device] = c
		}
		site, host := t.layout.sites[device], t.host[device]
		if t.unowned[device] {
			site, host = nil, nil
		}
		newMount = newMount || site != nil && c.site == nil
		if c.noteHostMounts(host) {
			newMount, c.lastMounted = true, time.Now()
		}
		wasDead := c.state == fault.Dead && c.end != nil && before.version >= c.end.tableVersion
		r.learnFromArrivals(c, r.moveTo(c, site), wasDead, witnessed)
	}
	r.learnFromBareBinds()
	r.resolveLinks()
	for _, c := range r.conns {
		if c.state != fault.Dead || r.outdated(c) {
			r.noteIfStaged(c)
		}
		r.suspectStagings(c)
	}
	return newMount
}

// tornDown records eBPF's event, and returns the connection that it has ended, if that is known.
func (r *records) tornDown(t trigger.Teardown) *conn {
	r.teardowns[t.Device] = t
	c := r.conns[t.Device]
	// Device numbers are reused. Ignore an event from before this connection was opened.
	if c == nil || c.end != nil || !c.opened.Before(t.Time) {
		return nil
	}
	r.ended(c, fault.EBPF, t.Time)
	return c
}

// teardownOf is for a connection that fusectl shows as ended. It may have ended before it was opened.
func (r *records) teardownOf(c *conn) (trigger.Teardown, bool) {
	t, ok := r.teardowns[c.device]
	return t, ok && t.Time.After(c.opened.Add(-teardownLead))
}

// ended records the kernel's word that a connection has ended.
func (r *records) ended(c *conn, by fault.Trigger, began time.Time) {
	c.end = &ending{trigger: by, began: began, cause: fault.Cause{Kind: fault.Unexplained}}
	if t, ok := r.teardownOf(c); ok {
		c.end = &ending{trigger: fault.EBPF, began: t.Time, cause: t.Cause}
		delete(r.teardowns, c.device)
	}
	r.noteIfStaged(c)
}

// noteIfStaged never takes its note back, since a daemon can unmount its staging mount on its way out.
func (r *records) noteIfStaged(c *conn) {
	if c.end == nil || c.end.mayBeStaged || c.site == nil {
		return
	}
	// Asking reads the disk, and most of a connection's uses are of one volume.
	uses := slices.CompactFunc(slices.Clone(c.site.uses), func(a, b fault.Use) bool { return a.Volume == b.Volume })
	c.end.mayBeStaged = len(c.site.staged) > 0 || slices.ContainsFunc(uses, func(use fault.Use) bool { return r.mayBeStaged(use.Volume) })
}

// probed is a probe's result. For a failure, the connection's handle must have been valid after the probe began.
type probed struct {
	probe.Result
	path         string
	tableVersion uint64
	timeout      time.Duration
}

// probed reports whether the connection's state has changed.
func (r *records) probed(c *conn, p probed) bool {
	if c.state == fault.Dead {
		return false
	}
	state := fault.Unknown
	switch {
	case p.Outcome == probe.Failed && c.end != nil:
		state, c.end.probedPath, c.end.tableVersion = fault.Dead, p.path, p.tableVersion
	case p.Outcome == probe.Failed:
		state = fault.Failing
	case p.Outcome == probe.Answered:
		state = fault.Healthy
	case p.Outcome == probe.Late:
		state, p.Detail = fault.Hung, fmt.Sprintf("no answer within %v", p.timeout)
	}
	if state == c.state {
		return false
	}
	if state == fault.Healthy && c.state != fault.Unprobed {
		c.recovered = time.Now()
	}
	c.state, c.detail, c.noticed = state, p.Detail, time.Now()
	c.daemonDue = true // a daemon may have come or gone, while another process keeps its descriptor
	r.suspectStagings(c)
	return true
}

// viewed records a reading of the containers and of kubelet's records.
func (r *records) viewed(v view) {
	r.view = v
	r.resolveLinks()
	r.learnFromBareBinds()
	for _, c := range r.conns {
		r.noteSightings(c)
		r.noteSources(c)
		switch {
		case c.state == fault.Dead, c.site != nil:
		case len(v.sightings[c.id]) > 0:
			// A container's mount cannot be probed, so the kernel's word has to do.
			c.state, c.detail, c.noticed = fault.Dead, "the kernel has ended it, and containers still have it", time.Now()
		case len(c.host) > 0 && !c.probing && r.probeTargets(c) == nil:
			c.state = fault.Unprobed // its last answer would go stale
		}
		r.suspectStagings(c)
	}
	r.doubtProfiles()
}

// outdated reports whether mounts may have changed between the last reading of the table and a connection's death.
func (r *records) outdated(c *conn) bool {
	return c.end != nil && r.layout.version < c.end.tableVersion
}

// dueProbes returns the connections to probe after a survey. scan is the number of the scan, or 0 for another survey.
func (r *records) dueProbes(scan uint64) (due []*conn) {
	groups := uint64(1 + max(0, len(r.layout.sites)-1)/probeGroup)
	for _, c := range r.conns {
		itsTurn := scan%(groups*scansPerProbe) == c.id%groups*scansPerProbe
		switch {
		case c.state == fault.Dead:
		case c.state == fault.Unprobed, c.end != nil:
			due = append(due, c)
		case c.state == fault.Healthy && r.automounted(c):
			// Probes would keep it from ever expiring. Its death still shows in fusectl.
		case scan > 0 && (c.state != fault.Healthy || itsTurn || time.Since(c.recovered) < fault.UnsteadyTime):
			due = append(due, c)
		}
	}
	return due
}

func (r *records) automounted(c *conn) bool {
	targets := r.probeTargets(c)
	return len(targets) > 0 && targets[0].Automounted
}

// driversOf lists the drivers whose volumes may be on a connection. It may repeat one.
func (r *records) driversOf(c *conn) (names []string) {
	add := func(volume fault.Volume) {
		if volume.Handle != "" && (len(names) == 0 || names[len(names)-1] != volume.Driver) {
			names = append(names, volume.Driver)
		}
	}
	for _, use := range c.uses() {
		add(use.Volume)
	}
	if c.site != nil {
		for _, volume := range c.site.staged {
			add(volume)
		}
	}
	for _, seen := range r.view.sightings[c.id] {
		for _, use := range r.view.records[seen.pod] {
			add(use.Volume)
		}
	}
	return names
}
