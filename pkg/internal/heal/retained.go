package heal

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// withRetained adds the volumes that have left the node's mount table, but whose
// driver would still give a new pod the old daemon. Only the API server shows when that ends.
func (h *Healer) withRetained(s *fault.Snapshot, cfg *config.Config, taint hold.Status) *fault.Snapshot {
	retained := map[fault.Volume]fault.Staging{}
	awaitsDetach := func(volume fault.Volume) bool {
		return cfg.DriverSettings.Of(volume.Driver).HoldUntil == profile.Detach && slices.Contains(taint.Attached, volume)
	}
	// The agent that began this hold may be gone. The volume's name in the taint is all that it has left.
	for _, volume := range taint.Attached {
		if foreign := taint.Foreign; awaitsDetach(volume) && foreign.Names(volume) && time.Now().Before(foreign.Deadline) {
			dead := fault.Condition{State: fault.Dead, Cause: fault.Cause{Kind: fault.Unexplained}, Trigger: fault.Scan, Began: taint.Since, Noticed: taint.Since}
			retained[volume] = fault.Staging{Volume: volume, Condition: dead}
		}
	}
	for volume, r := range h.work.restages {
		if r.volume == nil || !cfg.DriverSettings.Of(volume.Driver).KeepsMount() {
			continue
		}
		_, named := retained[volume]
		if named || r.underWay() && (awaitsDetach(volume) || h.anyUserLingers(r)) {
			retained[volume] = r.volume.Staging
		}
	}
	maps.DeleteFunc(retained, func(volume fault.Volume, _ fault.Staging) bool {
		_, listed := s.Stagings[volume]
		return listed || mountedLive(s, volume)
	})
	if len(retained) == 0 {
		return s
	}
	extended := *s
	extended.Stagings = maps.Clone(s.Stagings)
	for volume, staging := range retained {
		staging.Supply, staging.DriversOwn, staging.Path, staging.Pods = fault.Retained, true, "", nil
		extended.Stagings[volume] = staging
	}
	return &extended
}

// anyUserLingers is for drivers that count a volume's users by what the API server says.
func (h *Healer) anyUserLingers(r *restage) bool {
	return slices.ContainsFunc(r.allUsers(), func(user *policy.Pod) bool {
		pod := h.Pods.Get(user.Key)
		return pod != nil && pod.Terminating() && !pod.Finished
	})
}

func mountedLive(s *fault.Snapshot, volume fault.Volume) bool {
	return slices.ContainsFunc(s.Connections, func(c *fault.Connection) bool {
		uses := slices.ContainsFunc(c.Uses, func(use fault.Use) bool { return use.Volume == volume })
		return c.State != fault.Dead && (uses || slices.Contains(c.Staged, volume))
	})
}
