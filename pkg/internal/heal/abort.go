package heal

import (
	"context"
	"maps"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// abort tracks the attempts to end one hung connection. It is dropped when the plan or the gate drops the work.
type abort struct {
	attempts
	done bool
}

// gateAbort asks what the gate would ask about the healing that is to follow.
func (h *Healer) gateAbort(hang *policy.Hang) (verdict policy.Verdict, shut bool) {
	now := h.pass.Now
	for _, v := range hang.Volumes {
		if verdict, shut := h.work.breaker.shut(h.roundOfVolume(v), now); shut {
			return verdict, true
		}
		if verdict, shut := h.overBudget(v.Verdict.Until.Sub(now)); shut {
			return verdict, true
		}
	}
	if trouble := h.pass.taint.Trouble; len(hang.Volumes) > 0 && trouble.Failing() {
		return trouble.Verdict(policy.LookingUp, now), true
	}
	if trouble := h.Pods.Trouble(); trouble.Failing() {
		return trouble.Verdict(policy.LookingUp, now), true
	}
	if verdict, shut := h.backingOff(hang.Cases); shut {
		return verdict, true
	}
	return h.tryRemovals(hang.Cases)
}

func (h *Healer) abortConnections(admitted []policy.Work) {
	current := map[uint64]bool{}
	for _, w := range admitted {
		if w.Kind != policy.Abort {
			continue
		}
		conn := w.Hang
		current[conn.ID] = true
		if h.work.aborts[conn.ID] == nil {
			h.work.aborts[conn.ID] = &abort{}
		}
		if a := h.work.aborts[conn.ID]; !a.done && a.due(&h.pass) {
			h.sendAbort(a, w.Hang)
		}
	}
	maps.DeleteFunc(h.work.aborts, func(id uint64, _ *abort) bool { return !current[id] })
}

func (h *Healer) sendAbort(a *abort, hang *policy.Hang) {
	a.running = true
	h.requests.start(func(ctx context.Context) error { return h.Connections.Abort(ctx, hang.ID) }, func(err error) {
		a.running, a.done = false, err == nil
		if a.done {
			h.Reporter.Aborted(hang)
			return
		}
		a.failed()
		if a.failures == 1 {
			h.Log.Warn("cannot abort a hung connection", "device", hang.Device.String(), "error", err)
		}
	})
}
