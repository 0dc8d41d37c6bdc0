package detect

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

var errNoControl = errors.New("cannot mount fusectl, which needs a privileged container")

// surveyor is the slow path. It reads fusectl, the mount tables and kubelet's
// records, so that the owner has all that it needs when a trigger fires.
type surveyor struct {
	owner   *owner
	control *probe.Control // nil until the fuse module is loaded
	listed  map[fault.Device]listed
	lastID  uint64
	scans   uint64
	layout  *layout
	viewer  viewer
	last    look

	host           hostTable
	anyAutomounter bool
	hostVersion    uint64
	mountsChanged  time.Time
	censusSoon     *time.Timer
}

// occasion is why a survey is made.
type occasion int

const (
	onChange  occasion = iota // the mount table has changed, or a connection has ended
	onRequest                 // someone needs a second look
	onScan
)

func newSurveyor(o *owner) *surveyor {
	s := &surveyor{
		owner: o, listed: map[fault.Device]listed{}, layout: &layout{}, censusSoon: time.NewTimer(censusPause),
		mountsChanged: time.Now(), // a container may be starting
		viewer:        viewer{dir: o.opts.KubeletDir, helper: o.helper, tracker: o.tracker, profiles: o.opts.Profiles, seesContainers: o.seesContainers, vacated: map[string]fault.Use{}},
	}
	s.censusSoon.Stop()
	return s
}

func (s *surveyor) run(ctx context.Context) error {
	o := s.owner
	mountsChanged, hostChanged := make(chan struct{}), make(chan struct{})
	o.tasks.Go(func() { o.watch.Notify(ctx, mountsChanged) })
	if o.hostWatch != nil {
		o.tasks.Go(func() { o.hostWatch.Notify(ctx, hostChanged) })
	}
	scans := time.NewTicker(o.opts.ScanInterval)
	defer scans.Stop()
	if err := s.survey(ctx, onScan); err != nil {
		return err
	}
	pace := wake.Pace{Share: surveyShare, Burst: surveyBurst}
	for {
		why := onChange
		select {
		case <-ctx.Done():
			return nil
		case <-scans.C:
			why = onScan
		case <-o.resurvey:
			why = onRequest
		case <-mountsChanged:
		case <-hostChanged:
			if !s.hostChangeMatters() {
				continue
			}
		case <-o.surveySoon.C:
		case <-s.censusSoon.C:
		}
		if resumed := o.yielded.Load(); resumed != nil {
			<-*resumed
		}
		started := time.Now()
		if err := s.survey(ctx, why); errors.Is(err, errNoControl) {
			return err
		} else if err != nil {
			o.opts.Log.Error("the scan failed", "error", err)
		}
		pace.Spend(ctx, time.Since(started))
	}
}

func (s *surveyor) close() {
	for _, l := range s.listed {
		l.handle.Close()
	}
	if s.control != nil {
		s.control.Close()
	}
}

func (s *surveyor) survey(ctx context.Context, why occasion) error {
	o, started := s.owner, time.Now()
	if err := s.openControl(); err != nil {
		return err
	}
	changed, err := s.readTables()
	if err != nil {
		return err
	}
	select {
	case <-o.tracker.Discover(ctx, false):
	case <-time.After(discoveryPatience):
	}
	wanted := call(o, func() interest { return o.tablesRead(changed) })
	if stopping := wanted.stagings == nil; stopping {
		return nil
	}
	wanted.why, wanted.first, wanted.anyAutomounter = why, s.scans == 0, s.anyAutomounter
	wanted.containers = wanted.containers || o.questions.Load().Containers
	wanted.censusDue = o.seesContainers && s.censusDue(wanted)
	s.viewer.guarded = o.opts.Guarded()
	if !s.standsStill(wanted) {
		s.last = look{wanted, s.viewer.read(ctx, s.layout, wanted)}
	}
	v := s.last.view
	v.started = started
	var scan uint64
	if why == onScan {
		s.scans++
		scan = s.scans
	}
	o.post(func() { o.surveyed(v, scan) })
	return nil
}

// openControl does nothing until the fuse module is loaded.
func (s *surveyor) openControl() (err error) {
	o := s.owner
	if s.control != nil {
		return nil
	}
	if s.control, err = probe.OpenControl(); errors.Is(err, probe.ErrNoFUSE) {
		o.post(func() { o.updateHealth(func(h *fault.Health) { h.Started = true }) })
		return nil
	} else if err != nil {
		return fmt.Errorf("%w: %w", errNoControl, err)
	}
	selfTest := s.control.SelfTest()
	if selfTest != nil {
		o.opts.Log.Error("the self-test failed, so only eBPF can confirm a death", "error", selfTest)
	}
	o.post(func() { o.startTriggers(selfTest) })
	return nil
}

