package soak

import (
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// taint follows the agent's taint on the node.
type taint struct {
	mu      sync.Mutex
	on      bool
	changed time.Time
	spent   time.Duration // by the holds that have ended under this agent
}

func watchTaint(t rig.T, api *rig.API, node string) *taint {
	s := &taint{}
	rig.Watch(t, api, "/api/v1/nodes?fieldSelector=metadata.name="+node, func(c rig.Change[corev1.Node]) {
		s.mu.Lock()
		defer s.mu.Unlock()
		on := rig.HasTaint(c.Object)
		if on == s.on {
			return
		}
		if !on {
			s.spent += c.Time.Sub(s.changed)
		}
		s.on, s.changed = on, c.Time
	})
	return s
}

func (s *taint) state() (on bool, since time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.on, time.Since(s.changed)
}

// hasRoom reports whether a death that takes the taint may come now. Such deaths come
// in waves with a gap between them, or the taint would never go and no pod would start.
func (s *taint) hasRoom() bool {
	on, since := s.state()
	return on && since < 300*time.Millisecond || !on && since > 700*time.Millisecond
}

// affordable reports whether the agent's budget of 5 minutes is sure to have room for another wave.
func (s *taint) affordable() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.spent < 3*time.Minute
}

// newAgent is called when one has started, since each has a budget of its own.
func (s *taint) newAgent() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spent = 0
}
