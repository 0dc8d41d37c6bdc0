package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

var remedyWords = map[policy.Remedy]string{
	policy.RepairedInPlace: "repaired in place", policy.Restarted: "container restarted", policy.Replaced: "replaced",
	policy.Restaged: "replaced, node tainted", policy.Undecided: "not decided yet", policy.NoRemedy: "stays broken",
}

// inWords passes on a remedy that only a later agent knows.
func inWords(remedy policy.Remedy) string { return cmp.Or(remedyWords[remedy], string(remedy), "-") }

// listedWorkloads is how many with one outlook the plain table names.
const listedWorkloads = 5

func (c *statusCommand) printOutlooks(out io.Writer, result *status.Cluster) {
	var commands footnotes
	common := []string{"NAMESPACE", "WORKLOAD", "PODS", "DRIVER", "REMEDY", "LOSES"}
	urgent := [][]string{c.withWide(append(slices.Clip(common), "REASON", "WHAT TO CHANGE"), "EXPLANATION")}
	others := [][]string{c.withWide(append(slices.Clip(common), "IF THAT FAILS"), "EXPLANATION")}
	for _, w := range c.folded(result.Workloads) {
		name, remedy := strings.TrimPrefix(w.Kind+"/"+w.Name, "/"), inWords(w.Remedy)
		if w.AlreadyBroken {
			remedy = "BROKEN NOW: " + remedy
		}
		row := []string{w.Namespace, name, strconv.Itoa(status.CountPods(w)), w.Driver, remedy, cmp.Or(w.Loses, "-")}
		if w.NeedsAttention {
			reason := "-"
			if w.Remedy == policy.NoRemedy {
				reason = string(w.Reason)
			}
			urgent = append(urgent, c.withWide(append(row, reason, cmp.Or(c.nextSteps(w.NextSteps, &commands), "-")), w.Explanation))
		} else {
			others = append(others, c.withWide(append(row, inWords(w.IfRepairFails)), w.Explanation))
		}
	}
	if len(urgent) > 1 {
		fmt.Fprintln(out, "These need attention:")
	}
	printSection(out, urgent)
	commands.print(out)
	printSection(out, others)
	printSection(out, driverRows(result.Drivers))
}

// folded joins the workloads beyond the first few of each outlook, so that thousands of one kind hide no other.
func (c *statusCommand) folded(workloads []status.Workload) (rows []status.Workload) {
	if c.output == "wide" {
		return workloads
	}
	for len(workloads) > 0 {
		alike := slices.IndexFunc(workloads, func(w status.Workload) bool { return w.Outlook != workloads[0].Outlook })
		if alike < 0 {
			alike = len(workloads)
		}
		rows = append(rows, workloads[:min(alike, listedWorkloads)]...)
		if alike > listedWorkloads {
			rest := status.Workload{Namespace: "...", Name: fmt.Sprintf("%d more; see -o wide", alike-listedWorkloads), Outlook: workloads[0].Outlook}
			for _, w := range workloads[listedWorkloads:alike] {
				rest.Pods = append(rest.Pods, w.Pods...)
			}
			rows = append(rows, rest)
		}
		workloads = workloads[alike:]
	}
	return rows
}

func driverRows(drivers []status.Driver) [][]string {
	rows := [][]string{{"DRIVER", "PODS", "TRIED BY FUSEWATCH'S MAKERS", "TRIED HERE"}}
	for _, d := range drivers {
		makers, here := "no", `no; see "fusewatch drill --help"`
		if d.TriedByMakers {
			makers = "yes"
		}
		if d.Incidents > 0 {
			here = fmt.Sprintf("%d of %s healed, the last %s ago", d.Healed, count(d.Incidents, "incident"), duration.HumanDuration(max(0, time.Since(d.LastIncident))))
		}
		rows = append(rows, []string{d.Name, strconv.Itoa(d.Pods), makers, here})
	}
	return rows
}

// otherRemedies is empty, or begins with a space.
func otherRemedies(result *status.Cluster) string {
	podsWith := func(remedies ...policy.Remedy) int {
		return status.CountPods(slices.DeleteFunc(slices.Clone(result.Workloads), func(w status.Workload) bool { return !slices.Contains(remedies, w.Remedy) })...)
	}
	if len(result.Workloads) == 0 {
		return ""
	}
	return fmt.Sprintf(" %d would be replaced, %d restarted and %d repaired in place.",
		podsWith(policy.Replaced, policy.Restaged), podsWith(policy.Restarted), podsWith(policy.RepairedInPlace))
}