// readTables returns nil if nothing has changed. Device numbers are reused at once,
// so the order matters: a handle that was opened before the mount table was
// read, and still refers to a connection afterwards, owns the mounts of its number.
func (s *surveyor) readTables() (*tables, error) {
	if s.control == nil {
		return nil, nil
	}
	version, hostVersion := s.owner.watch.Version(), s.owner.hostVersion()
	listChanged, err := s.listConnections(version != s.layout.version)
	if err != nil {
		return nil, err
	}
	if version != s.layout.version || hostVersion != s.hostVersion {
		s.mountsChanged = time.Now()
	}
	ownDue := listChanged || s.layout.sites == nil || version != s.layout.version || s.layout.incomplete
	hostDue := listChanged || hostVersion != s.hostVersion && s.hostMatters() || ownDue && s.owner.hostWatch == nil
	if !ownDue && !hostDue {
		s.hostVersion = hostVersion
		return nil, nil
	}
	var own *mounts.Table
	next := s.layout
	if ownDue {
		if own, err = s.owner.watch.Table(); err != nil {
			return nil, err
		}
		next = newLayout(own, s.owner.opts.KubeletDir, s.owner.opts.Everything, s.layout)
		next.version = version
	}
	if hostDue && s.owner.seesContainers {
		if err := s.readHost(own); err != nil {
			return nil, err
		}
	}
	t := &tables{listed: maps.Clone(s.listed), layout: next, host: s.host, hostVersion: hostVersion, unowned: map[fault.Device]bool{}}
	for device := range s.host {
		t.unowned[device] = s.statusOf(device) == probe.Gone
	}
	for device, site := range next.sites {
		status := s.statusOf(device)
		t.unowned[device] = status == probe.Gone
		s.learnDrivers(next, site, status)
	}
	s.viewer.noteVacated(s.layout, next)
	s.layout, s.hostVersion, t.vacated = next, hostVersion, slices.Collect(maps.Values(s.viewer.vacated))
	return t, nil
}

func (s *surveyor) statusOf(device fault.Device) probe.Status {
	if l, ok := s.listed[device]; ok {
		return l.handle.Status()
	}
	return probe.Gone
}

func (s *surveyor) listConnections(mountsChanged bool) (changed bool, err error) {
	devices, err := s.control.List()
	if err != nil {
		return false, err
	}
	for device, l := range s.listed {
		if mayHaveGone := mountsChanged || s.layout.sites[device] == nil; mayHaveGone && l.handle.Status() == probe.Gone {
			l.handle.Close()
			delete(s.listed, device)
			changed = true
		}
	}
	for _, device := range devices {
		if _, known := s.listed[device]; known {
			continue
		}
		handle, err := s.control.Open(device)
		if err != nil {
			continue // it has gone since the listing
		}
		s.lastID++
		s.listed[device] = listed{id: s.lastID, device: device, handle: handle, opened: time.Now()}
		changed = true
	}
	return changed, nil
}

// learnDrivers takes evidence from the mounts of one connection that are new.
func (s *surveyor) learnDrivers(next *layout, site *site, status probe.Status) {
	dir, tracker := s.owner.opts.KubeletDir, s.owner.tracker
	for _, volume := range site.staged {
		tracker.Saw(volume.Driver, drivers.MountsStaging)
	}
	for _, use := range site.uses {
		if use.Volume.Handle == "" || s.layout.uses[use.Path] == use {
			continue
		}
		evidence := drivers.ServesFUSE
		if _, mounted := next.stagings[dir.StagingFolder(use.Volume)]; mounted {
			evidence = drivers.MountsStaging
		} else if _, staged := dir.Staged(use.Volume); staged && status == probe.Up {
			// An inline volume has no staging record, so it tells nothing of its driver.
			evidence = drivers.ServesUnstaged
		}
		tracker.Saw(use.Volume.Driver, evidence)
	}
}

// tablesRead runs on the owner, and returns what the rest of the survey should look for.
func (o *owner) tablesRead(changed *tables) interest {
	if changed != nil && o.records.tablesRead(*changed) {
		for _, keeper := range o.keepers {
			keeper.NewMount()
		}
	}
	for _, name := range o.tracker.ServingFUSE() {
		if _, listed := o.records.drivers[name]; !listed {
			o.records.drivers[name] = fault.Driver{}
		}
	}
	o.sweep(fault.Scan)
	if earlier := o.recollection.Swap(nil); earlier != nil {
		o.records.recollect(earlier)
	}
	o.lookAtDrivers()
	return o.records.interest()
}

// surveyed runs on the owner at the end of a survey. scan is the number of the scan, or 0 for another survey.
func (o *owner) surveyed(v view, scan uint64) {
	o.records.questions = *o.questions.Load()
	o.records.viewed(v)
	for _, c := range o.records.dueProbes(scan) {
		o.probeInHelper(c)
	}
	// An agent that starts late may never see a mount of the driver whose volume is dead in a container.
	unasked := func(name string) bool { return o.records.drivers[name].Endpoint == "" }
	if slices.ContainsFunc(o.lookAtDrivers(), unasked) {
		o.tracker.Discover(o.ctx, true)
	}
	if o.publish(); scan > 0 {
		o.updateHealth(func(h *fault.Health) { h.LastScan = time.Now() })
	}
}
