package heal

import (
	"maps"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// polls remembers when each kind of second look was last asked for.
type polls struct{ rechecked, resurveyed, foundStagings, readNode time.Time }

// wakeAt asks for another pass, if t is yet to come.
func (p *pass) wakeAt(t time.Time) {
	if t.After(p.Now) && (p.wake.IsZero() || t.Before(p.wake)) {
		p.wake = t
	}
}

// soon asks for another pass, for which this one has changed the situation.
func (p *pass) soon() { p.wakeAt(p.Now.Add(time.Millisecond)) }

// passed reports whether t has come, and asks for a pass then if it has not.
func (p *pass) passed(t time.Time) bool {
	p.wakeAt(t)
	return !p.Now.Before(t)
}

// seenSince reports whether the mounts have been looked at since t, and sees to it that they will be.
func (h *Healer) seenSince(t time.Time) bool {
	if !h.pass.Snapshot.Surveyed.Before(t) {
		return true
	}
	if !h.pass.passed(t) {
		return false
	}
	if h.polls.resurveyed.Before(t) {
		h.polls.resurveyed = h.pass.Now
		h.Faults.Resurvey()
	} else {
		h.resurveyEvery(foldersPoll) // in case that survey has failed
	}
	return false
}

// containersSeenSince is seenSince for the running containers too, which not every survey reads.
func (h *Healer) containersSeenSince(t time.Time) bool {
	if !h.seenSince(t) {
		return false
	}
	seen := !h.pass.Snapshot.Containers.Read.Before(t)
	if !seen {
		h.resurveyEvery(foldersPoll)
	}
	return seen
}

func (h *Healer) recheckEvery(interval time.Duration) {
	h.pass.every(interval, &h.polls.rechecked, h.Faults.Recheck)
}

func (h *Healer) resurveyEvery(interval time.Duration) {
	h.pass.every(interval, &h.polls.resurveyed, h.Faults.Resurvey)
}

func (p *pass) every(interval time.Duration, last *time.Time, look func()) {
	if !p.Now.Before(last.Add(interval)) {
		*last = p.Now
		look()
	}
	p.wakeAt(last.Add(interval))
}

// awaitChanges sees to it that each verdict is made again when it may have changed.
func (h *Healer) awaitChanges() {
	plan := h.pass.plan
	for _, c := range plan.Cases {
		h.await(h.pass.verdictOn(c))
	}
	for _, v := range plan.StagedVolumes {
		h.await(v.Verdict)
		if len(v.Users) == 0 && len(v.Pods) > 0 {
			h.resurveyEvery(slowPoll)
		}
	}
	for _, c := range h.pass.Snapshot.Connections {
		// Nothing announces that a driver is back, and an abort waits for that.
		if c.State == fault.Hung && h.pass.Config.AbortHungAfter > 0 {
			h.recheckEvery(slowPoll)
		}
	}
	for _, t := range plan.Teardowns {
		h.await(t.Verdict)
		if t.Verdict.Action == policy.Wait && t.Verdict.Until.IsZero() {
			h.resurveyEvery(stoppingPoll)
		}
	}
}

// askQuestions has the kernel side look at what the plan and the open incidents depend on.
func (h *Healer) askQuestions() {
	q := fault.Questions{HostMounts: maps.Clone(h.pass.plan.HostMounts), Unmounted: map[fault.Volume]fault.Condition{}}
	for _, in := range h.cases.incidents {
		for _, f := range in.Faults {
			switch {
			case f.Kind == fault.HostPath && f.HostPoint != "" && in.outcome != report.Healed:
				q.HostMounts[f.HostPoint] = true
			case in.successor.unmounted && policy.Curable(f):
				q.Unmounted[f.Volume] = f.Condition
			}
		}
	}
	h.Faults.Ask(q)
}

func (h *Healer) await(verdict policy.Verdict) {
	switch {
	case verdict.Action == policy.Wait && !verdict.Until.IsZero():
		h.seenSince(verdict.Until)
	case verdict.Action == policy.Spare:
		h.pass.wakeAt(verdict.Until)
	}
	switch {
	case verdict.Reason == policy.DriverDown && verdict.Action == policy.Wait:
		h.recheckEvery(driverPoll)
	case verdict.Reason == policy.DriverDown:
		h.recheckEvery(slowPoll)
	case verdict.Reason == policy.NotHelping:
		h.resurveyEvery(slowPoll)
	}
}
