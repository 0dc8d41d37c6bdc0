package detect

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// probeCandidates is how many of a connection's mounts a probe tries, in case some cannot be reached.
const probeCandidates = 3

// tornDown takes eBPF's event.
func (o *owner) tornDown(teardown trigger.Teardown) {
	if c := o.records.tornDown(teardown); c != nil {
		o.confirm([]*conn{c})
	} else {
		o.surveySoon.Reset(surveyAfterStranger)
	}
}

// sweep reads fusectl for every connection, and probes only those that have
// ended. It reports whether there were any.
func (o *owner) sweep(by fault.Trigger) bool {
	health := o.Health()
	if health.SelfTest != nil {
		return false
	}
	now, lastSweep := time.Now(), o.swept
	o.swept = now
	var ended []*conn
	for _, c := range o.records.conns {
		if c.end == nil && c.handle.Ended() {
			ended = append(ended, c)
		}
	}
	if health.Live(fault.EBPF) {
		o.awaitTeardowns(ended)
	}
	ended = slices.DeleteFunc(ended, func(c *conn) bool { return c.end != nil })
	for _, c := range ended {
		if by == fault.Scan && c.opened.Before(lastSweep) {
			o.records.ended(c, by, lastSweep)
		} else {
			o.records.ended(c, by, now)
		}
	}
	o.confirm(ended)
	return len(ended) > 0
}

// awaitTeardowns lets eBPF name the cause of deaths that fusectl has shown first.
func (o *owner) awaitTeardowns(ended []*conn) {
	unexplained := func(c *conn) bool {
		_, arrived := o.records.teardownOf(c)
		return c.end == nil && !arrived
	}
	for timeout := time.After(teardownPatience); slices.ContainsFunc(ended, unexplained); {
		select {
		case teardown := <-o.teardowns:
			o.tornDown(teardown)
		case <-timeout:
			return
		}
	}
}

// confirm is the fast path: it probes connections that have ended, and publishes their deaths.
func (o *owner) confirm(ended []*conn) {
	if len(ended) == 0 {
		return
	}
	o.surveySoon.Reset(surveyAfterDeath)
	o.lookAtDrivers()
	var published time.Time
	for i, c := range ended {
		if o.probeEnded(c); i == len(ended)-1 || time.Since(published) > burstPublishing {
			o.publish()
			published = time.Now()
		}
	}
}

// probeEnded runs in the agent itself, since a probe of an ended connection
// cannot block. A path that leads through another FUSE mount can, and is left to the helper.
func (o *owner) probeEnded(c *conn) {
	if c.site == nil {
		return
	}
	m := c.site.mounts[0]
	if m.Entry != m.Path {
		o.probeInHelper(c)
		return
	}
	clone, err := probe.Open(m)
	if err != nil {
		o.probeInHelper(c)
		return
	}
	// The clone pins the device number: unless the handle is stale, it is of this connection.
	if c.handle.Status() != probe.Gone {
		o.record(c, m, clone.AskEnded())
	}
	// Closing a clone waits for every processor to pass through the scheduler.
	o.tasks.Go(func() {
		o.discarding.Lock()
		defer o.discarding.Unlock()
		clone.Close()
	})
}

func (o *owner) record(c *conn, m mounts.Mount, result probe.Result) {
	if o.records.probed(c, probed{result, m.Path, o.watch.Version(), o.opts.ProbeTimeout}) {
		o.unpublished = true
	}
}

// probeInHelper starts a probe that may block, unless one is outstanding.
func (o *owner) probeInHelper(c *conn) {
	if c.probing || c.site == nil {
		return
	}
	c.probing = true
	candidates, version := c.site.mounts[:min(probeCandidates, len(c.site.mounts))], o.records.layout.version
	o.tasks.Go(func() {
		m, result := o.askHelper(c, candidates)
		if result.Outcome == probe.Failed && c.handle.Status() == probe.Up {
			wake.Sleep(o.ctx, dyingTime)
		}
		if o.ctx.Err() != nil {
			return
		}
		o.post(func() {
			defer func() { c.probing = false }()
			if result.Outcome == probe.Failed && c.end == nil && c.handle.Status() == probe.Ended {
				o.sweep(fault.Scan)
			}
			switch {
			case result.Outcome == probe.Unreachable && o.watch.Version() != version:
				o.Resurvey() // the mount has moved
			case result.Outcome == probe.Answered || c.handle.Status() != probe.Gone:
				o.record(c, m, result)
			}
		})
	})
}

func (o *owner) askHelper(c *conn, candidates []mounts.Mount) (mounts.Mount, probe.Result) {
	var result probe.Result
	for _, m := range candidates {
		late := func() { o.post(func() { o.record(c, m, probe.Result{Outcome: probe.Late}) }) }
		if result = o.helper.Probe(o.ctx, m, late); result.Outcome != probe.Unreachable {
			return m, result
		}
	}
	return candidates[0], result
}
