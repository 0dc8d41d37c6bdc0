package policy

// ReadinessGate is the type of the pod condition that the agent keeps, for pods that declare it.
const ReadinessGate = "fusewatch.io/mounts-ready"

// Readiness is the state of a pod's readiness gate.
type Readiness int

// The states of the gate.
const (
	NoGate Readiness = iota
	GateUnset
	GateTrue
	GateFalse
)
