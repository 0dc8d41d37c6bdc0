package incident

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// liveUses lists, by pod, the mounts whose daemons answer.
type liveUses map[fault.PodUID][]fault.Use

func liveUsesIn(snapshot *fault.Snapshot) liveUses {
	live := liveUses{}
	for _, c := range snapshot.Connections {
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

// isWell is the one check behind every good outcome, whoever has mounted the volume: the pod has a live mount of each volume that was
// broken, and no fault. A container on a dead mount or a bare directory is a fault, and so is a process that keeps one.
func (live liveUses) isWell(s *Scene, pod *policy.Pod, in *incident) bool {
	return s.Plan.Cases[pod.Key] == nil && live.restores(pod, in)
}

// AwaitsFirstProbe reports whether a pod has a mount whose daemon has neither answered nor run out of time yet.
func AwaitsFirstProbe(snapshot *fault.Snapshot, pod fault.PodUID) bool {
	return slices.ContainsFunc(snapshot.Connections, func(c *fault.Connection) bool {
		return c.State == fault.Unprobed && slices.ContainsFunc(c.Uses, func(use fault.Use) bool { return use.Pod == pod })
	})
}
