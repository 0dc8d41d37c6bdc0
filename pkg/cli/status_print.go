package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// listedNodes is how many tainted or silent nodes the plain table names.
const listedNodes = 20

func (c *statusCommand) print(out io.Writer, result *status.Cluster) error {
	if c.output == "json" {
		return printJSON(out, result)
	}
	var text strings.Builder
	switch c.Route {
	case status.WhatIf:
		c.printOutlooks(&text, result)
	case status.History:
		c.printHistory(&text, result.Incidents)
	default:
		c.printPods(&text, result.Pods)
	}
	c.printNodes(&text, c.taintRows(result))
	c.printNodes(&text, silenceRows(result))
	c.printNodes(&text, strandedRows(result))
	fmt.Fprintln(&text, c.summary(result))
	if nodes := result.DryRunNodes; len(nodes) > 0 {
		fmt.Fprintf(&text, "Dry run is on, so nothing is healed, on: %s.\n", few(nodes))
	}
	if nodes := result.ConfigRefusedNodes; len(nodes) > 0 {
		fmt.Fprintf(&text, "The configuration was refused, and an earlier one is in force, on: %s.\n", few(nodes))
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func (c *statusCommand) printPods(out io.Writer, pods []status.Pod) {
	var commands footnotes
	rows := [][]string{c.withWide([]string{"NAMESPACE", "POD", "CLAIM", "NODE", "AGE", "REASON", "NEXT STEP"}, "VOLUME", "DRIVER", "EXPLANATION")}
	for _, pod := range pods {
		age := duration.HumanDuration(time.Duration(pod.AgeSeconds) * time.Second)
		row := []string{pod.Namespace, pod.Name, cmp.Or(pod.Claim, "-"), pod.Node, age, string(pod.Reason), c.nextSteps(pod.NextSteps, &commands)}
		rows = append(rows, c.withWide(row, cmp.Or(pod.Volume, "-"), cmp.Or(pod.Driver, "-"), explain(pod)))
	}
	printSection(out, rows)
	commands.print(out)
}

func explain(pod status.Pod) string {
	text := pod.Explanation
	if pod.Unrepaired != "" {
		text += "; it is not repaired in place: " + pod.Unrepaired
	}
	if pod.Cause != "" {
		text += "; " + pod.Cause
	}
	return text
}

func (c *statusCommand) withWide(row []string, more ...string) []string {
	if c.output == "wide" {
		return append(row, more...)
	}
	return row
}

// nextSteps gives only the first, unless the output is wide.
func (c *statusCommand) nextSteps(steps []advice.Step, commands *footnotes) string {
	var texts []string
	for _, step := range steps {
		step.Command = c.aim(step.Command)
		if texts = append(texts, step.Do+commands.add(step)); c.output != "wide" {
			break
		}
	}
	return strings.Join(texts, "; or ")
}

// footnotes has a table's commands, so that each can be pasted from a line of its own.
type footnotes struct {
	numbers map[advice.Step]int
	text    strings.Builder
}

// add returns the mark for a step's commands, if it has any.
func (f *footnotes) add(step advice.Step) string {
	if step.Do = ""; step == (advice.Step{}) {
		return ""
	}
	if f.numbers == nil {
		f.numbers = map[advice.Step]int{}
	}
	if f.numbers[step] == 0 {
		f.numbers[step] = len(f.numbers) + 1
		printCommands(&f.text, fmt.Sprintf("[%d]", f.numbers[step]), step)
	}
	return fmt.Sprintf(" [%d]", f.numbers[step])
}

func (f *footnotes) print(out io.Writer) {
	if f.text.Len() > 0 {
		fmt.Fprintln(out, f.text.String())
	}
}

// printCommands ends a heading's line, and gives each of a step's commands a line of its own.
func printCommands(out io.Writer, heading string, step advice.Step) {
	if step.OnNode != "" {
		fmt.Fprintf(out, "%s On node %s:\n    %s\n", printable(heading), printable(step.Node), printable(step.OnNode))
		heading = "    Then, here:"
	}
	if step.Command != "" {
		fmt.Fprintf(out, "%s\n    %s\n", printable(heading), printable(step.Command))
	} else if step.OnNode == "" {
		fmt.Fprintln(out, printable(heading))
	}
}

// printSection prints nothing if there is only the heading.
func printSection(out io.Writer, rows [][]string) {
	if len(rows) > 1 {
		printTable(out, rows)
		fmt.Fprintln(out)
	}
}

func (c *statusCommand) taintRows(result *status.Cluster) [][]string {
	rows := [][]string{{"TAINTED NODE", "DEADLINE"}}
	for _, node := range result.TaintedNodes {
		deadline := "in " + duration.HumanDuration(time.Until(node.Deadline))
		if time.Now().After(node.Deadline) {
			deadline = c.aim(fmt.Sprintf("passed, or none; if the taint stays, run: kubectl taint node %s %s-", node.Name, policy.Taint))
		}
		rows = append(rows, []string{node.Name, deadline})
	}
	return rows
}

func silenceRows(result *status.Cluster) [][]string {
	rows := [][]string{{"SILENT NODE", "REASON"}}
	for _, node := range result.SilentNodes {
		rows = append(rows, []string{node.Name, node.Reason})
	}
	return rows
}

func strandedRows(result *status.Cluster) [][]string {
	rows := [][]string{{"FILES SET ASIDE ON", "TO FETCH THEM, RUN THERE"}}
	for _, stranded := range result.Stranded {
		rows = append(rows, []string{stranded.Node, stranded.Fetch})
	}
	return rows
}

func (c *statusCommand) printNodes(out io.Writer, rows [][]string) {
	if more := len(rows) - 1 - listedNodes; more > 0 && c.output != "wide" {
		rows = append(rows[:1+listedNodes], []string{fmt.Sprintf("and %d more", more), "see -o wide"})
	}
	printSection(out, rows)
}

func (c *statusCommand) summary(result *status.Cluster) string {
	listed := map[string]bool{}
	for _, pod := range result.Pods {
		listed[pod.UID] = true
	}
	where := ""
	if c.Namespace != "" {
		where = " in namespace " + c.Namespace
	}
	answered := fmt.Sprintf("%d of %s answered.", result.Answered, count(result.Nodes, "node"))
	switch c.Route {
	case status.WhatIf:
		return fmt.Sprintf("%s%s could not be healed.%s The nodes have %s on FUSE volumes. %s", count(len(listed), "pod"), where, otherRemedies(result), count(result.Judged, "pod"), answered)
	case status.History:
		return fmt.Sprintf("%s%s in the last %s. %s", count(len(result.Incidents), "incident"), where, duration.HumanDuration(c.Since), answered)
	default:
		return fmt.Sprintf("%s%s. %s", count(len(listed), "broken pod"), where, answered)
	}
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
