package heal

import (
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
	unmounted bool // the replacement has long been waiting for its mount
	handedOn  bool // the replacement is broken too, and its incident carries this one on
}

// liveUses lists, by pod, the mounts whose daemons answer.
type liveUses map[fault.PodUID][]fault.Use

func (h *Healer) liveUses() liveUses {
	live := liveUses{}
	for _, c := range h.pass.Snapshot.Connections {
		if c.State != fault.Healthy {
			continue
		}
		for _, use := range c.Uses {
			live[use.Pod] = append(live[use.Pod], use)
		}
		for _, point := range c.HostMounts {
			for _, pod := range c.Holders {
				live[pod] = append(live[pod], fault.Use{Pod: pod, Kind: fault.HostPath, Path: point})
			}
		}
	}
	return live
}

// restores reports whether a pod has a live mount of every volume that was broken in an incident.
func (live liveUses) restores(pod *policy.Pod, in *incident) bool {
	// The pod's own ephemeral volumes went with it, so any other volume of the driver has to stand for one.
	ephemeral := slices.ContainsFunc(pod.Volumes, func(v policy.PodVolume) bool { return v.Ephemeral })
	for _, f := range in.Faults {
		same := func(use fault.Use) bool {
			if f.Kind == fault.HostPath {
				return use.Kind == fault.HostPath && (use.Name == f.Name || use.Path == f.HostPoint)
			}
			sameName := use.Name == f.Name // an inline volume gets a new handle in each pod, and keeps its name
			sameHandle := f.Volume.Handle != "" && use.Volume == f.Volume
			standsIn := ephemeral && !pod.Pending
			return use.Volume.Driver == f.Volume.Driver && (sameName || sameHandle || standsIn)
		}
		if !slices.ContainsFunc(live[pod.Key], same) {
			return false
		}
	}
	return true
}

// stillHas reports whether each volume that was repaired for a pod still has a live mount on the host.
// It skips hostPath volumes, for which kubelet may have no mount of its own.
func (live liveUses) stillHas(pod *policy.Pod, repaired []fault.Fault) bool {
	return !slices.ContainsFunc(repaired, func(f fault.Fault) bool {
		return !isHostPath(f) && !slices.ContainsFunc(live[pod.Key], func(use fault.Use) bool { return use.Name == f.Name })
	})
}

// stillBroken reports whether a new pod on this node would inherit one of an incident's faults.
func (h *Healer) stillBroken(in *incident) bool {
	return slices.ContainsFunc(in.Faults, func(f fault.Fault) bool {
		r := h.work.restages[f.Volume]
		return r != nil && r.phase != done && r.volume.Supply.Broken()
	})
}

// awaitRepair waits for a second look before it believes that a fault has gone:
// a repair of the host's path may not have reached the container.
func (h *Healer) awaitRepair(in *incident, live liveUses) (over bool) {
	if in.clearSince.IsZero() {
		in.clearSince = h.pass.Now
	}
	if !h.seenSince(in.clearSince.Add(settleTime)) || h.awaitsFirstProbe(in.Pod) {
		return false
	}
	if r := h.work.repairs[in.Pod.Key]; r != nil && r.Stage == policy.Unrepaired && r.verified.After(in.opened) && live.stillHas(in.Pod, r.Faults) {
		return h.endRepairInPlace(in, r.verified)
	}
	// An unmount on the host takes the dead mount from a container that follows it, and repairs nothing.
	if f, pod := in.Faults[0], h.Pods.Get(in.Pod.Key); isHostPath(f) && f.State == fault.Dead && pod != nil && !pod.Finished {
		if !live.restores(in.Pod, in) && !h.pass.passed(in.clearSince.Add(startTime)) {
			return false
		}
	}
	ownFault := in.Faults[0].Where != fault.AtStaging
	switch {
	case !ownFault || !live.restores(in.Pod, in):
	case in.began.IsZero():
		h.Reporter.Recovered(in.Case)
	case in.Faults[0].Kind == fault.HostPath:
		h.end(in, report.Repaired, in.clearSince, "its container has the host's new mount, so the pod stays")
	case h.pass.Snapshot.SeesContainers:
		h.end(in, report.Repaired, in.clearSince, "its driver has repaired it, so the pod stays")
	default:
		h.end(in, report.Repaired, in.clearSince, "its driver has repaired the host's path; without hostPID the agent cannot see whether that reached the container")
	}
	return true
}

// endRepairInPlace reports the pod as repaired, unless another of its volumes has nothing mounted on the host.
// The running containers may not show that, but the next one would write to the node's disk.
func (h *Healer) endRepairInPlace(in *incident, verified time.Time) (over bool) {
	p := &h.pass
	empty := slices.IndexFunc(p.Snapshot.Leftovers, func(l fault.Leftover) bool {
		return l.Pod == in.Pod.Key && l.Kind == fault.EmptyTarget && p.Config.Drivers.Passes(l.Volume.Driver)
	})
	switch {
	case empty < 0 && h.mayWaitForStaging(in.Pod.Key) && !p.passed(in.clearSince.Add(restoreTime)):
		return false
	case empty < 0:
		h.end(in, report.RepairedInPlace, verified, "it was repaired in place, and each running container has a live mount; what the old daemon had not written is lost")
	case !h.seenSince(in.clearSince.Add(restoreTime)):
		return false // kubelet or the driver may be about to mount it
	default:
		h.Reporter.Unmounted(in.Case, p.Snapshot.Leftovers[empty].Path)
		h.end(in, report.NeedsPerson, p.Now, "")
	}
	return true
}

