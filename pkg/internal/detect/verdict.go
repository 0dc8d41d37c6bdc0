package detect

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

// conn is the detector's record of one connection. Detector.mu guards it.
type conn struct {
	id     uint64
	device fault.Device
	handle *probe.Handle
	opened time.Time

	site      *site // nil if it has no mount of interest here
	sightings []fault.Sighting
	viewed    bool
	everUsed  bool

	state   fault.State
	detail  string
	noticed time.Time
	probing bool

	// These are set once the kernel has said that it ended the connection.
	ended   bool
	trigger fault.Trigger
	began   time.Time
	cause   fault.Cause

	// These are set with the verdict Dead.
	tableVersion uint64
	probedPath   string

	published *fault.Connection
}

// sweep reads fusectl for every connection, and probes only those that have
// ended. It reports whether there were any.
func (d *Detector) sweep(ctx context.Context, by fault.Trigger) bool {
	var ended []*conn
	d.mu.Lock()
	now, before := time.Now(), d.swept
	for _, c := range d.conns {
		if !c.ended && d.health.SelfTest == nil && c.handle.Ended() {
			ended = append(ended, c)
		}
	}
	d.swept = now
	// Unless it was lost, eBPF's event is already in the ring, and it knows the cause.
	awaited := func(c *conn) bool {
		_, arrived := d.teardownOf(c)
		return !c.ended && !arrived
	}
	for d.health.Live(fault.EBPF) && slices.ContainsFunc(ended, awaited) && time.Since(now) < 100*time.Millisecond {
		d.mu.Unlock()
		time.Sleep(time.Millisecond)
		d.mu.Lock()
	}
	ended = slices.DeleteFunc(ended, func(c *conn) bool { return c.ended })
	for _, c := range ended {
		if by == fault.Scan && c.opened.Before(before) {
			d.markEnded(c, by, before)
		} else {
			d.markEnded(c, by, now)
		}
	}
	d.mu.Unlock()
	for _, c := range ended {
		d.confirm(ctx, c)
	}
	return len(ended) > 0
}

// teardownOf allows for a connection that ended before a survey came across it. It needs d.mu.
func (d *Detector) teardownOf(c *conn) (trigger.Teardown, bool) {
	t, ok := d.teardowns[c.device]
	return t, ok && t.Time.After(c.opened.Add(-2*time.Second))
}

// markEnded needs d.mu.
func (d *Detector) markEnded(c *conn, by fault.Trigger, began time.Time) {
	c.ended, c.trigger, c.began, c.cause = true, by, began, fault.Cause{Kind: fault.Unexplained}
	if t, ok := d.teardownOf(c); ok {
		c.trigger, c.began, c.cause = fault.EBPF, t.Time, t.Cause
	}
	// Containers' tables are read once the deletions have had the processor.
	d.surveySoon.Reset(50 * time.Millisecond)
}

