package heal

import (
	"context"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// admit puts the plan's work through the gate, and returns what has passed.
func (h *Healer) admit() (admitted []policy.Work) {
	for _, w := range h.pass.plan.Work {
		if verdict, shut := h.gate(w); shut {
			h.pass.holdUp(w, verdict)
			h.await(verdict)
		} else {
			admitted = append(admitted, w)
		}
	}
	h.lookups.trials.forgetUnwanted()
	return admitted
}

func (p *pass) holdUp(w policy.Work, verdict policy.Verdict) {
	cases := w.Cases
	// While an abort only waits, its pods are hung like any others.
	if w.Kind == policy.Abort && verdict.Action != policy.Wait {
		cases = w.Hang.Cases
	}
	// Hold up only the pods that are being repaired. A reattach that merely looks for
	// processes on a dead mount must not hide that its pod is to be deleted.
	if w.Repair != nil {
		for _, user := range w.Repair.Users {
			if user.Verdict.Action == policy.Mend {
				cases = append(cases, user.Case)
			}
		}
	}
	for _, c := range cases {
		p.holdups[c.Pod.Key] = verdict
	}
}

// gate is the one way to a deletion, a taint, a clear, an abort or a repair. Work that has begun is asked only about a pause.
func (h *Healer) gate(w policy.Work) (verdict policy.Verdict, shut bool) {
	if h.paused() {
		return h.pauseVerdict(w.Kind), true
	}
	switch w.Kind {
	case policy.Replace:
		return h.gateReplace(w.Cases)
	case policy.Abort:
		return h.gateAbort(w.Hang)
	case policy.Restage:
		if waiting := slices.DeleteFunc(slices.Clone(w.Volumes), h.holding); len(waiting) > 0 {
			return h.gateHold(w, waiting)
		}
	case policy.Remount:
		if w.Repair.Taints {
			return h.gateRemount(h.work.remounts[w.Repair.Volume])
		}
	case policy.TearDown, policy.Reattach:
	}
	return policy.Verdict{}, false
}

// gateRemount is for a remount that taints the node. m is nil if it has not begun.
func (h *Healer) gateRemount(m *remount) (policy.Verdict, bool) {
	if m != nil && m.hasCalled() {
		return policy.Verdict{}, false
	}
	if verdict, shut := h.overBudget(remountHold); shut && m == nil {
		return verdict, true
	}
	return h.awaitTurn()
}

// overBudget reports whether a hold of some length would keep the node tainted for too long.
func (h *Healer) overBudget(length time.Duration) (policy.Verdict, bool) {
	return policy.Verdict{Action: policy.Spare, Reason: policy.BudgetSpent, Until: h.pass.Now.Add(budgetPause)}, length > h.Holder.Budget()
}

// gateReplace lets peers go only if all of them can.
func (h *Healer) gateReplace(all []*policy.Case) (verdict policy.Verdict, shut bool) {
	// A single pod passes once its removal has been sent, even if that failed.
	// A group of peers passes only while one of its removals may have worked.
	begun := func(c *policy.Case) bool {
		return h.work.removals[c.Pod.Key] != nil && (len(all) == 1 || h.removalPending(c.Pod))
	}
	if slices.ContainsFunc(all, begun) {
		return policy.Verdict{}, false
	}
	if verdict, shut = h.backingOff(all); shut || len(all) == 1 {
		return verdict, shut
	}
	return h.tryRemovals(all)
}

// backingOff asks about the pods that are deleted with no hold. The others count with their volume.
func (h *Healer) backingOff(all []*policy.Case) (policy.Verdict, bool) {
	for _, c := range all {
		if len(c.Stagings) > 0 {
			continue
		}
		if verdict, shut := h.work.breaker.shut(h.roundOfPod(c), h.pass.Now); shut {
			return verdict, true
		}
	}
	return policy.Verdict{}, false
}

// paused reports whether no work may begin or go on: in a dry run, or once the agent is being uninstalled.
func (h *Healer) paused() bool { return h.work.stopping || h.pass.Config.DryRun }

// pauseVerdict says why a paused agent leaves work undone.
func (h *Healer) pauseVerdict(kind policy.WorkKind) policy.Verdict {
	if h.work.stopping {
		return policy.Verdict{Action: policy.Wait, Reason: policy.Restaging}
	}
	verdict := policy.Verdict{Action: policy.Spare, Reason: policy.DryRun}
	removal := "it would have been deleted"
	if h.pass.Config.Method == config.Evict {
		removal = "it would have been evicted"
	}
	switch kind {
	case policy.Replace:
		verdict.Detail = removal
	case policy.Restage:
		verdict.Detail = removal + " with the staged volume's other users, while the node was held"
	case policy.Abort:
		verdict.Detail = "its connection would have been aborted, and then " + removal
	case policy.Remount:
		verdict.Detail = "its driver would have been asked to mount the volume again, for a repair in place"
	case policy.Reattach:
		verdict.Detail = "the host's live mount would have been swapped into its containers"
	case policy.TearDown:
	}
	return verdict
}

// gateHold lets a hold begin only if it can succeed. The checks that cost a request come last.
func (h *Healer) gateHold(w policy.Work, waiting []*policy.StagedVolume) (verdict policy.Verdict, shut bool) {
	now := h.pass.Now
	wait := policy.Verdict{Action: policy.Wait, Reason: policy.Restaging}
	for _, v := range waiting {
		if verdict, shut := h.work.breaker.shut(h.roundOfVolume(v), now); shut {
			return verdict, true
		}
		left := h.deadlineOf(v, w).Sub(now)
		if left <= 0 {
			return wait, true // it is another agent's hold, and has run out
		}
		if verdict, shut := h.overBudget(left); shut {
			return verdict, true
		}
	}
	// A list of pods that is out of date could hide a user.
	if trouble := h.Pods.Trouble(); trouble.Failing() {
		return trouble.Verdict(policy.LookingUp, now), true
	}
	// A hold that cannot succeed must not take another node's turn.
	if verdict, shut = h.tryRemovals(w.Cases); !shut {
		if verdict, shut = h.awaitTurn(); verdict.Reason == policy.AwaitingTurn {
			h.work.turn.waited = true
			return verdict, true
		}
	} else if !verdict.NeedsPerson() && h.pass.hasTurn() {
		h.pass.wantsTurn = true // while the trials are repeated
	}
	for _, v := range waiting {
		// A plugin that has stopped working can still accept connections.
		answered := h.pass.Snapshot.Drivers[v.Volume.Driver].Answered
		stale := h.work.restages[v.Volume].phase != tainting && answered.Before(policy.Latest(v.Condition.Noticed, now.Add(-answerAge)))
		if stale && !v.AwaitsOnlyTheAPI() && !verdict.NeedsPerson() {
			h.recheckEvery(driverPoll)
			return wait, true
		}
	}
	return verdict, shut
}

// tryRemovals asks the API server whether it would remove each pod. A taint would otherwise close the node for nothing.
func (h *Healer) tryRemovals(all []*policy.Case) (verdict policy.Verdict, shut bool) {
	for _, c := range all {
		request := pods.RemovalOf(c, h.pass.Config)
		trial := h.lookups.trials.want(h, c.Pod.Key, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, request.Try(ctx, h.Client)
		})
		if !trial.Known && !verdict.NeedsPerson() {
			verdict, shut = trial.Trouble.Verdict(policy.Restaging, h.pass.Now), true
			if verdict.NeedsPerson() {
				verdict.Detail = "pod " + c.Pod.String() + ": " + verdict.Detail
			}
		}
	}
	return verdict, shut
}
