package incident

import (
	"cmp"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// The history drops episodes beyond either of these.
const maxEpisodes, maxPastPods = 300, 1000

// episode is one volume's breakage, with all of its pods. The history has a line for each.
type episode struct {
	journal.Episode
	// death has the cause, which may become known later. It is nil for an earlier agent's episode, and for a mount that was gone.
	death *death
}

func (e *episode) lasts() bool {
	return slices.ContainsFunc(e.Pods, func(past journal.PastPod) bool { return past.Ended.IsZero() })
}

// namespace is that of the first pod.
func (e *episode) namespace() string {
	if len(e.Pods) == 0 {
		return ""
	}
	return e.Pods[0].Namespace
}

// part is a pod's place in an episode.
type part struct {
	episode *episode
	index   int
}

func (p part) entry() *journal.PastPod { return &p.episode.Pods[p.index] }

// History returns the episodes, the oldest first.
func (t *Tracker) History() (all []journal.Episode) {
	for _, e := range t.history {
		copied := e.Episode
		if copied.Pods = slices.Clone(e.Pods); e.death != nil {
			copied.Cause, copied.Why = e.death.Cause.Kind, e.death.Cause.String()
		}
		all = append(all, copied)
	}
	return all
}

// enrol gives a pod a part in the episode of each volume that it has lost.
func (t *Tracker) enrol(in *incident) {
	for _, f := range in.Faults {
		sameVolume := func(p part) bool { return p.episode.Volume == volumeName(f) }
		if !f.State.Lost() || f.Kind == "" || in.Pod.Finished || in.Verdict.Reason == policy.MayFinish || slices.ContainsFunc(in.parts, sameVolume) {
			continue
		}
		e := t.episodeFor(in.Pod, f)
		e.Pods = append(e.Pods, journal.PastPod{Key: in.Pod.Key, Namespace: in.Pod.Namespace, Name: in.Pod.Name})
		in.parts = append(in.parts, part{e, len(e.Pods) - 1})
	}
}

// volumeName is the same for all pods of a volume. An inline volume's is its name in the pod.
func volumeName(f fault.Fault) string { return cmp.Or(f.HostPoint, f.Name) }

// episodeFor joins deaths that come together, as when a plugin takes each pod's daemon along. A plug is no new death.
func (t *Tracker) episodeFor(pod *policy.Pod, f fault.Fault) *episode {
	for _, e := range slices.Backward(t.history) {
		if e.Driver != f.Volume.Driver || e.Volume != volumeName(f) || len(e.Pods) >= maxPastPods {
			continue
		}
		has := slices.ContainsFunc(e.Pods, func(past journal.PastPod) bool { return past.Key == pod.Key })
		if isNoDeath := f.Plug || f.State == fault.Missing; !has && (f.Began.Sub(e.Began).Abs() < episodeTime || isNoDeath && e.lasts()) {
			return e
		}
	}
	e := &episode{death: t.deaths[f.ID], Episode: journal.Episode{
		Began: cmp.Or(f.Began, time.Now()), Driver: f.Volume.Driver, Volume: volumeName(f), Cause: fault.Unexplained, Why: "its mount was gone",
	}}
	t.history = append(t.history, e)
	return e
}

// trimHistory takes from the namespace that fills the history most, so that one tenant's crash loop flushes only its own episodes.
// Its oldest goes first, and one that lasts only if no other is left. The latest of all stays.
func (t *Tracker) trimHistory() {
	for len(t.history) > 1 && t.isHistoryFull() {
		shares := map[string]float64{}
		for _, e := range t.history {
			shares[e.namespace()] += max(1.0/maxEpisodes, float64(len(e.Pods))/maxPastPods)
		}
		earlier := slices.Clone(t.history[:len(t.history)-1])
		namespace := slices.MaxFunc(earlier, func(a, b *episode) int { return cmp.Compare(shares[a.namespace()], shares[b.namespace()]) }).namespace()
		own := slices.DeleteFunc(earlier, func(e *episode) bool { return e.namespace() != namespace })
		dropped := own[0]
		if closed := slices.DeleteFunc(own, (*episode).lasts); len(closed) > 0 {
			dropped = closed[0]
		}
		t.history = slices.DeleteFunc(t.history, func(e *episode) bool { return e == dropped })
	}
}

func (t *Tracker) isHistoryFull() bool {
	pods := 0
	for _, e := range t.history {
		pods += len(e.Pods)
	}
	return pods > maxPastPods || len(t.history) > maxEpisodes
}

// chronicle brings a pod's entries up to date.
func (in *incident) chronicle(s *Scene, over bool) {
	remedy := in.remedySoFar(s)
	for _, p := range in.parts {
		entry := p.entry()
		if entry.Remedy == "" || remedy != "" && string(remedy) != entry.Remedy && entry.Remedy != string(policy.Restaged) {
			entry.Remedy, entry.Lost = string(remedy), remedy.Loss(in.Pod, s.Config)
		}
		entry.Outcome, entry.Reason, entry.Ended = string(in.outcome), "", in.ended
		switch pod := s.Pods.Get(in.Pod.Key); {
		case in.outcome != "" && in.outcome != report.NeedsPerson:
		case !over:
			entry.Reason, entry.Ended = string(in.OwnVerdict().Reason), time.Time{}
		case (pod == nil || pod.Terminating()) && remedy != policy.Replaced && remedy != policy.Restaged:
			entry.Outcome, entry.Reason, entry.Ended = string(report.Deleted), string(in.OwnVerdict().Reason), s.Now
		case in.outcome == "":
			// It was a driver's pod, its replacement carries the incident on, or its fault has gone with no live mount to show.
			entry.Outcome, entry.Ended = string(report.Unverified), s.Now
		}
		if over {
			entry.Ended = cmp.Or(entry.Ended, s.Now)
		}
		if death := p.episode.death; death != nil && death.Cause.Kind == fault.Drill {
			entry.Steps = in.drillSteps(s, entry.Steps)
		}
	}
}

// remedySoFar is empty while the agent has done nothing for the pod.
func (in *incident) remedySoFar(s *Scene) policy.Remedy {
	switch r, repair := s.Removals[in.Pod.Key], s.Repairs[in.Pod.Key]; {
	case r != nil && !r.Done.IsZero() && len(r.Of.Stagings) > 0:
		return policy.Restaged
	case r != nil && !r.Done.IsZero():
		return policy.Replaced
	case !repair.Restarted.IsZero():
		return policy.Restarted
	case !repair.Worked.IsZero():
		return policy.RepairedInPlace
	default:
		return ""
	}
}

// drillSteps adds what has happened since the last call.
func (in *incident) drillSteps(s *Scene, steps []journal.Step) []journal.Step {
	add := func(at time.Time, reason policy.Reason, what string) {
		if !at.IsZero() && !slices.ContainsFunc(steps, func(step journal.Step) bool { return step.What == what }) {
			steps = append(slices.Clip(steps), journal.Step{Time: at, Reason: string(reason), What: what})
		}
	}
	add(in.Faults[0].Noticed, "", "the agent finds the connection dead")
	if v := in.Verdict; v.Action == policy.Wait && v.Reason != policy.LookingUp && v.Reason != policy.Repairing {
		add(s.Now, v.Reason, "it waits: "+v.Reason.Meaning().Means)
	}
	if slices.ContainsFunc(in.Stagings, func(staging fault.Staging) bool { return s.Progress[staging.Volume].Stage == policy.Holding }) {
		add(s.Now, "", "it taints the node, so that kubelet unstages the volume")
	}
	if in.Unrepaired != "" {
		add(s.Now, "", "it does not repair in place: "+in.Unrepaired)
	}
	if r := s.Removals[in.Pod.Key]; r != nil {
		add(r.Done, "", "it has removed the pod")
	}
	add(s.Repairs[in.Pod.Key].Worked, "", "it has put a live mount into the running container")
	return steps
}

// resumeHistory gives the open incidents their parts again. Any other pod that was left open has ended unseen, as in a reboot.
func (t *Tracker) resumeHistory(past []journal.Episode, now time.Time) {
	for _, earlier := range past {
		e := &episode{Episode: earlier}
		e.Pods, t.history = slices.Clone(e.Pods), append(t.history, e)
		for i, pod := range e.Pods {
			switch in := t.open[pod.Key]; {
			case !pod.Ended.IsZero():
			case in != nil:
				in.parts = append(in.parts, part{e, i})
			default:
				e.Pods[i].Outcome, e.Pods[i].Ended = string(report.Unverified), now
			}
		}
	}
}