// confirm is the fast path. A probe of an ended connection cannot block, so it runs right here.
func (d *Detector) confirm(ctx context.Context, c *conn) {
	d.mu.Lock()
	site := c.site
	d.mu.Unlock()
	if site == nil {
		return
	}
	if m := site.mounts[0]; m.Entry == m.Path {
		if clone, err := probe.Open(m); err == nil {
			defer d.discard(clone)
			// The clone pins the device number: unless the handle is stale, it is of this connection.
			if c.handle.Status() != probe.Gone {
				result := clone.Ask()
				// eBPF reports the start of a teardown, and the daemon can answer until its end.
				for pause := 100 * time.Microsecond; result.Outcome == probe.Answered && pause < 10*time.Millisecond; pause *= 4 {
					nap(pause)
					result = clone.Ask()
				}
				d.record(c, m, result)
			}
			return
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.probeInHelper(ctx, c)
}

// discard closes a clone off the fast path: that waits for every processor to pass through the scheduler.
func (d *Detector) discard(clone *probe.Clone) {
	d.tasks.Go(func() {
		d.discarding.Lock()
		defer d.discarding.Unlock()
		clone.Close()
	})
}

// nap sleeps for less than the millisecond to which Go's timers round up.
func nap(d time.Duration) {
	pause := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&pause, nil)
}

// probeInHelper starts a probe that may block, unless one is outstanding. It needs d.mu.
func (d *Detector) probeInHelper(ctx context.Context, c *conn) {
	if c.probing || c.site == nil {
		return
	}
	c.probing = true
	candidates, version := c.site.mounts[:min(3, len(c.site.mounts))], d.layout.version
	d.tasks.Go(func() {
		var m mounts.Mount
		var result probe.Result
		for _, m = range candidates {
			result = d.helper.Probe(ctx, m, func() { d.record(c, m, probe.Result{Outcome: probe.Late}) })
			if result.Outcome != probe.Unreachable {
				break
			}
		}
		if result.Outcome == probe.Failed {
			// A dying daemon fails the requests in flight just before its connection ends.
			if c.handle.Status() == probe.Up {
				sleep(ctx, 50*time.Millisecond)
			}
			if c.handle.Status() == probe.Ended {
				d.sweep(ctx, fault.Scan)
			}
		}
		moved := result.Outcome == probe.Unreachable && d.watch.Version() != version
		if ctx.Err() == nil && !moved && (result.Outcome == probe.Answered || c.handle.Status() != probe.Gone) {
			d.record(c, m, result)
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		c.probing = false
		if moved {
			d.resurvey.Raise()
		}
	})
}

// record turns a probe's result into the connection's state. For a failure, the handle must have been valid after the probe began.
func (d *Detector) record(c *conn, m mounts.Mount, result probe.Result) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.state == fault.Dead {
		return
	}
	state := fault.Unknown
	switch {
	case result.Outcome == probe.Failed && c.ended:
		state, c.tableVersion, c.probedPath = fault.Dead, d.watch.Version(), m.Path
		delete(d.teardowns, c.device)
	case result.Outcome == probe.Failed:
		state = fault.Failing
	case result.Outcome == probe.Answered:
		state = fault.Healthy
	case result.Outcome == probe.Late:
		state, result.Detail = fault.Hung, fmt.Sprintf("no answer within %v", d.opts.ProbeTimeout)
	}
	if d.setState(c, state, result.Detail) {
		d.describe(c)
		d.suspectStagings(c)
		d.publish()
	}
}

func (d *Detector) setState(c *conn, state fault.State, detail string) (changed bool) {
	if c.state == state {
		return false
	}
	c.state, c.detail, c.noticed = state, detail, time.Now()
	return true
}

// outdated reports whether mounts may have changed between the last reading of
// the table and the connection's death. It needs d.mu.
func (d *Detector) outdated(c *conn) bool { return d.layout.version < c.tableVersion }

// describe renews the connection's published value. It needs d.mu.
func (d *Detector) describe(c *conn) {
	p := &fault.Connection{
		ID: c.id, Device: c.device, Type: "fuse", State: c.state, Detail: c.detail,
		Trigger: fault.Scan, Began: c.noticed, Noticed: c.noticed, EverUsed: c.everUsed,
	}
	c.published = p
	if c.state == fault.Dead {
		p.Trigger, p.Began, p.Cause, p.Sightings = c.trigger, c.began, c.cause, c.sightings
	}
	if c.site == nil {
		return
	}
	p.Type, p.Uses, p.Staged = c.site.mounts[0].Type, c.site.uses, c.site.staged
	if d.opts.Everything {
		for _, m := range c.site.mounts {
			p.Paths = append(p.Paths, m.Path)
		}
	}
	if d.outdated(c) {
		// A driver may have moved pods to another daemon before ending this one.
		// Until the survey that is now due, name only the mount that was probed.
		p.Staged = nil
		p.Uses = slices.DeleteFunc(slices.Clone(p.Uses), func(use fault.Use) bool {
			return use.Path != c.probedPath || d.mayBeStaged(use.Volume)
		})
	}
}
