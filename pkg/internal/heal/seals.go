package heal

import "time"

// seals is the search for the directories that a remount has left immutable. The first is for an earlier agent's.
type seals struct {
	attempts
	mayBeLeft, searchedOnce bool
	searched                time.Time
}

func (h *Healer) liftSeals() {
	s, p := &h.work.seals, &h.pass
	// An agent that ran beside this one may have been killed. A seal then shows as a pod that cannot end.
	stuck := false
	for _, t := range h.work.teardowns {
		stuck = stuck || t.phase != unmounting && s.searched.Before(t.entered)
	}
	needed := s.mayBeLeft || !s.searchedOnce || stuck
	if !needed || !h.WholeNode || !p.Snapshot.SeesContainers || h.paused() || !s.due(p) {
		return
	}
	s.running, s.mayBeLeft, s.searchedOnce, s.searched = true, false, true, p.Now
	h.requests.start(h.Repairs.Unseal, func(err error) {
		if s.running = false; err == nil {
			s.failures = 0
			return
		}
		if s.failed(); s.failures == unsealWarning {
			h.Log.Warn("a directory that a remount has made immutable stays so; trying again", "error", err)
		}
		s.mayBeLeft = true
	})
}
