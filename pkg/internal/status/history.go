package status

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Incident is one line of the history.
type Incident struct {
	Node string `json:"node"`
	journal.Episode
	// Seconds is from the death to the last pod's outcome or, while it is Open, to now. It is by the node's clock alone.
	Seconds float64 `json:"seconds"`
	Open    bool    `json:"open"`
	// Healed is set if each pod, or its replacement, was seen with a working mount.
	Healed bool `json:"healed"`
}

// IncidentOf sums an episode up.
func IncidentOf(node string, e journal.Episode, now time.Time) Incident {
	incident, last := Incident{Node: node, Episode: e, Healed: true}, e.Began
	for _, pod := range e.Pods {
		last = policy.Latest(last, pod.Ended)
		incident.Open = incident.Open || pod.Ended.IsZero()
		incident.Healed = incident.Healed && report.Outcome(pod.Outcome).IsGood()
	}
	if incident.Open {
		last = now
	}
	incident.Seconds = last.Sub(e.Began).Round(time.Millisecond).Seconds()
	return incident
}

// within leaves out the pods of other namespaces, and reports whether any is left. An empty namespace is all.
func (i *Incident) within(namespace string) bool {
	i.Pods = slices.DeleteFunc(i.Pods, func(pod journal.PastPod) bool { return namespace != "" && pod.Namespace != namespace })
	return len(i.Pods) > 0
}
