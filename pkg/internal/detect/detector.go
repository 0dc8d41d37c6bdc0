// Package detect turns triggers, the interval scan and probes into the node's current faults.
package detect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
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
	Log        *slog.Logger
}

// Detector keeps a snapshot of the node's FUSE connections current.
type Detector struct {
	opts           Options
	watch          *mounts.Watch
	helper         *probe.Helper
	seesContainers bool
	tasks          sync.WaitGroup
	discarding     sync.Mutex // so that a burst of deaths takes one thread, not hundreds

	changed, resurvey, recheck, newConnection wake.Signal
	surveySoon                                *time.Timer
	snapshot                                  atomic.Pointer[fault.Snapshot]

	// Only Run's own goroutine uses these.
	control *probe.Control
	scans   uint64
	vacated map[string]fault.Use // FUSE volumes that are no longer mounted, by path
	asked   map[string]time.Time // when each registration socket was last asked

	mu        sync.Mutex
	conns     map[fault.Device]*conn
	lastID    uint64
	layout    *layout
	teardowns map[fault.Device]trigger.Teardown
	drivers   map[string]driver
	stagings  map[fault.Volume]fault.Staging
	plain     []fault.Use
	surveyed  time.Time
	swept     time.Time
	health    fault.Health
}

// New prepares a detector, which Run must then be called on.
func New(opts Options) (*Detector, error) {
	watch, err := mounts.NewWatch()
	if err != nil {
		return nil, err
	}
	d := &Detector{
		opts:           opts,
		watch:          watch,
		helper:         &probe.Helper{Timeout: opts.ProbeTimeout},
		seesContainers: kubelet.SeesHostProcesses(),
		changed:        wake.New(),
		resurvey:       wake.New(),
		recheck:        wake.New(),
		newConnection:  wake.New(),
		surveySoon:     time.NewTimer(0),
		vacated:        map[string]fault.Use{},
		asked:          map[string]time.Time{},
		conns:          map[fault.Device]*conn{},
		layout:         &layout{},
		teardowns:      map[fault.Device]trigger.Teardown{},
		drivers:        map[string]driver{},
		stagings:       map[fault.Volume]fault.Staging{},
	}
	d.surveySoon.Stop()
	d.snapshot.Store(&fault.Snapshot{})
	for _, name := range opts.Triggers {
		d.health.Triggers = append(d.health.Triggers, fault.TriggerStatus{Name: name, Reason: probe.ErrNoFUSE.Error()})
	}
	if !d.seesContainers {
		opts.Log.Warn("without hostPID the agent cannot see containers' own mounts: a pod that keeps a dead mount after the host's path was repaired or unmounted is missed")
	}
	return d, nil
}

// Snapshot returns the current faults. Its Surveyed time is zero before the first scan.
func (d *Detector) Snapshot() *fault.Snapshot { return d.snapshot.Load() }

// Changed is signalled after the snapshot or the health has changed. It serves one receiver.
func (d *Detector) Changed() <-chan struct{} { return d.changed }

// Resurvey asks for a second look at every mount table. It does not wait.
func (d *Detector) Resurvey() { d.resurvey.Raise() }

// RecheckStagings asks for a cheap look at the broken stagings and their drivers,
// whose changes the kernel does not announce. It does not wait.
func (d *Detector) RecheckStagings() { d.recheck.Raise() }

// Run detects until ctx ends. It fails if it cannot look at all.
func (d *Detector) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer d.close()
	defer cancel()
	mountsChanged := make(chan struct{})
	d.tasks.Go(func() { d.watch.Notify(ctx, mountsChanged) })
	ticker := time.NewTicker(d.opts.ScanInterval)
	defer ticker.Stop()

	if err := d.survey(ctx, true); err != nil {
		return err
	}
	// Reading mount tables is the agent's main cost on a busy node. Surveys get
	// a fifth of its time at most, apart from an occasional burst.
	pace := budget{share: 5, burst: 100 * time.Millisecond}
	for {
		scan := false
		select {
		case <-ctx.Done():
			return nil
		case <-d.recheck:
			d.recheckStagings(ctx)
			continue
		case <-ticker.C:
			scan = true
		case <-mountsChanged:
		case <-d.resurvey:
		case <-d.surveySoon.C:
		}
		started := time.Now()
		err := d.survey(ctx, scan)
		if errors.Is(err, errNoControl) {
			return err
		}
		if err != nil {
			d.opts.Log.Error("the scan failed", "error", err)
		}
		pace.spend(ctx, time.Since(started))
	}
}

var errNoControl = errors.New("cannot mount fusectl, which needs a privileged container")

// openControl does nothing until the fuse module is loaded.
func (d *Detector) openControl(ctx context.Context) error {
	control, err := probe.OpenControl()
	if errors.Is(err, probe.ErrNoFUSE) {
		d.updateHealth(func(h *fault.Health) { h.Started = true })
		return nil
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errNoControl, err)
	}
	d.control = control
	err = control.SelfTest()
	if err != nil {
		d.opts.Log.Error("the self-test failed, so only eBPF can confirm a death", "error", err)
	}
	d.updateHealth(func(h *fault.Health) { h.FUSE, h.SelfTest = true, err })
	d.tasks.Go(func() { d.keepTriggers(ctx) })
	return nil
}

func (d *Detector) close() {
	d.tasks.Wait()
	d.helper.Close()
	d.watch.Close()
	for _, c := range d.conns {
		c.handle.Close()
	}
	if d.control != nil {
		d.control.Close()
	}
}

// Health says how well the detector can see.
func (d *Detector) Health() fault.Health {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.health
}

func (d *Detector) updateHealth(change func(*fault.Health)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(&d.health)
	d.changed.Raise()
}

// publish needs d.mu.
func (d *Detector) publish() {
	s := &fault.Snapshot{
		Connections:    make([]*fault.Connection, 0, len(d.conns)),
		Plain:          d.plain,
		Surveyed:       d.surveyed,
		SeesContainers: d.seesContainers,
	}
	for _, c := range d.conns {
		if c.site != nil || len(c.sightings) > 0 {
			s.Connections = append(s.Connections, c.published)
		}
	}
	for _, staging := range d.stagings {
		s.Stagings = append(s.Stagings, staging)
	}
	d.snapshot.Store(s)
	d.changed.Raise()
}

// budget holds recurring work to one part in share of the time.
type budget struct {
	share int
	burst time.Duration // work that may be done without a pause
	paid  time.Time     // when the work so far will have been paid for
}

// spend records work just done, and pauses if the budget is overdrawn.
func (b *budget) spend(ctx context.Context, work time.Duration) {
	share := time.Duration(b.share)
	if started := time.Now().Add(-work); b.paid.Before(started) {
		b.paid = started
	}
	b.paid = b.paid.Add(work * share)
	// Work that took long because the machine stalled must not blind the agent.
	if limit := time.Now().Add(b.burst*share + time.Second); b.paid.After(limit) {
		b.paid = limit
	}
	sleep(ctx, time.Until(b.paid)-b.burst*share)
}

func sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
