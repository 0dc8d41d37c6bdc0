package heal

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

const (
	// settleTime is how long a mount must have worked to count.
	settleTime = time.Second
	// After arrivalTime with no replacement here, it is taken to run on another node.
	arrivalTime = 30 * time.Second
	// startTime is how long a replacement gets to have its volume mounted.
	startTime      = 5 * time.Minute
	verifyInterval = 100 * time.Millisecond
)

// incident follows one pod from its fault to the outcome.
type incident struct {
	policy.Case // as last decided on
	began       time.Time
	verdict     policy.Verdict
	told        map[told]bool
	outcome     report.Outcome
	clearSince  time.Time // since when the pod has had no ailment

	// The removal.
	running, evicted, staged bool
	unsure                   bool // a request failed in a way that may still have removed the pod
	failures                 int
	askedAt, retryAt         time.Time
	outdated                 string // the resource version that the API server called out of date
	refusal                  *policy.Verdict

	// What came after it.
	removedAt, goneAt, liveSince time.Time
	replacement                  fault.PodUID
	stuck, handedOn              bool
}

type told struct {
	action policy.Action
	reason policy.Reason
}

func (h *Healer) incident(p *patient) *incident {
	in := h.incidents[p.Pod.Key]
	if in == nil {
		in = &incident{Case: p.Case, told: map[told]bool{}}
		h.incidents[p.Pod.Key] = in
	}
	// The clock starts with the death, not with a hang before it.
	if a := p.Ailments[0]; in.began.IsZero() && a.Connection == nil {
		in.began = h.now
	} else if in.began.IsZero() && a.Connection.State == fault.Dead {
		in.began = a.Connection.Began
	}
	return in
}

func (h *Healer) removed(pod *policy.Pod) bool {
	in := h.incidents[pod.Key]
	return in != nil && !in.askedAt.IsZero()
}

func (h *Healer) end(in *incident, outcome report.Outcome, at time.Time, note string) {
	if in.outcome != outcome && !in.began.IsZero() {
		in.outcome = outcome
		h.Reporter.Ended(in.Case, outcome, at.Sub(in.began), note)
	}
}

// followUp brings each incident to its outcome. It yields to a burst of deletions.
func (h *Healer) followUp(all patients) {
	if len(h.incidents) == 0 {
		return
	}
	if due := h.verified.Add(verifyInterval); h.now.Before(due) || h.removing > 0 && h.now.Before(due.Add(time.Second)) {
		h.wakeAt(h.now.Add(verifyInterval))
		return
	}
	h.verified = h.now
	live := h.liveDrivers()
	h.matchReplacements()
	affected := &report.Affected{ByReason: map[policy.Reason]int{}}
	for key, in := range h.incidents {
		pod := h.Pods.Get(key)
		leaving := pod == nil || pod.Terminating()
		if in.unsure && leaving && !in.running && in.removedAt.IsZero() {
			h.noteRemoved(in)
		}
		over := false
		switch {
		case in.running:
		case !in.removedAt.IsZero():
			over = h.verify(in, pod, all, live)
		case leaving:
			over = true // someone else has deleted it
		case all[key] == nil:
			over = h.awaitRepair(in, live[key])
		}
		if over {
			delete(h.incidents, key)
			continue
		}
		if in.removedAt.IsZero() || pod != nil || in.outcome == report.NeedsPerson {
			affected.ByReason[in.verdict.Reason]++
			if in.verdict.NeedsPerson() || in.stuck || in.outcome == report.NeedsPerson && pod == nil {
				affected.NeedPerson++
			}
		}
	}
	h.Reporter.Metrics.SetAffected(affected)
	h.forget()
}

func (h *Healer) forget() {
	h.breaker.forgetOld(h.now)
	dead := map[uint64]bool{}
	for _, c := range h.snapshot.Connections {
		if c.State == fault.Dead {
			dead[c.ID] = true
		}
	}
	maps.DeleteFunc(h.counted, func(id uint64, _ bool) bool { return !dead[id] })
}

// liveDrivers lists, by pod, the drivers of the volumes whose daemons answer.
func (h *Healer) liveDrivers() map[fault.PodUID][]string {
	live := map[fault.PodUID][]string{}
	for _, c := range h.snapshot.Connections {
		for _, use := range c.Uses {
			if c.State == fault.Healthy {
				live[use.Pod] = append(live[use.Pod], use.Volume.Driver)
			}
		}
	}
	return live
}

