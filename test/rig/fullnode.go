package rig

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Tenant is a Deployment with a volume of its own.
type Tenant struct {
	*Workload
	Claim string
}

// FillNode starts nearly the 110 pods that kubelet allows: one on a direct volume, one on a staged volume, and 14 on each of seven more.
func (s *Scene) FillNode() (all []Tenant) {
	s.T.Helper()
	add := func(driver string, pods int) {
		volume := s.Volume(driver)
		all = append(all, Tenant{s.Deployment(pods, UsingClaim(volume), Flags("-pause=2s"), Grace(2)), volume})
		all[len(all)-1].AwaitWorking(nil, volume)
	}
	add(Direct, 1)
	add(Staged, 1)
	for range 7 {
		add(Staged, 14)
	}
	return all
}

// KillAndAwait kills the tenants' daemons at once, and waits for replacements or for the same pods to work again.
func (s *Scene) KillAndAwait(tenants []Tenant, inPlace bool) {
	s.T.Helper()
	var daemons []string
	var old []PodHistory
	for _, w := range tenants {
		old, daemons = append(old, w.AwaitWorking(nil, w.Claim)...), append(daemons, s.Daemons(s.T, s.Node, w.Claim))
	}
	s.Exec(s.T, s.Node, "kill -KILL "+strings.Join(daemons, " "))
	for _, w := range tenants {
		if !inPlace {
			w.AwaitWorking(old, w.Claim)
			continue
		}
		for _, pod := range w.Working(nil, w.Claim) {
			s.AwaitStillWorking(pod, w.Claim)
		}
	}
}

// CountRequests counts those that the agents send from a lull before f to the lull after it, and says of what kinds they are.
func (s *Scene) CountRequests(f func()) (total int, kinds string) {
	s.T.Helper()
	before := len(s.auditAtLull())
	f()
	sent, counts := s.auditAtLull()[before:], map[string]int{}
	for _, r := range sent {
		kind := r.Verb + " " + r.ObjectRef.Resource
		if r.Trial() {
			kind += " (dry run)"
		}
		counts[kind]++
	}
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprint(counts[kind], " ", kind))
	}
	return len(sent), strings.Join(parts, ", ")
}

func (s *Scene) auditAtLull() []Audited {
	const lull = 10 * time.Second
	for count := -1; ; time.Sleep(lull) {
		sent := s.Audit(s.T, "")
		if len(sent) == count {
			return sent
		}
		count = len(sent)
	}
}
