package heal

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// cases holds the open incidents and what has been reported, so that nothing is reported twice.
type cases struct {
	incidents  map[fault.PodUID]*incident
	stuck      map[fault.PodUID]bool      // terminating pods that have been reported
	counted    map[uint64]bool            // dead connections that have been reported
	unhealthy  map[fault.PodUID]time.Time // when each pod was last seen with a daemon that hangs or fails
	followedUp time.Time
	taint      toldTaint
}

type toldTaint struct {
	since time.Time // when the taint went on; zero once its end has been told
	began bool
}

// incident follows one pod from its fault to the outcome.
type incident struct {
	policy.Case           // as last planned, with the verdict that stood
	opened      time.Time // when the pod was first found dead or on a bare directory
	began       time.Time // when its mount died; zero while it only hangs
	told        map[topic]telling
	outcome     report.Outcome
	clearSince  time.Time // since when the pod has had no fault
	successor   successor
}

type topic struct {
	action policy.Action
	reason policy.Reason
}

type telling struct {
	detail string
	at     time.Time
}

// tell opens an incident for each case, and reports each verdict that is new.
func (h *Healer) tell() {
	for key, c := range h.pass.plan.Cases {
		in, verdict := h.cases.incidents[key], h.pass.verdictOn(c)
		if verdict.Action == policy.Ignore {
			continue
		}
		if in == nil {
			in = &incident{told: map[topic]telling{}}
			h.cases.incidents[key] = in
		}
		if slices.ContainsFunc(c.Faults, isMissing) && !slices.ContainsFunc(in.Faults, isMissing) {
			h.suspectSeals()
		}
		faults := keepNames(c.Faults, in.Faults)
		in.Case = *c
		in.Faults, in.Verdict, in.clearSince = faults, verdict, time.Time{}
		h.noteDeaths(in)
		h.tellVerdict(in)
	}
}

func isMissing(f fault.Fault) bool { return f.State == fault.Missing }

// keepNames keeps the earlier form of a fault that no longer names its volume. That happens when a dead mount has left the host
// and is still in a container, until the pod's claim has been read. Without the name, a repair in that moment would match no volume.
func keepNames(now, before []fault.Fault) []fault.Fault {
	faults := slices.Clone(now)
	for i, f := range faults {
		if j := slices.IndexFunc(before, func(old fault.Fault) bool { return old.ID == f.ID }); j >= 0 && f.Kind == "" {
			faults[i] = before[j]
		}
	}
	return faults
}

func (h *Healer) noteDeaths(in *incident) {
	// The clock starts with the death, not with a hang before it.
	if first := in.Faults[0]; in.began.IsZero() && first.State == fault.Dead {
		in.opened, in.began = h.pass.Now, first.Began
	} else if in.began.IsZero() && first.State == fault.Missing {
		in.opened, in.began = h.pass.Now, h.pass.Now
	}
	if in.Pod.Finished || in.Verdict.Reason == policy.MayFinish {
		return
	}
	for _, f := range in.Faults {
		podHasIt := f.Where != fault.AtStaging && f.Where != fault.Overlaid
		daemonDied := f.State == fault.Dead && !f.Plug
		volumeKnown := f.Kind != ""
		if podHasIt && daemonDied && volumeKnown && !h.cases.counted[f.ID] {
			h.cases.counted[f.ID] = true
			h.Reporter.Died(f)
		}
	}
}

func (h *Healer) tellVerdict(in *incident) {
	p, verdict := &h.pass, in.Verdict
	about := topic{verdict.Action, verdict.Reason}
	if verdict.Action == policy.Delete {
		return
	}
	if verdict.Action == policy.Wait || verdict.Action == policy.Mend {
		if _, told := in.told[about]; !told {
			in.told[about] = telling{}
			h.Reporter.Waiting(in.Case)
		}
		// A repair that is tried again for a spared pod is no news.
		if !h.waitedTooLong(in) || verdict.Reason == policy.Repairing && in.outcome != "" {
			return
		}
		about.action = policy.Spare
	}
	last, told := in.told[about]
	if verdict.Reason == policy.NotDead {
		told = told || p.Now.Sub(h.cases.unhealthy[in.Pod.Key]) < flapTime
		h.cases.unhealthy[in.Pod.Key] = p.Now
	}
	// Only the pods in the way are worth another Event. Other particulars, such as an error's text, change all the time.
	renew := verdict.Reason == policy.UserInTheWay && verdict.Detail != last.detail && p.passed(last.at.Add(renewalPause))
	// A process that has since been found to keep the dead mount is worth another Event too.
	if progress := p.Repairs[in.Pod.Key]; progress.Stage == policy.Lingering && last.at.Before(progress.Since) {
		renew = true
	}
	if told && !renew {
		return
	}
	in.told[about] = telling{verdict.Detail, p.Now}
	h.Reporter.Spared(in.Case, !told)
	if verdict.NeedsPerson() {
		h.end(in, report.NeedsPerson, p.Now, "")
	}
}

func (h *Healer) waitedTooLong(in *incident) bool {
	return !in.opened.IsZero() && h.pass.passed(in.opened.Add(silenceLimit))
}

// needsPerson also holds for a long wait that has no end in sight.
func (h *Healer) needsPerson(in *incident) bool {
	endless := in.Verdict.Action == policy.Wait && in.Verdict.Until.IsZero() && h.waitedTooLong(in)
	return in.Verdict.NeedsPerson() || endless
}