// awaitRepair waits for a second look before it believes that a fault has gone:
// a repair of the host's path may not have reached the container.
func (h *Healer) awaitRepair(in *incident, live []string) (over bool) {
	if in.clearSince.IsZero() {
		in.clearSince = h.now
	}
	if !h.seenSince(in.clearSince.Add(settleTime)) {
		return false
	}
	switch {
	case !slices.Contains(live, in.Ailments[0].Volume.Driver):
	case in.began.IsZero():
		h.Reporter.Recovered(in.Case)
	case h.snapshot.SeesContainers:
		h.end(in, report.Repaired, in.clearSince, "its driver has repaired it, so the pod stays")
	default:
		h.end(in, report.Repaired, in.clearSince, "its driver has repaired the host's path; without hostPID the agent cannot see whether that reached the container")
	}
	return true
}

// matchReplacements pairs each removed pod with a newer pod of its workload.
func (h *Healer) matchReplacements() {
	taken := map[fault.PodUID]bool{}
	var unmatched []*incident
	for _, in := range h.incidents {
		if in.removedAt.IsZero() {
			continue
		}
		if pod := h.Pods.Get(in.replacement); pod != nil && (!pod.Terminating() || h.incidents[pod.Key] != nil) {
			taken[in.replacement] = true
		} else if in.replacement = ""; in.outcome != report.Healed {
			unmatched = append(unmatched, in)
		}
	}
	if len(unmatched) == 0 || !h.Verify {
		return
	}
	newcomers := map[string][]*policy.Pod{}
	for _, pod := range h.Pods.All() {
		if !taken[pod.Key] && (!pod.Terminating() || h.incidents[pod.Key] != nil) {
			newcomers[pod.Workload()] = append(newcomers[pod.Workload()], pod)
		}
	}
	// The latest removal has the fewest candidates, so it chooses first.
	slices.SortFunc(unmatched, func(a, b *incident) int { return b.askedAt.Compare(a.askedAt) })
	for _, in := range unmatched {
		list := newcomers[in.Pod.Workload()]
		if i := slices.IndexFunc(list, func(pod *policy.Pod) bool { return pod.Arrived.After(in.askedAt) }); i >= 0 {
			in.replacement = list[i].Key
			newcomers[in.Pod.Workload()] = slices.Delete(list, i, i+1)
		}
	}
}

// verify follows a removed pod and its replacement, and reports whether there is nothing left to follow.
func (h *Healer) verify(in *incident, pod *policy.Pod, all patients, live map[fault.PodUID][]string) (over bool) {
	if pod != nil {
		h.watchTerminating(in, pod)
	} else if in.goneAt.IsZero() {
		in.goneAt, in.stuck = h.now, false
	}
	replacement, next := h.Pods.Get(in.replacement), h.incidents[in.replacement]
	switch {
	case !h.Verify || in.outcome == report.Healed || in.handedOn:
		return pod == nil
	case next != nil && !next.began.IsZero():
		// The replacement is broken too: its incident carries this one on.
		next.began, in.handedOn = in.began, true
		return pod == nil
	case replacement != nil && replacement.Finished:
		h.end(in, report.Healed, h.now, "its replacement has run to its end")
		return pod == nil
	case all[in.replacement] == nil && slices.Contains(live[in.replacement], in.Ailments[0].Volume.Driver):
		if in.liveSince.IsZero() {
			in.liveSince = h.now
		}
		if h.passed(in.liveSince.Add(settleTime)) {
			h.end(in, report.Healed, in.liveSince, "its replacement has a live mount")
			return pod == nil
		}
		return false
	}
	in.liveSince = time.Time{}
	switch {
	case pod != nil:
	case replacement != nil || in.Pod.Owner.Kind == "DaemonSet" && in.outcome != report.NeedsPerson:
		if h.passed(in.goneAt.Add(startTime)) {
			h.end(in, report.NeedsPerson, h.now, "its replacement still has no live mount; check the driver")
		}
	case in.outcome == report.NeedsPerson:
		return true
	case !h.passed(in.goneAt.Add(arrivalTime)) || h.Holder.Status().Held:
	default:
		h.end(in, report.Healed, in.goneAt, "the pod is gone, and any replacement is on another node, out of this agent's sight")
		return true
	}
	return false
}

func (h *Healer) watchTerminating(in *incident, pod *policy.Pod) {
	in.verdict = policy.Verdict{Action: policy.Ignore, Reason: policy.Terminating}
	if h.passed(in.removedAt.Add(policy.Grace(pod, h.cfg) + policy.TeardownTime)) {
		in.verdict.Reason = policy.StuckTerminating
		if !in.stuck {
			in.stuck = true
			h.Reporter.Stuck(in.Case)
			if in.outcome == "" && !in.handedOn {
				h.end(in, report.NeedsPerson, h.now, "")
			}
		}
	}
}

// passed reports whether t has come, and asks for a pass then if it has not.
func (h *Healer) passed(t time.Time) bool {
	h.wakeAt(t)
	return !h.now.Before(t)
}
