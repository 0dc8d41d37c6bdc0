package incident

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Follow brings each incident nearer to its outcome, and updates the gauges. It drops the removal and the repair of an incident that is over,
// and reports whether there was one.
func (t *Tracker) Follow(s *Scene) (anyOver bool) {
	t.findStuck(s)
	if len(t.open) > 0 {
		live := liveUsesIn(s.Snapshot)
		t.matchReplacements(s)
		for key, in := range t.open {
			over := t.follow(s, in, live)
			if in.chronicle(s, over); over {
				anyOver = true
				delete(t.open, key)
				delete(s.Removals, key)
				s.Repairs[key] = s.Repairs[key].AfterIncident()
			}
		}
	}
	t.reporter.Metrics.SetAffected(t.followed(s))
	maps.DeleteFunc(t.unhealthy, func(_ fault.PodUID, seen time.Time) bool { return s.Now.Sub(seen) > flapTime })
	t.followDeaths(s)
	t.tellHealed(s)
	t.trimHistory()
	return anyOver
}

// follow reports whether there is nothing left to follow.
func (t *Tracker) follow(s *Scene, in *incident, live liveUses) (over bool) {
	key := in.Pod.Key
	pod, r := s.Pods.Get(key), s.Removals[key]
	leaving := pod == nil || pod.Terminating()
	// A pod that goes soon after a request with no answer has most likely gone by that request.
	if r != nil && leaving && s.Now.Sub(r.Unanswered) < unansweredTime {
		t.Removed(r)
	}
	switch {
	case in.IsDriver() && (leaving || s.Plan.Cases[key] == nil):
		return pod == nil || !leaving // the outcomes are those of the driver's users
	case r != nil && !r.Done.IsZero() && (leaving || !t.wholeNode):
		return t.awaitReplacement(s, in, pod, live)
	case r != nil && !s.Passed(r.PendingUntil):
		return false
	case leaving:
		return pod == nil || !in.isStuck() // someone else has deleted it
	case len(in.Faults) == 0:
		return true // it was only stuck, and a static pod comes back under the same key
	case s.Plan.Cases[key] == nil && s.Repairs[key].Running == 0:
		return t.awaitRepair(s, in, pod, live)
	default:
		return false
	}
}

// awaitRepair waits for a second look before it believes that a fault has gone: a repair of the host's path may not have reached the container.
func (t *Tracker) awaitRepair(s *Scene, in *incident, pod *policy.Pod, live liveUses) (over bool) {
	in.clearSince = cmp.Or(in.clearSince, s.Now)
	if !s.SeenSince(in.clearSince.Add(settleTime)) || AwaitsFirstProbe(s.Snapshot, pod.Key) {
		return false
	}
	first, repaired := in.Faults[0], s.Repairs[pod.Key].Worked
	switch {
	case first.Where == fault.AtStaging:
	case s.Sandboxed(pod) && !in.began.IsZero():
		t.tellSandboxed(s, in)
		return false
	case !live.isWell(s, pod, in):
		// An unmount on the host takes the dead mount from a container that follows it, and repairs nothing.
		return !isHostPath(first) || first.State != fault.Dead || pod.Finished || s.Passed(in.clearSince.Add(startTime))
	case in.began.IsZero():
		t.reporter.Recovered(in.Case)
	case s.Repairs[pod.Key].Restarted.After(repaired):
		return t.endRestart(s, in, pod)
	case !repaired.IsZero():
		return t.endRepairInPlace(s, in, pod, repaired)
	case isHostPath(first):
		t.end(in, report.Repaired, in.clearSince, "its container has the host's new mount, so the pod stays")
	case s.Snapshot.SeesContainers:
		t.end(in, report.Repaired, in.clearSince, "its driver has repaired it, so the pod stays")
	default:
		t.end(in, report.Repaired, in.clearSince, "its driver has repaired the host's path; without hostPID the agent cannot see whether that reached the container")
	}
	return true
}

// tellSandboxed is for a pod whose volume is live again on the host. Whether that has reached its containers cannot be seen.
func (t *Tracker) tellSandboxed(s *Scene, in *incident) {
	if s.SeenSince(in.clearSince.Add(settleTime + policy.StatusTime)) {
		in.Verdict, in.Unrepaired = policy.Verdict{Action: policy.Spare, Reason: policy.Sandboxed}, ""
		t.tellVerdict(s, in)
	}
}

// endRestart waits for kubelet, whose back-off may hold a container up for minutes.
func (t *Tracker) endRestart(s *Scene, in *incident, pod *policy.Pod) (over bool) {
	isDown := func(c fault.Container) bool { return c.Restarts && !c.Running }
	switch {
	case !slices.ContainsFunc(pod.Containers, isDown):
		t.end(in, report.Restarted, s.Now, "its container runs again, and has a live mount; the pod has kept its local data")
	case s.Passed(in.clearSince.Add(startTime)):
		t.end(in, report.NeedsPerson, s.Now, "the volume has a live mount, but the pod's containers do not all run; read the pod's Events")
	default:
		return false
	}
	return true
}

// endRepairInPlace gives the pod's other volumes some time to be mounted, or to turn out broken too.
func (t *Tracker) endRepairInPlace(s *Scene, in *incident, pod *policy.Pod, repaired time.Time) (over bool) {
	empty := slices.IndexFunc(s.Snapshot.Leftovers, func(l fault.Leftover) bool {
		return l.Pod == pod.Key && l.Kind == fault.EmptyTarget && s.Config.Drivers.Passes(l.Volume.Driver)
	})
	mayWaitForStaging := pod.Pending && len(s.Plan.StagedVolumes) > 0
	switch {
	case (empty >= 0 || mayWaitForStaging) && !s.SeenSince(in.clearSince.Add(policy.RestoreTime)):
		return false
	case empty >= 0:
		t.reporter.Unmounted(in.Case, s.Snapshot.Leftovers[empty].Path)
		t.end(in, report.NeedsPerson, s.Now, "")
	default:
		t.end(in, report.RepairedInPlace, repaired, "it was repaired in place, and each running container has a live mount; what the old daemon had not written is lost")
	}
	return true
}
