package incident

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func (in *incident) isStuck() bool {
	_, told := in.told[policy.StuckTerminating]
	return told
}

func (in *incident) asStuck(s *Scene) advice.Subject {
	// A hang counts only while it lasts: its next step names a process.
	lost := slices.DeleteFunc(slices.Clone(in.Faults), func(f fault.Fault) bool { return !f.State.Lost() })
	stuck := policy.Case{Pod: in.Pod, Faults: lost, Verdict: policy.Verdict{Action: policy.Ignore, Reason: policy.StuckTerminating}}
	if c := s.Plan.Cases[in.Pod.Key]; c != nil && !c.Faults[0].State.Lost() {
		stuck.Faults = c.Faults
	}
	return advice.Subject{Case: stuck, Teardown: s.Plan.Teardowns[in.Pod.Key]}
}

// findStuck tells of pods that are still there well after their grace period, if the agent has
// deleted them or they have a FUSE volume that is hung or left over. Such a pod is stuck until it has gone.
func (t *Tracker) findStuck(s *Scene) {
	for _, key := range slices.Concat(slices.Collect(maps.Keys(s.Removals)), slices.Collect(maps.Keys(s.Plan.Teardowns)), slices.Collect(maps.Keys(s.Plan.Cases))) {
		pod := s.Pods.Get(key)
		if pod == nil || t.IsOpen(key) && t.open[key].isStuck() || !t.isOverdue(s, pod) {
			continue
		}
		in := t.incidentOf(pod)
		if c := s.Plan.Cases[key]; c != nil && len(in.Faults) == 0 {
			in.Faults = c.Faults
		}
		t.reporter.Stuck(in.asStuck(s), whyNotCleared(s, key))
		in.told[policy.StuckTerminating] = telling{at: time.Now()}
	}
}

func (t *Tracker) isOverdue(s *Scene, pod *policy.Pod) bool {
	deadline, patience := pod.Deadline, policy.TeardownTime
	if r := s.Removals[pod.Key]; !t.wholeNode && r != nil && !r.Done.IsZero() {
		deadline = r.Done.Add(policy.Grace(pod, s.Config))
	}
	if _, helped := s.Helped[pod.Key]; helped {
		patience = helpedTeardownTime
	}
	return !deadline.IsZero() && s.SeenSince(deadline.Add(patience+s.Crowding()))
}

func whyNotCleared(s *Scene, pod fault.PodUID) string {
	switch plan := s.Plan.Teardowns[pod]; {
	case plan != nil && plan.Verdict.Action != policy.Clear:
		return plan.Verdict.String()
	case s.Helped[pod] != nil:
		return pods.Quote(s.Helped[pod])
	default:
		return ""
	}
}
