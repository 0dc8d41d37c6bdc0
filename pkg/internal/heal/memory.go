package heal

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// progress tells the plan how far the work on each broken staged volume has come.
func (b *board) progress(snapshot *fault.Snapshot) map[fault.Volume]policy.Progress {
	all := map[fault.Volume]policy.Progress{}
	for volume, record := range b.staged {
		staging, broken := snapshot.Stagings[volume]
		switch {
		case record.claim != nil:
			// A restage goes on if the path shows another dead mount, as when one was beneath the first.
			record.serial, record.TaintSeen = staging.Serial, record.claim.Seen()
		case !broken || record.serial != staging.Serial:
			delete(b.staged, volume)
			continue
		}
		all[volume] = record.Progress
	}
	return all
}

// departed keeps what was known of pods that have been deleted by force, for as long as they leave something behind.
func (h *Healer) departed(snapshot *fault.Snapshot) map[fault.PodUID]*policy.Pod {
	last, departed := h.scene, map[fault.PodUID]*policy.Pod{}
	for key, pod := range last.Departed {
		// Its own changes can hide a pod's leftovers for one survey.
		if h.running[jobKey{kind: policy.TearDown, pod: key}] {
			departed[key] = pod
		}
	}
	for _, leftover := range snapshot.Leftovers {
		switch key := leftover.Pod; {
		case !h.WholeNode, h.Pods.Get(key) != nil:
		case last.Plan.Cases[key] != nil:
			departed[key] = last.Plan.Cases[key].Pod
		case last.Plan.Teardowns[key] != nil:
			departed[key] = last.Plan.Teardowns[key].Pod
		}
	}
	return departed
}

// remember keeps what the next plan needs of this one, and forgets what none will.
func (h *Healer) remember() {
	s := h.scene
	for volume, v := range s.Plan.StagedVolumes {
		if h.staged[volume] == nil {
			h.staged[volume] = &stagedRecord{serial: v.Serial}
		}
		h.staged[volume].Claims = v.Claims
	}
	for key, c := range s.Plan.Cases {
		if progress := s.Repairs[key]; c.HeldUp {
			progress.HeldUp = true
			s.Repairs[key] = progress
		}
	}
	maps.DeleteFunc(s.Repairs, func(pod fault.PodUID, r policy.RepairProgress) bool { return r.Running == 0 && h.Pods.Get(pod) == nil })
	maps.DeleteFunc(s.Helped, func(pod fault.PodUID, _ error) bool { return h.Pods.Get(pod) == nil })
	maps.DeleteFunc(s.StagedAgain, func(volume fault.Volume, _ time.Time) bool { return !isBroken(s.Snapshot, volume) })
	h.rounds.ForgetOld(s.Now)
	for volume, lastBroken := range h.bared {
		switch {
		case h.isAtWorkOn(volume) || isBroken(s.Snapshot, volume):
			h.bared[volume] = s.Now
		case isMountedLive(s.Snapshot, volume), s.Now.Sub(lastBroken) > baredTime:
			delete(h.bared, volume)
		}
	}
}

func isBroken(s *fault.Snapshot, volume fault.Volume) bool {
	_, staged := s.Stagings[volume]
	return staged || slices.ContainsFunc(s.Faults, func(f fault.Fault) bool { return f.Volume == volume }) ||
		slices.ContainsFunc(s.Leftovers, func(l fault.Leftover) bool { return l.Volume == volume })
}

func isMountedLive(s *fault.Snapshot, volume fault.Volume) bool {
	return slices.ContainsFunc(s.Connections, func(c *fault.Connection) bool {
		uses := slices.ContainsFunc(c.Uses, func(use fault.Use) bool { return use.Volume == volume })
		return c.State == fault.Healthy && (uses || slices.Contains(c.Staged, volume))
	})
}
