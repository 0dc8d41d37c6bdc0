package detect

import (
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// probeCandidates is how many of a connection's mounts a probe tries, in case some cannot be reached.
const probeCandidates = 3

// probeEnded runs in the agent itself, since a probe of an ended connection
// cannot block. A path that leads through another FUSE mount can, and is left to the helper.
func (o *owner) probeEnded(c *conn, shared *probe.Tree) {
	if c.site == nil || c.site.mounts[0].Entry != c.site.mounts[0].Path {
		o.probeInHelper(c)
		return
	}
	m, open := c.site.mounts[0], probe.Open
	if shared.Has(m) {
		open = shared.Open
	}
	clone, err := open(m)
	if err != nil {
		o.probeInHelper(c)
		return
	}
	// The clone pins the device number: unless the handle is stale, it is of this connection.
	if c.handle.Status() != probe.Gone {
		o.record(c, m, clone.AskEnded())
	}
	if shared.Has(m) {
		clone.Close()
	} else {
		o.discard(clone.Close)
	}
}

// discard closes a copy of mounts, which waits for every processor to pass through the scheduler.
func (o *owner) discard(release func()) {
	o.tasks.Go(func() {
		o.discarding.Lock()
		defer o.discarding.Unlock()
		release()
	})
}

func (o *owner) record(c *conn, m mounts.Mount, result probe.Result) {
	if o.records.probed(c, probed{result, m.Path, o.watch.Version(), o.opts.ProbeTimeout}) {
		if o.unpublished = true; c.state == fault.Hung {
			o.surveySoon.Reset(surveyAfterDeath) // for the containers that have it
		}
	}
}

// probeInHelper starts a probe that may block, unless one is outstanding.
func (o *owner) probeInHelper(c *conn) {
	targets := o.records.probeTargets(c)
	if c.probing || targets == nil {
		return
	}
	c.probing = true
	candidates, version := targets[:min(probeCandidates, len(targets))], o.records.layout.version
	hostVersion := o.records.hostVersion
	if !candidates[0].InHost {
		hostVersion = o.hostVersion()
	}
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
			case result.Outcome == probe.Unreachable && (o.watch.Version() != version || o.hostVersion() != hostVersion):
				o.Resurvey() // the mount has moved
			case result.Outcome == probe.Answered || c.handle.Status() != probe.Gone:
				o.record(c, m, result)
			}
		})
	})
}

func (o *owner) askHelper(c *conn, candidates []mounts.Mount) (asked mounts.Mount, result probe.Result) {
	for i, m := range candidates {
		late := func() { o.post(func() { o.record(c, m, probe.Result{Outcome: probe.Late}) }) }
		answer := o.helper.Probe(o.ctx, m, late)
		if i == 0 || answer.Outcome != probe.Unreachable {
			asked, result = m, answer
		}
		// Every request fails on a bind of a folder that has been deleted since, however well its daemon is.
		if mayBeDeleted := answer.Outcome == probe.Failed && m.Root != "/"; answer.Outcome != probe.Unreachable && !mayBeDeleted {
			break
		}
	}
	return asked, result
}
