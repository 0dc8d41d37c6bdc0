// Package detect turns triggers, the interval scan and probes into the node's current faults.
//
// One goroutine, the owner, has the records. Triggers, probes and the surveyor
// send it observations, and it publishes a snapshot after each change.
package detect

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Options says what to watch, and how.
type Options struct {
	KubeletDir   kubelet.Dir
	Triggers     []fault.Trigger
	Methods      []trigger.Method
	ScanInterval time.Duration
	ProbeTimeout time.Duration
	// Everything includes the connections that kubelet does not use.
	Everything bool
	// Profiles returns the drivers' current profiles. It must not block.
	Profiles func() profile.Table
	// Guarded returns what the guard has in hand, if there is one. It must not block.
	Guarded func() fault.Guarded
	Log     *slog.Logger
}

// Detector keeps a snapshot of the node's FUSE connections current.
type Detector struct {
	opts           Options
	seesContainers bool
	watch          *mounts.Watch
	hostWatch      *mounts.Watch // nil if the host's table is the agent's own, or cannot be seen
	tracker        *drivers.Tracker
	helper         *probe.Helper
	snapshot       atomic.Pointer[fault.Snapshot]
	health         atomic.Pointer[fault.Health]

	changed, resurvey, recheck wake.Signal
	recollection               atomic.Pointer[fault.Recollection]
	questions                  atomic.Pointer[fault.Questions]
	yielded                    atomic.Pointer[<-chan struct{}]
	aborts                     chan abortRequest
}

// New prepares a detector, which Run must then be called on.
func New(opts Options) (*Detector, error) {
	watch, err := mounts.NewWatch(mounts.Self)
	if err != nil {
		return nil, err
	}
	d := &Detector{
		opts: opts, seesContainers: kubelet.SeesHostProcesses(), watch: watch,
		tracker: drivers.NewTracker(opts.KubeletDir), helper: &probe.Helper{Timeout: opts.ProbeTimeout},
		changed: wake.New(), resurvey: wake.New(), recheck: wake.New(), aborts: make(chan abortRequest),
	}
	if d.seesContainers && !kubelet.SharesMounts(mounts.HostProcess()) {
		if d.hostWatch, err = mounts.NewWatch(mounts.Host()); err != nil {
			watch.Close()
			return nil, err
		}
	}
	if opts.Guarded == nil {
		d.opts.Guarded = func() (none fault.Guarded) { return none }
	}
	d.questions.Store(&fault.Questions{})
	health := &fault.Health{}
	for _, name := range opts.Triggers {
		health.Triggers = append(health.Triggers, fault.TriggerStatus{Name: name, Reason: probe.ErrNoFUSE.Error()})
	}
	d.health.Store(health)
	d.snapshot.Store(&fault.Snapshot{})
	if !d.seesContainers {
		opts.Log.Warn("without hostPID the agent cannot see containers' own mounts or the host's, nor clear or plug a mount: a pod that keeps a dead mount after the host's path was repaired or unmounted is missed")
	}
	return d, nil
}

// Snapshot returns the current faults. Its Surveyed time is zero before the first scan.
func (d *Detector) Snapshot() *fault.Snapshot { return d.snapshot.Load() }

// Health says how well the detector can see.
func (d *Detector) Health() fault.Health { return *d.health.Load() }

// Changed is signalled after the snapshot or the health has changed. It serves one receiver.
func (d *Detector) Changed() <-chan struct{} { return d.changed }

// Resurvey asks for a second look at every mount table. It does not wait.
func (d *Detector) Resurvey() { d.resurvey.Raise() }

// Recheck asks for a cheap look at the broken stagings and at the drivers of
// broken volumes, whose changes the kernel does not announce. It does not wait.
func (d *Detector) Recheck() { d.recheck.Raise() }

// Yield puts the next survey off until resume is called, or for a moment at most. The triggers still find deaths meanwhile.
// It is for work that pods wait for, from which a survey would only take the processor.
func (d *Detector) Yield() (resume func()) {
	ctx, resume := context.WithTimeout(context.Background(), yieldTime)
	d.yielded.Store(new(ctx.Done()))
	return resume
}

// Recollect gives the next survey what an earlier agent knew. It does not wait.
func (d *Detector) Recollect(earlier fault.Recollection) {
	d.recollection.Store(&earlier)
	d.Resurvey()
}

// KubeletDir is the directory that it watches.
func (d *Detector) KubeletDir() kubelet.Dir { return d.opts.KubeletDir }

// Tables is the agent's own mount table.
func (d *Detector) Tables() *mounts.Watch { return d.watch }

// Ask replaces the questions. They must not be changed afterwards. It does not wait.
func (d *Detector) Ask(q fault.Questions) {
	old := d.questions.Swap(&q)
	if !maps.Equal(old.HostMounts, q.HostMounts) || !maps.Equal(old.Unmounted, q.Unmounted) || q.Containers && !old.Containers {
		d.Resurvey()
	}
}

func (d *Detector) hostVersion() uint64 {
	if d.hostWatch == nil {
		return 0
	}
	return d.hostWatch.Version()
}