// mayWaitForStaging reports whether a pod that is yet to start could turn out to want a broken staged volume.
// While kubelet has its time to unstage one, the plan has no case for the pods that wait for it.
func (h *Healer) mayWaitForStaging(key fault.PodUID) bool {
	if pod := h.Pods.Get(key); pod == nil || !pod.Pending {
		return false
	}
	for _, v := range h.pass.plan.StagedVolumes {
		if v.Verdict.Action == policy.Wait && h.pass.Snapshot.Surveyed.Before(v.Verdict.Until) {
			return true
		}
	}
	return false
}

// awaitsFirstProbe reports whether a pod has a mount whose daemon has neither answered nor run out of time yet.
func (h *Healer) awaitsFirstProbe(pod *policy.Pod) bool {
	return slices.ContainsFunc(h.pass.Snapshot.Connections, func(c *fault.Connection) bool {
		return c.State == fault.Unprobed && slices.ContainsFunc(c.Uses, func(use fault.Use) bool { return use.Pod == pod.Key })
	})
}

// matchReplacements pairs each removed pod with a newer pod of its workload.
func (h *Healer) matchReplacements() {
	// A replacement that the agent has deleted in turn still counts, so that its incident can carry the first one on.
	counts := func(pod *policy.Pod) bool {
		return pod != nil && (!pod.Terminating() || h.cases.incidents[pod.Key] != nil)
	}
	taken := map[fault.PodUID]bool{}
	var unmatched []*incident
	for key, in := range h.cases.incidents {
		switch r := h.work.removals[key]; {
		case r == nil || r.reported.IsZero():
		case counts(h.Pods.Get(in.successor.pod)):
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
	for _, pod := range h.Pods.All() {
		if !taken[pod.Key] && counts(pod) {
			newcomers[pod.Workload()] = append(newcomers[pod.Workload()], pod)
		}
	}
	asked := func(in *incident) time.Time { return h.work.removals[in.Pod.Key].firstSent }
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
func (h *Healer) awaitReplacement(in *incident, old *policy.Pod, live liveUses, affected *report.Affected) (over bool) {
	p, s := &h.pass, &in.successor
	if old == nil && s.oldGone.IsZero() {
		s.oldGone = p.Now
	}
	if h.cases.stuck[in.Pod.Key] && in.outcome == "" && !s.handedOn {
		h.end(in, report.NeedsPerson, p.Now, "")
	}
	s.unmounted = false
	replacement, next := h.Pods.Get(s.pod), h.cases.incidents[s.pod]
	switch {
	case !h.WholeNode, s.handedOn, in.outcome == report.Healed:
		return old == nil
	case next != nil && !next.began.IsZero():
		next.began, s.handedOn = in.began, true
		return old == nil
	case replacement != nil:
		return h.verify(in, replacement, live, affected) && old == nil
	case old != nil:
		return false
	case in.Pod.Owner.Kind == "DaemonSet" && !p.passed(s.oldGone.Add(startTime)):
		return false
	case !p.passed(s.oldGone.Add(arrivalTime)) || p.taint.On():
		return false
	case h.stillBroken(in):
		h.end(in, report.NeedsPerson, p.Now, "the pod is gone, but the volume is still broken on this node")
	case in.Pod.Owner.Kind == "DaemonSet":
		h.end(in, report.NeedsPerson, p.Now, "its DaemonSet has put no replacement on this node")
	default:
		h.end(in, report.Unverified, s.oldGone, "the pod is gone, and no replacement has come to this node; one may be on another node, or may not be scheduled")
	}
	return true
}

// verify reports whether a replacement has been followed to its end.
func (h *Healer) verify(in *incident, replacement *policy.Pod, live liveUses, affected *report.Affected) bool {
	p, s := &h.pass, &in.successor
	mounted := p.plan.Cases[replacement.Key] == nil && live.restores(replacement, in) && !h.stillBroken(in)
	s.unmounted = !mounted && replacement.Pending && p.passed(replacement.Arrived.Add(restoreTime))
	if !mounted && !replacement.Pending && in.outcome == "" && slices.ContainsFunc(in.Faults, isHostPath) {
		h.resurveyEvery(stoppingPoll) // only the container's own table shows that it has a host mount
	}
	switch {
	case replacement.Finished && !s.liveSince.IsZero():
		h.end(in, report.Healed, s.liveSince, "its replacement has had a live mount, and has run to its end")
		return true
	case replacement.Finished:
		h.end(in, report.Unverified, p.Now, "its replacement ended before it was seen with a live mount")
		return true
	case mounted && !replacement.Pending:
		if s.liveSince.IsZero() {
			s.liveSince = p.Now
		}
		if p.passed(s.liveSince.Add(settleTime)) {
			h.end(in, report.Healed, s.liveSince, "its replacement has a live mount")
		}
		return in.outcome == report.Healed
	}
	s.liveSince = time.Time{}
	switch {
	case s.oldGone.IsZero() || !p.passed(s.oldGone.Add(startTime)):
	case mounted:
		h.end(in, report.Unverified, p.Now, "its replacement has a live mount, but is still Pending")
		return true
	default:
		h.end(in, report.NeedsPerson, p.Now, "its replacement still has no live mount; check the driver")
		affected.ByReason[policy.MountDead]++
		affected.NeedPerson++
	}
	return false
}

func isHostPath(f fault.Fault) bool { return f.Kind == fault.HostPath }
