package incident

import (
	"cmp"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// successor is what has come after a pod's removal.
type successor struct {
	pod       fault.PodUID // empty until a replacement has been seen on this node
	oldGone   time.Time
	liveSince time.Time
	unmounted bool // the replacement is waiting for its mount
	overdue   bool // and has been for policy.RestoreTime
	handedOn  bool // the replacement is broken too, and its incident carries this one on
}

// matchReplacements pairs each removed pod with a newer pod of its workload.
func (t *Tracker) matchReplacements(s *Scene) {
	// A replacement that the agent has deleted in turn still counts, so that its incident can carry the first one on.
	counts := func(pod *policy.Pod) bool {
		return pod != nil && (!pod.Terminating() || t.open[pod.Key] != nil)
	}
	taken := map[fault.PodUID]bool{}
	var unmatched []*incident
	for key, in := range t.open {
		switch r := s.Removals[key]; {
		case r == nil || r.Done.IsZero():
		case counts(s.Pods.Get(in.successor.pod)):
			taken[in.successor.pod] = true
		case in.outcome != report.Healed:
			in.successor.pod, in.successor.liveSince = "", time.Time{}
			unmatched = append(unmatched, in)
		}
	}
	if len(unmatched) == 0 {
		return
	}
	newcomers := map[string][]*policy.Pod{}
	for _, pod := range s.Pods.All() {
		if !taken[pod.Key] && counts(pod) {
			newcomers[pod.Workload()] = append(newcomers[pod.Workload()], pod)
		}
	}
	asked := func(in *incident) time.Time { return s.Removals[in.Pod.Key].First }
	// The latest removal has the fewest candidates, so it chooses first.
	slices.SortFunc(unmatched, func(a, b *incident) int { return asked(b).Compare(asked(a)) })
	for _, in := range unmatched {
		list := newcomers[in.Pod.Workload()]
		replaces := func(pod *policy.Pod) bool {
			return pod.Key != in.Pod.Key && !pod.Arrived.Before(asked(in)) && (in.Pod.Owner.Kind != "StatefulSet" || pod.Name == in.Pod.Name)
		}
		if i := slices.IndexFunc(list, replaces); i >= 0 {
			in.successor.pod = list[i].Key
			newcomers[in.Pod.Workload()] = slices.Delete(list, i, i+1)
		}
	}
}

// awaitReplacement follows a removed pod, which is nil once it is gone, and its replacement.
// It reports whether there is nothing left to follow.
func (t *Tracker) awaitReplacement(s *Scene, in *incident, old *policy.Pod, live liveUses) (over bool) {
	next := &in.successor
	if old == nil {
		next.oldGone = cmp.Or(next.oldGone, s.Now)
	}
	if in.isStuck() && in.outcome == "" && !next.handedOn {
		t.end(in, report.NeedsPerson, s.Now, "")
	}
	next.unmounted, next.overdue = false, false
	replacement, itsIncident := s.Pods.Get(next.pod), t.open[next.pod]
	switch {
	case !t.wholeNode, next.handedOn, in.outcome == report.Healed:
		return old == nil
	case itsIncident != nil && !itsIncident.began.IsZero():
		// A fault that passes by itself, as while a driver mounts anew, ends with no outcome. It must not take this one along.
		itsIncident.began, next.handedOn = in.began, itsIncident.outcome != "" || s.Removals[next.pod] != nil
		return next.handedOn && old == nil
	case replacement != nil:
		return t.verify(s, in, replacement, live) && old == nil
	case old != nil:
		return false
	case in.Pod.Owner.Kind == "DaemonSet" && !s.Passed(next.oldGone.Add(startTime)):
		return false
	case !s.Passed(next.oldGone.Add(arrivalTime)) || s.Tainted:
		return false
	case in.isStillBroken(s):
		t.end(in, report.NeedsPerson, s.Now, "the pod is gone, but the volume is still broken on this node")
	case in.Pod.Owner.Kind == "DaemonSet":
		t.end(in, report.NeedsPerson, s.Now, "its DaemonSet has put no replacement on this node")
	default:
		t.end(in, report.Unverified, next.oldGone, "the pod is gone, and no replacement has come to this node; one may be on another node, or may not be scheduled")
	}
	return true
}

// isStillBroken reports whether a new pod on this node would inherit one of the incident's faults.
func (in *incident) isStillBroken(s *Scene) bool {
	return slices.ContainsFunc(in.Faults, func(f fault.Fault) bool {
		v := s.Plan.StagedVolumes[f.Volume]
		return v != nil && v.Supply.Broken() && s.Progress[f.Volume].Stage != policy.Unstaged
	})
}

// verify reports whether a replacement has been followed to its end.
func (t *Tracker) verify(s *Scene, in *incident, replacement *policy.Pod, live liveUses) bool {
	next, onHost := &in.successor, slices.ContainsFunc(in.Faults, isHostPath)
	mounted := live.isWell(s, replacement, in) && !in.isStillBroken(s)
	switch {
	case replacement.Finished && !next.liveSince.IsZero():
		t.end(in, report.Healed, next.liveSince, "its replacement has had a live mount, and has run to its end")
		return true
	case replacement.Finished:
		t.end(in, report.Unverified, s.Now, "its replacement ended before it was seen with a live mount")
		return true
	case mounted && !replacement.Pending && !replacement.Stalled:
		if next.liveSince = cmp.Or(next.liveSince, s.Now); s.Passed(next.liveSince.Add(settleTime)) {
			t.end(in, report.Healed, next.liveSince, "its replacement has a live mount")
		}
		return in.outcome == report.Healed
	case mounted:
		next.liveSince = time.Time{}
		if s.Passed(replacement.Arrived.Add(startTime)) {
			t.end(in, report.Unverified, s.Now, "its replacement has a live mount, but its containers do not all run")
		}
		return in.outcome == report.Unverified
	}
	next.liveSince, next.unmounted = time.Time{}, true
	next.overdue = replacement.Pending && s.Passed(replacement.Arrived.Add(policy.RestoreTime))
	// Only a running container's own table shows that it has a host mount, and its image may take long to pull.
	patience := mountTime
	if onHost {
		patience = startTime
	}
	if onHost && !replacement.Pending && in.outcome == "" {
		s.SurveyEvery(containerPoll)
	}
	if s.Passed(replacement.Arrived.Add(patience)) {
		t.end(in, report.NeedsPerson, s.Now, "its replacement still has no live mount; check the driver")
	}
	return false
}
