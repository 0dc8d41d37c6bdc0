package drill

import (
	"fmt"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Result is what a drill has shown. Its JSON form is a promise to users.
type Result struct {
	Passed    bool    `json:"passed"`
	Namespace string  `json:"namespace"`
	Claim     string  `json:"claim"`
	Node      string  `json:"node,omitempty"`
	Driver    string  `json:"driver,omitempty"`
	Rounds    []Round `json:"rounds"`
	// Advice has the settings that would do better, though the pods were healed.
	Advice []advice.Step `json:"advice"`
	// Error says why the drill could not be run to its end.
	Error string `json:"error,omitempty"`
	// Left has what could not be cleaned up.
	Left []string `json:"left"`
}

// Kind is what a round's pod stands for.
type Kind string

// The kinds of round, in the order in which they run.
const (
	Replace Kind = "replace" // a pod with nothing to lose
	Repair  Kind = "repair"  // a pod that may not be replaced
)

// Round is one death.
type Round struct {
	Kind   Kind          `json:"kind"`
	Healed bool          `json:"healed"`
	Remedy policy.Remedy `json:"remedy,omitempty"` // empty if the agent has done nothing
	// Seconds is from the end of the connection until a pod has written and read through a new one.
	Seconds float64 `json:"seconds,omitempty"`
	Steps   []Step  `json:"steps"`
	// Problem says why it has not passed, and NextSteps what would help.
	Problem   string        `json:"problem,omitempty"`
	NextSteps []advice.Step `json:"nextSteps,omitempty"`
}

// Step is something that has happened, some seconds after the end of the connection.
type Step struct {
	Seconds float64       `json:"seconds"`
	What    string        `json:"what"`
	Reason  policy.Reason `json:"reason,omitempty"` // of a wait
}

// advise goes by what the rounds have cost, and by what has worked.
func (r *Result) advise(installation advice.Installation) {
	waitedInVain := func(round Round) bool {
		return round.Remedy != "" && slices.ContainsFunc(round.Steps, func(step Step) bool { return step.Reason == policy.DriverRepair })
	}
	if slices.ContainsFunc(r.Rounds, waitedInVain) {
		r.Advice = append(r.Advice, advice.Step{
			Do:      "the driver's own repair did not come in its time; unless it does after a real death, do not wait for it",
			Command: installation.SetForDriver(r.Driver, "wait=0s"),
		})
	}
	if len(r.Rounds) == 2 && r.Rounds[0].Remedy == policy.Restaged && r.Rounds[1].Remedy == policy.RepairedInPlace && r.Rounds[1].Problem == "" {
		r.Advice = append(r.Advice, advice.Step{
			Do:      fmt.Sprintf("replacing took the node's taint, and a repair in place took none and %.2f s; if your programs open their files anew after an error, repair every pod first", r.Rounds[1].Seconds),
			Command: installation.Set("config.repair=first"),
		})
	}
}
