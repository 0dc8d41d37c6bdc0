package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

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
	if len(result.Pods) > 0 {
		printTable(&text, c.podRows(result.Pods))
		text.WriteString("\n")
	}
	c.printNodes(&text, taintRows(result))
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

func (c *statusCommand) podRows(pods []status.Pod) [][]string {
	rows := [][]string{{"NAMESPACE", "POD", "CLAIM", "NODE", "AGE", "REASON", "NEXT STEP"}}
	if c.whatIf {
		rows = [][]string{{"NAMESPACE", "POD", "CLAIM", "NODE", "BLOCKS", "REASON", "WHAT TO CHANGE"}}
	}
	for _, pod := range pods {
		extent := duration.HumanDuration(time.Duration(pod.AgeSeconds) * time.Second)
		if c.whatIf {
			extent = count(len(pod.Blocks), "pod")
		}
		row := []string{pod.Namespace, pod.Name, cmp.Or(pod.Claim, "-"), pod.Node, extent, string(pod.Reason), pod.NextStep}
		if c.output == "wide" {
			row = append(row, cmp.Or(pod.Volume, "-"), cmp.Or(pod.Driver, "-"), pod.Explanation)
		}
		rows = append(rows, row)
	}
	if c.output == "wide" {
		rows[0] = append(rows[0], "VOLUME", "DRIVER", "EXPLANATION")
	}
	return rows
}

func taintRows(result *status.Cluster) [][]string {
	rows := [][]string{{"TAINTED NODE", "DEADLINE"}}
	for _, node := range result.TaintedNodes {
		deadline := "in " + duration.HumanDuration(time.Until(node.Deadline))
		if time.Now().After(node.Deadline) {
			deadline = fmt.Sprintf("passed, or none; if the taint stays, run: kubectl taint node %s %s-", node.Name, policy.Taint)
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

// printNodes prints nothing if there is only the heading.
func (c *statusCommand) printNodes(out io.Writer, rows [][]string) {
	if more := len(rows) - 1 - listedNodes; more > 0 && c.output != "wide" {
		rows = append(rows[:1+listedNodes], []string{fmt.Sprintf("and %d more", more), "see -o wide"})
	}
	if len(rows) > 1 {
		printTable(out, rows)
		fmt.Fprintln(out)
	}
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
	if c.whatIf {
		return fmt.Sprintf("%s%s could not be healed. The nodes have %s on FUSE volumes. %s", count(len(listed), "pod"), where, count(result.Judged, "pod"), answered)
	}
	return fmt.Sprintf("%s%s. %s", count(len(listed), "broken pod"), where, answered)
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
