package journal

import (
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Episode is one breakage of one volume. Its JSON form is also what "fusewatch status --history" prints.
type Episode struct {
	Began  time.Time       `json:"began"`
	Driver string          `json:"driver,omitempty"`
	Volume string          `json:"volume"`
	Cause  fault.CauseKind `json:"cause"`
	Why    string          `json:"why"`
	Pods   []PastPod       `json:"pods"`
}

// PastPod is what has become of one of an episode's pods.
type PastPod struct {
	Key       fault.PodUID `json:"uid"`
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	// Remedy is empty if the agent has done nothing for the pod, and Outcome while it is at work.
	Remedy  string `json:"remedy,omitempty"`
	Lost    string `json:"lost,omitempty"`
	Outcome string `json:"outcome,omitempty"`
	// Reason is the last verdict's, for a pod that was not healed.
	Reason string `json:"reason,omitempty"`
	// Ended is zero while the pod is broken.
	Ended time.Time `json:"ended,omitzero"`
	// Steps are kept only for a drill.
	Steps []Step `json:"steps,omitempty"`
}

// Step is something that the agent has done, or has waited for.
type Step struct {
	Time   time.Time `json:"time"`
	Reason string    `json:"reason,omitempty"` // of a wait
	What   string    `json:"what"`
}
