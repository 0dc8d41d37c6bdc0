package incident

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// death is a connection that has ended under a pod. It keeps the cause, which its daemon's pod shows only for a while.
type death struct {
	fault.Condition
	counted bool
	seen    time.Time // when a pod last had it
}

// explain gives a case's faults the best cause that is known.
func (t *Tracker) explain(s *Scene, c *policy.Case) {
	for i, f := range c.Faults {
		if f.State != fault.Dead || f.Plug || f.ID == 0 {
			continue
		}
		d := t.deaths[f.ID]
		if d == nil {
			d = &death{Condition: f.Condition}
			d.Cause, t.deaths[f.ID] = s.CauseOf(f.Condition), d
		}
		c.Faults[i].Cause, d.seen = d.Cause, s.Now
	}
}

// countDeaths counts each connection once, and only if a running pod had it.
func (t *Tracker) countDeaths(in *incident) {
	if in.Pod.Finished || in.Verdict.Reason == policy.MayFinish {
		return
	}
	for _, f := range in.Faults {
		podHasIt := f.Where != fault.AtStaging && f.Where != fault.Overlaid
		if d := t.deaths[f.ID]; d != nil && !d.counted && podHasIt && f.Kind != "" {
			d.counted = true
			t.reporter.Died(f)
		}
	}
}

// followDeaths looks for causes that kubelet reports late, and forgets the connections that have gone.
func (t *Tracker) followDeaths(s *Scene) {
	for id, d := range t.deaths {
		if d.Cause.Pod == "" && s.Now.Sub(d.Noticed) < causeTime {
			d.Cause = s.CauseOf(d.Condition)
		}
		if s.Now.Sub(d.seen) > flapTime && !slices.ContainsFunc(s.Snapshot.Connections, func(c *fault.Connection) bool { return c.ID == id }) {
			delete(t.deaths, id)
		}
	}
}
