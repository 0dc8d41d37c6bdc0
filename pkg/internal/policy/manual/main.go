// Command manual prints docs/reasons.md from the table in package policy.
package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

const introduction = `<!-- "make generate" writes this page from pkg/internal/policy/meanings.go. -->
# Reasons and next steps

` + "`fusewatch status`" + ` gives a pod's reason and its first next step, with the command filled in; ` + "`-o wide`" + ` gives the others.
Steps are alternatives, and the one that loses least comes first. The numbers are those of the [commands](#commands).
A pod is healed as soon as its reason no longer holds.
`

// page numbers the commands in the order in which its steps name them.
type page struct{ commands []string }

func main() {
	var p page
	fmt.Print(introduction)
	fmt.Printf("\n## Reasons that need a person\n\nWhere one of these would let the pod be repaired, it comes first: %s.\n\n", p.steps(policy.RepairSteps))
	p.printReasons(true)
	fmt.Printf("\nLast, where it applies: %s.\n\n## Other reasons\n\n", p.steps([]policy.Step{policy.UnblockByHand}))
	p.printReasons(false)
	fmt.Printf("\nIf a wait lasts so long that the alert fires: %s.\n", p.steps(policy.Overdue[:1]))
	fmt.Print("\n## Commands\n\nRun helm in the checkout of the version that you have installed.\n\n")
	for i, command := range p.commands {
		fmt.Printf("%d. %s\n", i+1, command)
	}
}

func (p *page) printReasons(needPerson bool) {
	fmt.Print("| Reason | The pod is not healed, since | Next step |\n|---|---|---|\n")
	for _, reason := range policy.Reasons() {
		if m := reason.Meaning(); m.Person == needPerson {
			fmt.Printf("| `%s` | %s | %s |\n", reason, m.Means, p.steps(m.Steps))
		}
	}
}

var placeholder = regexp.MustCompile(`<[a-z-]+>`)

func (p *page) steps(steps []policy.Step) string {
	var texts []string
	for _, step := range steps {
		text := placeholder.ReplaceAllStringFunc(step.Do, func(name string) string { return strings.ToUpper(strings.Trim(name, "<>")) })
		if slices.ContainsFunc(policy.ByHand, func(other policy.Step) bool { return other.Do == step.Do }) {
			text = "[restage by hand](runbook.md#restaging-by-hand)"
		}
		texts = append(texts, text+p.number("On the node, as root: ", step.OnNode)+p.number("", step.Command))
	}
	return strings.Join(slices.Compact(texts), "; **or** ")
}

func (p *page) number(where, command string) string {
	if command == "" {
		return ""
	}
	entry := where + "`" + command + "`"
	if !slices.Contains(p.commands, entry) {
		p.commands = append(p.commands, entry)
	}
	return fmt.Sprintf(" [%d]", slices.Index(p.commands, entry)+1)
}
