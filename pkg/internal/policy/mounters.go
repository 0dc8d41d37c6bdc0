package policy

import (
	"maps"
	"slices"
	"time"
)

// Mounters follows, by DaemonSet, the pods that make mounts for the host: node plugins
// and their mount services. Nothing says which driver needs which, so each counts for all.
type Mounters map[string]Mounter

// Mounter is the state of one DaemonSet's pod on this node.
type Mounter struct {
	Name  string
	State MounterState
	Since time.Time

	passesTaint bool
}

// MounterState is ordered: of an old pod and its successor, the higher state counts.
type MounterState int

// The states of a mounter.
const (
	MounterLockedOut MounterState = iota // terminating or gone, and a taint would keep its successor out
	MounterStarting                      // not Ready, but a taint does not matter to it
	MounterReady
)

// Update returns the states after a change to the pods.
func (all Mounters) Update(pods []*Pod, now time.Time) Mounters {
	after := Mounters{}
	for _, pod := range pods {
		if !pod.Mounter {
			continue
		}
		m := Mounter{Name: pod.String(), State: MounterStarting, Since: now, passesTaint: pod.PassesTaint}
		switch leaving := pod.Terminating() || pod.Finished; {
		case leaving && !pod.PassesTaint:
			m.State = MounterLockedOut
		case !leaving && pod.Ready:
			m.State = MounterReady
		}
		if other, seen := after[pod.Workload()]; !seen || m.State > other.State {
			after[pod.Workload()] = m
		}
	}
	for workload, old := range all {
		m, present := after[workload]
		switch {
		case present && m.State == old.State:
			m.Since = old.Since
			after[workload] = m
		case present || old.passesTaint:
		case old.State != MounterLockedOut:
			after[workload] = Mounter{Name: old.Name, State: MounterLockedOut, Since: now}
		case now.Sub(old.Since) < mounterMemory:
			after[workload] = old
		}
	}
	return after
}

func (all Mounters) find(match func(Mounter) bool) (Mounter, bool) {
	for _, workload := range slices.Sorted(maps.Keys(all)) {
		if match(all[workload]) {
			return all[workload], true
		}
	}
	return Mounter{}, false
}

// lockedOut returns a mounter that a taint would keep off the node.
func (all Mounters) lockedOut() (Mounter, bool) {
	return all.find(func(m Mounter) bool { return m.State == MounterLockedOut })
}

// starting leaves out one that has been unready for long, or any broken DaemonSet would stop all restaging.
func (all Mounters) starting(now time.Time) (Mounter, bool) {
	return all.find(func(m Mounter) bool { return m.State == MounterStarting && now.Sub(m.Since) < driverPatience })
}

// LastReady returns when a mounter last became Ready.
func (all Mounters) LastReady() (last time.Time) {
	for _, m := range all {
		if m.State == MounterReady {
			last = Latest(last, m.Since)
		}
	}
	return last
}
