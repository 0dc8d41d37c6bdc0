package heal

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// The kernel announces neither an unstage nor a driver's coming and going.
const (
	unstagePoll = 25 * time.Millisecond
	driverPoll  = 200 * time.Millisecond
)

// steerHold keeps the node tainted for as long as any volume needs it.
func (h *Healer) steerHold() {
	held := h.Holder.Status().Held
	var until time.Time
	for _, r := range h.restagings {
		wanted := r.verdict.Action == policy.Delete && !h.cfg.DryRun
		deadline := r.deadline
		if wanted && !r.holding() && r.verdict.Until.After(h.now) {
			if deadline = r.verdict.Until; held {
				r.deadline, r.held, r.begun = deadline, true, false
				h.breaker.count(r.attempt(), h.now)
				h.Reporter.Held()
			}
		}
		if deadline.After(until) {
			until = deadline
		}
		switch {
		case r.holding():
			h.recheckEvery(unstagePoll)
		case wanted || r.verdict.Reason == policy.DriverDown || r.verdict.Reason == policy.Restaging && !r.verdict.Until.IsZero():
			h.recheckEvery(driverPoll)
		}
	}
	h.Holder.HoldUntil(until)
}

func (h *Healer) recheckEvery(interval time.Duration) {
	if !h.now.Before(h.rechecked.Add(interval)) {
		h.rechecked = h.now
		h.Faults.RecheckStagings()
	}
	h.wakeAt(h.rechecked.Add(interval))
}

// awaitHold is the verdict on a pod that may go only once the taint is on.
func (h *Healer) awaitHold(p *patient) (policy.Verdict, bool) {
	if len(p.restagings) == 0 {
		return p.verdict, false
	}
	taint := h.Holder.Status()
	if taint.Held && !slices.ContainsFunc(p.restagings, func(r *restaging) bool { return !r.holding() }) {
		return p.verdict, false
	}
	if taint.Refused != nil {
		return policy.Verdict{Action: policy.Spare, Reason: policy.APIRefused, Detail: quote(taint.Refused)}, true
	}
	return policy.Verdict{Action: policy.Wait, Reason: policy.Restaging}, true
}
