// Package advice makes a pod's next steps from the table in package policy: it fills in their names and paths, so that each command can be pasted.
package advice

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Step is one thing that a person can do. Its JSON form is a promise to users.
type Step struct {
	Do string `json:"do"`
	// OnNode is to be run as root on Node. Command follows, on the operator's machine.
	Node    string `json:"node,omitempty"`
	OnNode  string `json:"onNode,omitempty"`
	Command string `json:"command,omitempty"`
}

// String ends in a command, if there is one, and so has no full stop.
func (s Step) String() string {
	switch {
	case s.OnNode != "" && s.Command != "":
		return fmt.Sprintf("%s. Run on node %s: %s ; and then: %s", s.Do, s.Node, s.OnNode, s.Command)
	case s.OnNode != "":
		return fmt.Sprintf("%s. Run on node %s: %s", s.Do, s.Node, s.OnNode)
	case s.Command != "":
		return s.Do + ". Run: " + s.Command
	default:
		return s.Do
	}
}

// Advisor knows what the steps of one node name. Its functions must not block.
type Advisor struct {
	Node, KubeletDir string
	// Self is the agent's own pod, if it runs in one.
	Self     fault.PodUID
	Pods     policy.Pods
	Config   func() *config.Config
	Snapshot func() *fault.Snapshot
}

// Subject is a pod that needs a next step.
type Subject struct {
	policy.Case
	Teardown *policy.Teardown // of a pod that is stuck terminating, if it has leftovers
}

// Steps returns what would get a broken pod a working mount. The one that loses least comes first.
func (a *Advisor) Steps(s Subject) []Step {
	return a.steps(s, func(m policy.Meaning) []policy.Step { return m.Steps })
}

// Prevention returns what to change, so that a pod that still works could be healed, or would lose less.
func (a *Advisor) Prevention(c policy.Case) []Step {
	return a.steps(Subject{Case: c}, func(m policy.Meaning) []policy.Step {
		switch {
		case !c.Verdict.NeedsPerson():
			return []policy.Step{policy.KeepThePod}
		case m.Prevention != "":
			return []policy.Step{{Do: m.Prevention}}
		}
		// Only a setting may be pasted for a pod that works: the other commands would delete it.
		if settings := slices.DeleteFunc(slices.Clone(m.Steps), func(step policy.Step) bool { return !strings.HasPrefix(step.Command, policy.HelmUpgrade) }); len(settings) > 0 {
			return settings
		}
		return []policy.Step{{Do: "after a death, " + m.Steps[0].Do}}
	})
}

func (a *Advisor) steps(s Subject, choose func(policy.Meaning) []policy.Step) []Step {
	reason := s.OwnVerdict().Reason
	var steps []Step
	if reason != policy.DryRun {
		steps = a.Fill(s, policy.RepairSteps...)
	}
	if reason == policy.UserInTheWay && len(s.InTheWay) > 0 {
		return slices.Concat(steps, []Step{a.forObstacles(s, choose)}, a.Fill(s, choose(reason.Meaning())[1:]...))
	}
	steps = append(steps, a.Fill(s, choose(reason.Meaning())...)...)
	if reason != policy.DryRun && reason.Meaning().Person {
		steps = append(steps, a.Fill(s, policy.UnblockByHand)...)
	}
	if len(steps) == 0 {
		return a.Fill(s, policy.Overdue...)
	}
	return steps
}

// namedObstacles is how many pods in the way one step is for.
const namedObstacles = 2

func (a *Advisor) forObstacles(s Subject, choose func(policy.Meaning) []policy.Step) Step {
	var texts, onNode, commands []string
	for _, o := range s.InTheWay[:min(len(s.InTheWay), namedObstacles)] {
		obstacle := Subject{Case: policy.Case{Pod: o.Pod, Faults: s.Faults, Stagings: s.Stagings, Verdict: o.Why}}
		first := a.steps(obstacle, choose)[0]
		texts = append(texts, fmt.Sprintf("for %s, %s", o.Pod, first.Do))
		onNode, commands = addOnce(onNode, first.OnNode), addOnce(commands, first.Command)
	}
	if more := len(s.InTheWay) - namedObstacles; more > 0 {
		texts = append(texts, fmt.Sprintf("then see to the %d more in the way", more))
	}
	return a.step(strings.Join(texts, "; "), strings.Join(onNode, " && "), strings.Join(commands, " && "))
}

func addOnce(list []string, item string) []string {
	if item == "" || slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func (a *Advisor) step(do, onNode, command string) Step {
	if onNode == "" {
		return Step{Do: do, Command: command}
	}
	return Step{Do: do, Node: a.Node, OnNode: onNode, Command: command}
}

var placeholder = regexp.MustCompile(`<[a-z][a-z-]*>`)

// Fill leaves out the steps that do not suit a pod, or that name something which it does not have.
func (a *Advisor) Fill(s Subject, templates ...policy.Step) (steps []Step) {
	for _, template := range templates {
		suits := template.If == nil || template.If(s.Case)
		fill := func(text string) string {
			return placeholder.ReplaceAllStringFunc(text, func(name string) string {
				value := a.value(s, strings.Trim(name, "<>"))
				suits = suits && value != ""
				return value
			})
		}
		if step := a.step(fill(template.Do), fill(template.OnNode), fill(template.Command)); suits {
			steps = append(steps, step)
		}
	}
	return steps
}

// Installation is the chart's release.
type Installation struct{ Namespace, Release string }

// InstallationOf goes by an agent's pod.
func InstallationOf(namespace string, labels map[string]string) Installation {
	return Installation{cmp.Or(namespace, usualName), cmp.Or(labels["app.kubernetes.io/instance"], usualName)}
}

// usualName is that of the namespace, the release and the service account in the manual.
const usualName = "fusewatch"

// Set returns the command that changes some of the chart's values.
func (i Installation) Set(values string) string {
	return strings.NewReplacer("<agents>", word(i.Namespace), "<release>", word(i.Release)).Replace(policy.HelmUpgrade) + "--set " + word(values)
}

// SetForDriver is Set for a key of one driver's profile.
func (i Installation) SetForDriver(driver, setting string) string {
	return i.Set("config.driverSettings." + strings.ReplaceAll(driver, ".", `\.`) + "." + setting)
}
