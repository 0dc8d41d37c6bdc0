package detect

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

// tornDown takes eBPF's event, and those that have queued up behind it.
func (o *owner) tornDown(first trigger.Teardown) {
	teardowns := []trigger.Teardown{first}
	for range len(o.teardowns) {
		teardowns = append(teardowns, <-o.teardowns)
	}
	var ended []*conn
	for _, teardown := range teardowns {
		if c := o.records.tornDown(teardown); c != nil {
			ended = append(ended, c)
		} else {
			o.surveySoon.Reset(surveyAfterStranger)
		}
	}
	o.confirm(ended)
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
	if health.SeesTeardowns() {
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
	// The copy keeps the pods' disks in use for some milliseconds, as a runtime's does when it starts a container.
	var shared *probe.Tree
	if len(ended) >= manyDeaths {
		if shared, _ = probe.OpenTree(o.opts.KubeletDir.Pods()); shared != nil {
			defer o.discard(shared.Close)
		}
	}
	var next time.Time
	for i, c := range ended {
		if o.probeEnded(c, shared); i == len(ended)-1 || time.Now().After(next) {
			began := time.Now()
			o.publish()
			next = time.Now().Add(max(burstPublishing, burstShare*time.Since(began)))
		}
	}
}