// Run detects until ctx ends. It fails if it cannot look at all.
func (d *Detector) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	o := &owner{
		Detector: d, ctx: ctx, records: newRecords(d.opts.KubeletDir, d.tracker, d.opts.Profiles), surveySoon: time.NewTimer(d.opts.ScanInterval),
		inbox: make(chan func(), inboxSize), teardowns: make(chan trigger.Teardown, inboxSize),
	}
	o.surveySoon.Stop()
	o.records.everything = d.opts.Everything
	s := newSurveyor(o)
	var err error
	o.tasks.Go(func() {
		defer cancel()
		err = s.run(ctx)
	})
	o.run()
	o.tasks.Wait()
	d.tracker.Wait()
	o.records.stagings.attempts.Close()
	s.close()
	return err
}

// Close is for when Run has returned, and nothing uses the detector any more.
func (d *Detector) Close() {
	d.helper.Close()
	if d.watch.Close(); d.hostWatch != nil {
		d.hostWatch.Close()
	}
}

// inboxSize lets a scan's probes hand in their results without waiting for each other.
const inboxSize = 256

// owner is the goroutine that has the records. It never waits for a daemon, a driver or a mount table.
type owner struct {
	*Detector
	ctx        context.Context
	tasks      sync.WaitGroup
	inbox      chan func()
	teardowns  chan trigger.Teardown
	surveySoon *time.Timer
	discarding sync.Mutex // so that a burst of deaths takes one thread, not hundreds

	records     *records
	keepers     []*trigger.Keeper
	swept       time.Time
	unpublished bool
	rejudge     <-chan time.Time // fires at rejudgeAt, when time alone changes the snapshot
	rejudgeAt   time.Time

	seekingDaemons bool
}

func (o *owner) run() {
	for {
		select {
		case <-o.ctx.Done():
			return
		case teardown := <-o.teardowns:
			o.tornDown(teardown)
		case observation := <-o.inbox:
			observation()
		case request := <-o.aborts:
			request.done <- o.abortOnRequest(request)
		case <-o.rejudge:
			o.rejudge, o.unpublished = nil, true
		case <-o.recheck:
			o.askDrivers()
		case <-o.tracker.Changed():
			o.lookAtDrivers()
		}
		if o.unpublished && len(o.inbox) == 0 {
			o.publish()
		}
	}
}

// post hands an observation to the owner.
func (o *owner) post(observation func()) {
	select {
	case o.inbox <- observation:
	case <-o.ctx.Done():
	}
}

// call is post, and returns the owner's answer. That is zero if the detector is stopping.
func call[Answer any](o *owner, observation func() Answer) (answer Answer) {
	answered := make(chan Answer, 1)
	o.post(func() { answered <- observation() })
	select {
	case answer = <-answered:
	case <-o.ctx.Done():
	}
	return answer
}

func (o *owner) publish() {
	o.records.judgeStagings()
	snapshot := o.records.assemble(o.opts.Everything)
	snapshot.SeesContainers = o.seesContainers
	o.snapshot.Store(snapshot)
	o.unpublished = false
	o.changed.Raise()
	for _, b := range o.records.stagings.broken {
		if b.settling {
			o.rejudgeIn(time.Until(b.settlesBy))
		}
	}
	o.releaseUnmounted()
	o.seekDaemons()
}

func (o *owner) rejudgeIn(pause time.Duration) {
	if at := time.Now().Add(pause); o.rejudge == nil || at.Before(o.rejudgeAt) {
		o.rejudge, o.rejudgeAt = time.After(pause), at
	}
}

func (o *owner) updateHealth(change func(*fault.Health)) {
	health := o.Health()
	health.Triggers = slices.Clone(health.Triggers)
	change(&health)
	o.health.Store(&health)
	o.changed.Raise()
}

// brokenDrivers lists the drivers that have a dead or hung volume, or a pod that waits to be unpublished.
func (o *owner) brokenDrivers() []string {
	r := o.records
	var names []string
	for _, c := range r.conns {
		if c.end != nil || c.state == fault.Hung {
			names = append(names, r.driversOf(c)...)
		}
	}
	for volume := range r.stagings.broken {
		names = append(names, volume.Driver)
	}
	for _, use := range r.view.vacated {
		names = append(names, use.Volume.Driver)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// lookAtDrivers returns those that it has looked at.
func (o *owner) lookAtDrivers() (names []string) {
	names = o.brokenDrivers()
	for _, name := range names {
		o.records.drivers[name] = o.tracker.Status(name)
	}
	o.unpublished = true
	return names
}

func (o *owner) askDrivers() {
	anyDown := false
	for _, name := range o.lookAtDrivers() {
		anyDown = anyDown || o.records.drivers[name].State != fault.DriverUp
		o.tracker.Ask(o.ctx, name, time.Now().Add(-answerAge))
	}
	for volume, b := range o.records.stagings.broken {
		o.tracker.Ask(o.ctx, volume.Driver, b.Condition.Noticed)
	}
	o.tracker.Discover(o.ctx, anyDown)
}
