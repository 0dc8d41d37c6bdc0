package heal

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// judgedForeignTaint reports whether the node has been searched for broken
// stagings since another agent wrote the taint, and sees to it that it will be.
func (h *Healer) judgedForeignTaint() bool {
	seen := h.pass.taint.Foreign.Seen
	if seen.IsZero() {
		return true
	}
	if h.pass.Snapshot.StagingsPending {
		h.polls.foundStagings = time.Time{} // the last dead mount may go before the verdict, and leave no trace
		return false
	}
	if h.polls.foundStagings.Before(seen) {
		h.Faults.FindStagings(h.pass.taint.Foreign.MayBeFor, seen)
		h.polls.foundStagings = time.Now().Add(time.Nanosecond) // a survey that began at this very moment may have missed it
	}
	return h.seenSince(h.polls.foundStagings)
}

// followForeignTaint takes up the broken stagings that another agent's taint may be for.
func (h *Healer) followForeignTaint() {
	foreign := h.pass.taint.Foreign
	if foreign.Seen.IsZero() || !h.judgedForeignTaint() {
		return
	}
	for _, s := range h.pass.Snapshot.Stagings {
		r := h.restageOf(s)
		// Tainting may yet be given up, and the other agent's hold must be followed then.
		if r.phase == tainting || r.foreignSeen.Equal(foreign.Seen) || !foreign.MayBeFor(s.Volume) {
			continue
		}
		r.foreignSeen = foreign.Seen
		if r.phase == idle || r.phase == halted || r.phase == failed {
			h.enter(&r.machine, following)
		}
	}
}

// lockedOut reports whether the taint could keep a pod off the node that a volume needs.
func (h *Healer) lockedOut(v *policy.StagedVolume) bool {
	_, mounter := h.pass.Mounters.LockedOut()
	return mounter || h.pass.Snapshot.Drivers[v.Volume.Driver].State == fault.DriverDown
}

// steerTaint keeps the node tainted for as long as any volume needs it.
func (h *Healer) steerTaint() {
	need := hold.Need{Looked: h.pass.Snapshot.Surveyed, LacksTurn: !h.pass.hasTurn()}
	leave := !h.judgedForeignTaint()
	for volume, r := range h.work.restages {
		if r.phase == tainting || r.holding() {
			need.Volumes = append(need.Volumes, volume)
			need.Began, need.Until = policy.Latest(need.Began, r.hold.began), policy.Latest(need.Until, r.hold.deadline)
		}
		leave = leave || r.phase == plugging || h.mayBeHeldByAnother(r)
	}
	for volume, m := range h.work.remounts {
		if h.remountNeedsTaint(m) {
			need.Volumes = append(need.Volumes, volume)
			need.Began, need.Until = policy.Latest(need.Began, m.taintAsked), policy.Latest(need.Until, m.taintAsked.Add(remountHold))
		}
	}
	switch {
	case len(need.Volumes) > 0:
		h.seenSince(h.pass.taint.Lost) // asks for the look that the holder needs before it puts a lost taint back
		h.Holder.Hold(need)
	case leave, h.stagedRemovalPending():
		h.Holder.Leave()
	default:
		h.Holder.Release(h.pass.taint)
	}
	h.steerTurn(need)
	h.tellTaint(need)
}

func (h *Healer) mayBeHeldByAnother(r *restage) bool {
	v, foreign := r.volume, h.pass.taint.Foreign
	if !foreign.MayBeFor(v.Volume) || h.pass.passed(foreign.Deadline) {
		return false
	}
	if !r.foreignSeen.Equal(foreign.Seen) {
		h.recheckEvery(driverPoll)
		return true // the next pass follows it
	}
	doneSinceWritten := r.phase == done && foreign.Seen.Before(r.entered)
	if doneSinceWritten || h.work.stopping || h.lockedOut(v) {
		return false
	}
	h.recheckEvery(driverPoll)
	// No agent begins a hold for a volume that the plan spares.
	return foreign.Names(v.Volume) || v.UnderWay() || v.Verdict.Action != policy.Spare
}

// stagedRemovalPending keeps the taint on after a driver's own repair: the volume can break again before the deletion arrives.
func (h *Healer) stagedRemovalPending() bool {
	if !h.pass.taint.On() || h.work.stopping {
		return false
	}
	for key, r := range h.work.removals {
		if pod := h.Pods.Get(key); len(r.of.Stagings) > 0 && pod != nil && h.removalPending(pod) {
			return true
		}
	}
	return false
}

// foreignRemovalMayArrive keeps the taint on when a hold ends early. Another agent may have sent a deletion that can still commit,
// even for a user that this agent does not know yet. None can commit after that agent's deadline. An uninstall cannot wait for this.
func (h *Healer) foreignRemovalMayArrive(r *restage) bool {
	p, foreign := &h.pass, h.pass.taint.Foreign
	if !foreign.MayBeFor(r.volume.Volume) || h.work.stopping {
		return false
	}
	return !p.passed(foreign.Deadline) && !p.passed(r.entered.Add(lateCommitTime))
}

// handOver is for an agent that has been told to stop. In an upgrade or a restart,
// the next agent continues a hold. After an uninstall there is none, so this one ends it.
func (h *Healer) handOver(ctx context.Context) {
	self := h.Pods.Get(h.Self)
	tainted := func() bool {
		return h.Holder.Status().On() ||
			slices.ContainsFunc(slices.Collect(maps.Values(h.work.restages)), func(r *restage) bool { return r.phase == tainting }) ||
			slices.ContainsFunc(slices.Collect(maps.Values(h.work.remounts)), func(m *remount) bool { return m.phase == tainting })
	}
	if !h.WholeNode || h.Self == "" || self == nil || !tainted() {
		return
	}
	handedOver := func() bool {
		return !tainted() || slices.ContainsFunc(h.Pods.All(), func(pod *policy.Pod) bool {
			return pod.Key != self.Key && pod.Workload() == self.Workload() && !pod.Terminating()
		})
	}
	waiting, cancel := context.WithTimeout(ctx, successorTime)
	defer cancel()
	h.loop(waiting, handedOver)
	if now := h.Pods.Get(h.Self); handedOver() || now != nil && !now.Terminating() {
		return
	}
	h.work.stopping = true
	windingDown, cancel := context.WithTimeout(ctx, windDownTime)
	defer cancel()
	h.loop(windingDown, func() bool { return !tainted() })
}
