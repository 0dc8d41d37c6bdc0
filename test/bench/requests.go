package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// tenant is a Deployment with a volume of its own.
type tenant struct {
	*rig.Workload
	volume string
}

func newTenant(s *rig.Scene, driver string, pods int) tenant {
	volume := s.Volume(driver)
	return tenant{s.Deployment(pods, rig.UsingClaim(volume), rig.Flags("-pause=2s"), rig.Grace(2)), volume}
}

// requests counts what heals cost the API server, in its audit log, on a node that has nearly the 110 pods that kubelet allows.
// The cluster has a second node, so that a taint needs a Lease.
func requests(t rig.T) {
	kind := rig.StartKind(t, 2)
	s := kind.NewScene(t, kind.Nodes[1])
	direct, staged := newTenant(s, rig.Direct, 1), newTenant(s, rig.Staged, 1)
	all := []tenant{direct, staged}
	for range 7 {
		all = append(all, newTenant(s, rig.Staged, 14))
		all[len(all)-1].AwaitWorking(nil, all[len(all)-1].volume)
	}
	countRequests(s, "Start-up of two agents", func() { kind.Install(t) })
	for _, repair := range []string{"never", "first"} {
		kind.Install(t, "config.repair="+repair, "podAnnotations.repair="+repair)
		for _, fault := range []struct {
			name    string
			tenants []tenant
		}{{"one pod on a direct volume", all[:1]}, {"one pod on a staged volume", all[1:2]}, {"100 pods on 9 volumes", all}} {
			countRequests(s, fmt.Sprintf("`repair: %s`, %s", repair, fault.name), func() { killAndAwait(s, fault.tenants, repair == "first") })
		}
	}
}

func killAndAwait(s *rig.Scene, tenants []tenant, inPlace bool) {
	var daemons []string
	var old []rig.PodHistory
	for _, w := range tenants {
		old, daemons = append(old, w.AwaitWorking(nil, w.volume)...), append(daemons, s.Daemons(s.T, s.Node, w.volume))
	}
	s.Exec(s.T, s.Node, "kill -KILL "+strings.Join(daemons, " "))
	for _, w := range tenants {
		if !inPlace {
			w.AwaitWorking(old, w.volume)
			continue
		}
		for _, pod := range w.Working(nil, w.volume) {
			s.AwaitStillWorking(pod, w.volume)
		}
	}
}

// countRequests prints those that the agents send from a lull before f to the lull after it, and the reasons of the Events among them.
func countRequests(s *rig.Scene, what string, f func()) {
	before, began := len(auditAtLull(s)), time.Now().Truncate(time.Second)
	f()
	sent, kinds, reasons := auditAtLull(s)[before:], tally{}, tally{}
	for _, r := range sent {
		kind := r.Verb + " " + r.ObjectRef.Resource
		if r.Trial() {
			kind += " (dry run)"
		}
		kinds[kind]++
	}
	for _, event := range rig.Get[corev1.EventList](s.T, s.API, "/api/v1/events?fieldSelector=source=fusewatch").Items {
		if !event.FirstTimestamp.Time.Before(began) {
			reasons[event.Reason]++
		}
	}
	fmt.Printf("| %s | %d | %s | %s |\n", what, len(sent), kinds, reasons)
}

type tally map[string]int

func (t tally) String() string {
	var counts []string
	for _, name := range slices.Sorted(maps.Keys(t)) {
		counts = append(counts, fmt.Sprint(t[name], " ", name))
	}
	return strings.Join(counts, ", ")
}

func auditAtLull(s *rig.Scene) []rig.Audited {
	const lull = 10 * time.Second
	for count := -1; ; time.Sleep(lull) {
		sent := s.Audit(s.T, "")
		if len(sent) == count {
			return sent
		}
		count = len(sent)
	}
}