func (h *Healer) end(in *incident, outcome report.Outcome, at time.Time, note string) {
	if in.outcome != outcome && !in.began.IsZero() {
		in.outcome = outcome
		h.Reporter.Ended(in.Case, outcome, at.Sub(in.began), note)
	}
}

// followUp brings each incident to its outcome, and counts the pods that are affected. It yields to a burst of deletions.
func (h *Healer) followUp() {
	p, all := &h.pass, &h.cases
	if len(all.incidents)+len(all.stuck)+len(p.plan.Teardowns) == 0 {
		return
	}
	due := all.followedUp.Add(outcomePoll)
	if h.requests.removing > 0 {
		due = due.Add(burstPatience)
	}
	if p.Now.Before(due) {
		p.wakeAt(p.Now.Add(outcomePoll))
		return
	}
	all.followedUp = p.Now
	affected := &report.Affected{ByReason: map[policy.Reason]int{}}
	h.reportStuck(affected)
	live := h.liveUses()
	h.matchReplacements()
	for key, in := range all.incidents {
		if h.follow(in, live, affected) {
			delete(all.incidents, key)
			delete(h.work.removals, key)
			h.forgetIncident(key)
		}
	}
	h.Reporter.Metrics.SetAffected(affected)
	h.work.breaker.forgetOld(p.Now)
	maps.DeleteFunc(all.unhealthy, func(_ fault.PodUID, seen time.Time) bool { return p.Now.Sub(seen) > flapTime })
	dead := map[uint64]bool{}
	for _, f := range p.Snapshot.Faults {
		dead[f.ID] = true
	}
	maps.DeleteFunc(all.counted, func(id uint64, _ bool) bool { return !dead[id] })
}

// follow reports whether there is nothing left to follow.
func (h *Healer) follow(in *incident, live liveUses, affected *report.Affected) (over bool) {
	key := in.Pod.Key
	pod, r := h.Pods.Get(key), h.work.removals[key]
	leaving := pod == nil || pod.Terminating()
	// A pod that goes soon after a request with no answer has most likely gone by that request.
	if r != nil && leaving && !r.running && h.pass.Now.Before(r.inDoubtUntil.Add(removalCheck)) {
		h.reportRemoval(r)
	}
	removed := r != nil && !r.reported.IsZero()
	switch {
	case removed && (leaving || !h.WholeNode):
		if pod != nil && !h.cases.stuck[key] {
			affected.ByReason[policy.Terminating]++
		}
		return h.awaitReplacement(in, pod, live, affected)
	case r != nil && r.running:
	case leaving:
		return true // someone else has deleted it
	case h.pass.plan.Cases[key] == nil && !h.removalPending(pod) && !h.repairUnderWay(key):
		if over = h.awaitRepair(in, live); over {
			h.suspectSeals()
		}
	}
	if !over {
		affected.ByReason[in.Verdict.Reason]++
		if h.needsPerson(in) {
			affected.NeedPerson++
		}
	}
	return over
}

// reportStuck tells of pods that are still there well after their grace period,
// if the agent has deleted them or they have a FUSE volume left over.
func (h *Healer) reportStuck(affected *report.Affected) {
	p := &h.pass
	stuck := map[fault.PodUID]bool{}
	for _, key := range slices.Concat(slices.Collect(maps.Keys(h.work.removals)), slices.Collect(maps.Keys(h.work.teardowns))) {
		pod := h.Pods.Get(key)
		if pod == nil || stuck[key] {
			continue
		}
		deadline := pod.Deadline
		if r := h.work.removals[key]; !h.WholeNode && r != nil && !r.reported.IsZero() {
			deadline = r.reported.Add(policy.Grace(pod, p.Config))
		}
		if deadline.IsZero() || !h.seenSince(deadline.Add(policy.TeardownTime)) {
			continue
		}
		if !h.cases.stuck[key] && !h.becomesStuck(key, deadline) {
			continue
		}
		stuck[key] = true
		affected.ByReason[policy.StuckTerminating]++
		affected.NeedPerson++
		if !h.cases.stuck[key] {
			h.Reporter.Stuck(pod, p.plan.Teardowns[key], h.whyNotCleared(key))
		}
	}
	h.cases.stuck = stuck
}

// becomesStuck is for a pod that has had the usual time after its deadline.
func (h *Healer) becomesStuck(key fault.PodUID, deadline time.Time) bool {
	t := h.work.teardowns[key]
	switch {
	case h.work.removals[key] == nil && h.pass.plan.Teardowns[key] == nil:
		return false // someone else has deleted it, and no FUSE volume is in its way
	case h.work.helped[key], t != nil && t.phase != idle:
		return h.seenSince(deadline.Add(helpedTeardownTime))
	default:
		return true
	}
}

func (h *Healer) whyNotCleared(key fault.PodUID) string {
	plan, t := h.pass.plan.Teardowns[key], h.work.teardowns[key]
	switch {
	case plan == nil:
		return ""
	case plan.Verdict.Action != policy.Clear:
		return plan.Verdict.String()
	case h.paused():
		return h.pauseVerdict(policy.TearDown).String()
	case t != nil && t.change.err != nil:
		return pods.Quote(t.change.err)
	default:
		return ""
	}
}
