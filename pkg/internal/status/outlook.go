package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// Workload is the pods of one controller that have the same outlook.
type Workload struct {
	Namespace string `json:"namespace"`
	Kind      string `json:"kind"`
	Name      string `json:"name"`
	Outlook
	// These two are of its first pod.
	Explanation string        `json:"explanation"`
	NextSteps   []advice.Step `json:"nextSteps,omitempty"`
	Pods        []Member      `json:"pods"`
}

// Outlook is what would become of a pod if its daemon died.
type Outlook struct {
	Driver         string        `json:"driver"`
	Remedy         policy.Remedy `json:"remedy"`
	Loses          string        `json:"loses"`
	IfRepairFails  policy.Remedy `json:"ifRepairFails,omitempty"`
	Reason         policy.Reason `json:"reason"`
	AlreadyBroken  bool          `json:"alreadyBroken"`
	NeedsAttention bool          `json:"needsAttention"`
}

// Member is a pod of a Workload. One with several volumes is there for each.
type Member struct {
	Name   string `json:"name"`
	UID    string `json:"uid"`
	Node   string `json:"node"`
	Volume string `json:"volume"`
	Daemon string `json:"daemon,omitempty"`
}

// CountPods counts each pod once.
func CountPods(workloads ...Workload) int {
	pods := map[string]bool{}
	for _, w := range workloads {
		for _, pod := range w.Pods {
			pods[pod.UID] = true
		}
	}
	return len(pods)
}

// Driver is what speaks for a driver's volumes being healed.
type Driver struct {
	Name string `json:"name"`
	Pods int    `json:"pods"`
	// Incidents counts those in the journals, drills too, and Healed those in which every pod was.
	Incidents    int       `json:"incidents"`
	Healed       int       `json:"healed"`
	LastIncident time.Time `json:"lastIncident,omitzero"`
	// TriedByMakers is set if fusewatch's makers have run some version of it.
	TriedByMakers bool `json:"triedByMakers"`
}

// urgency is lower for what a person should read sooner.
func (o Outlook) urgency() int {
	byLoss := slices.Index([]policy.Remedy{policy.NoRemedy, policy.Undecided, policy.Restaged, policy.Replaced, policy.Restarted, policy.RepairedInPlace}, o.Remedy)
	switch {
	case o.AlreadyBroken:
		return byLoss - 20
	case o.NeedsAttention:
		return byLoss - 10
	default:
		return byLoss
	}
}

// groupWorkloads joins what the agents have said of single pods. Workloads with one outlook end up side by side, the largest first.
func groupWorkloads(singles []Workload) []Workload {
	type key struct {
		namespace, kind, name string
		Outlook
	}
	grouped, places := []Workload{}, map[key]int{}
	for _, w := range singles {
		k := key{w.Namespace, w.Kind, w.Name, w.Outlook}
		if i, known := places[k]; known {
			grouped[i].Pods = append(grouped[i].Pods, w.Pods...)
		} else {
			places[k], grouped = len(grouped), append(grouped, w)
		}
	}
	slices.SortFunc(grouped, func(a, b Workload) int {
		return cmp.Or(
			cmp.Compare(a.urgency(), b.urgency()), cmp.Compare(a.Driver, b.Driver), cmp.Compare(a.Reason, b.Reason),
			cmp.Compare(b.Loses, a.Loses), cmp.Compare(a.IfRepairFails, b.IfRepairFails),
			cmp.Compare(len(b.Pods), len(a.Pods)), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name),
		)
	})
	return grouped
}

// sumDrivers has each driver of the workloads, with what any node has seen of it.
func sumDrivers(workloads []Workload, seen []Driver) []Driver {
	byDriver := map[string][]Workload{}
	for _, w := range workloads {
		byDriver[w.Driver] = append(byDriver[w.Driver], w)
	}
	drivers := []Driver{}
	for name, its := range byDriver {
		d := Driver{Name: name, Pods: CountPods(its...), TriedByMakers: profile.Tried(name)}
		for _, other := range seen {
			if other.Name == name {
				d.Incidents, d.Healed, d.LastIncident = d.Incidents+other.Incidents, d.Healed+other.Healed, policy.Latest(d.LastIncident, other.LastIncident)
			}
		}
		drivers = append(drivers, d)
	}
	slices.SortFunc(drivers, func(a, b Driver) int { return cmp.Compare(a.Name, b.Name) })
	return drivers
}
