package heal

import (
	"context"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// followUp brings the incidents nearer to their outcomes. It yields to a burst of deletions.
func (h *Healer) followUp() {
	due := h.polls.followedUp.Add(outcomePoll)
	if len(h.removals) > 0 {
		due = due.Add(burstPatience)
	}
	if h.scene.Now.Before(due) {
		h.scene.Passed(h.scene.Now.Add(outcomePoll))
		return
	}
	h.polls.followedUp = h.scene.Now
	if h.incidents.Follow(h.scene) {
		h.replan.Raise() // the plan and the readiness gates depend on what is open
	}
}

type toldTaint struct {
	since time.Time // when the taint went on; zero once its end has been told
	began bool
}

// tellTaint puts the beginning and the end of each taint on the Node's record.
func (h *Healer) tellTaint() {
	told := &h.toldTaint
	if !h.taint.On() {
		if !told.since.IsZero() {
			h.Reporter.Untainted(h.scene.Now.Sub(told.since))
		}
		*told = toldTaint{}
		return
	}
	var volumes []fault.Volume
	for volume, record := range h.staged {
		if record.claim != nil && !record.TaintSeen.IsZero() {
			volumes = append(volumes, volume)
		}
	}
	if told.since = h.taint.Since; !told.began && len(volumes) > 0 {
		told.began = true
		h.Reporter.Tainted(volumes, h.taint.Deadline)
	}
}

// Findings returns the pods that have a fault now, each with the verdict that stands. It may be called from any goroutine.
func (h *Healer) Findings() []report.Finding {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.incidents.Findings(h.scene)
}

// History returns the node's past episodes. It may be called from any goroutine.
func (h *Healer) History() (_ []journal.Episode, known bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.incidents.History(), h.acting
}

// Explain says what a newly started agent would do with each pod, and writes nothing. It is called in place of Run, once the pods are synced.
func (h *Healer) Explain(ctx context.Context) (all []policy.Case) {
	h.mu.Lock()
	defer h.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	h.requests = ctx
	h.pass(ctx)
	if !h.lookups.answered() {
		h.loop(ctx, ctx, h.lookups.answered)
	}
	cancel()
	h.unlocked(h.jobs.Wait)
	for _, c := range h.scene.Plan.Cases {
		all = append(all, *c)
	}
	return all
}
