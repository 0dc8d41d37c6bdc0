package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// listedIncidents is how many of the latest the plain table has.
const listedIncidents = 100

func (c *statusCommand) printHistory(out io.Writer, incidents []status.Incident) {
	if more := len(incidents) - listedIncidents; more > 0 && c.output != "wide" {
		fmt.Fprintf(out, "%s left out; see -o wide.\n", count(more, "earlier incident"))
		incidents = incidents[more:]
	}
	rows := [][]string{{"TIME (UTC)", "NODE", "DRIVER", "VOLUME", "PODS", "DONE", "LOST", "TOOK", "CAUSE"}}
	for _, incident := range incidents {
		var names, fates, losses []string
		for _, pod := range incident.Pods {
			names, fates = append(names, pod.Namespace+"/"+pod.Name), append(fates, fateOf(pod))
			if pod.Lost != "" {
				losses = append(losses, pod.Lost)
			}
		}
		pods := few(names)
		if c.output == "wide" {
			pods = strings.Join(names, ", ")
		}
		rows = append(rows, []string{
			incident.Began.UTC().Format(time.DateTime), incident.Node, cmp.Or(incident.Driver, "-"), incident.Volume,
			pods, tally(fates), cmp.Or(tally(losses), "-"), took(incident), incident.Why,
		})
	}
	printSection(out, rows)
}

func fateOf(pod journal.PastPod) string {
	done := inWords(policy.Remedy(pod.Remedy))
	switch outcome := report.Outcome(pod.Outcome); {
	case outcome == report.Repaired:
		return "repaired by its driver or the host"
	case outcome.IsGood():
		return done
	case outcome == report.Deleted:
		return fmt.Sprintf("deleted by someone else (%s)", pod.Reason)
	case pod.Ended.IsZero() && pod.Remedy == "":
		return fmt.Sprintf("still broken (%s)", pod.Reason)
	case pod.Remedy == "":
		return "not seen to work again"
	default:
		return done + ", but not seen to work"
	}
}

// tally counts the items that are the same.
func tally(items []string) string {
	counts := map[string]int{}
	for _, item := range items {
		counts[item]++
	}
	var parts []string
	for _, item := range slices.Compact(slices.Sorted(slices.Values(items))) {
		parts = append(parts, fmt.Sprintf("%d: %s", counts[item], item))
	}
	return strings.Join(parts, "; ")
}

func took(incident status.Incident) string {
	text := fmt.Sprintf("%.2fs", incident.Seconds)
	if incident.Seconds >= 60 {
		text = duration.HumanDuration(time.Duration(incident.Seconds) * time.Second)
	}
	if incident.Open {
		return text + " so far"
	}
	return text
}
