package heal

import (
	"errors"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// seals paces the searches for directories that a remount has left immutable. One is made at start, for an earlier agent's.
type seals struct {
	attempts
	mayBeLeft, searchedOnce bool
	searched                time.Time
}

// suspectSeals asks for a search. It is called when a pod has a live mount again, or has started on a plain
// directory: either can mean that another agent on the node was killed in the middle of a remount.
func (h *Healer) suspectSeals() {
	if h.pass.Config.Repair != config.RepairNever {
		h.work.seals.mayBeLeft = true
		h.pass.soon()
	}
}

func (h *Healer) liftSeals() {
	s, p := &h.work.seals, &h.pass
	// An agent that ran beside this one may have been killed. A seal then shows as a pod that cannot end.
	stuck := false
	for _, t := range h.work.teardowns {
		stuck = stuck || t.obstructed() && s.searched.Before(t.entered)
	}
	needed := s.mayBeLeft || !s.searchedOnce || stuck
	if !needed || !h.WholeNode || !p.Snapshot.SeesContainers || h.paused() || !s.due(p) {
		return
	}
	s.running, s.mayBeLeft, s.searchedOnce, s.searched = true, false, true, p.Now
	h.requests.start(h.Repairs.Unseal, func(err error) {
		s.running = false
		if err == nil {
			s.failures = 0
			return
		}
		s.failed()
		// On some nodes the helper cannot run at all. With repair off, give up in silence.
		cannotRun := !errors.Is(err, fault.ErrTryAgain) && s.failures >= promptRounds
		if cannotRun && p.Config.Repair == config.RepairNever {
			return
		}
		if s.failures == unsealWarning {
			h.Log.Warn("cannot make sure that no remount has left a directory immutable; trying again", "error", err)
		}
		s.mayBeLeft = true
	})
}
