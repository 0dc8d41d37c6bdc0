// Command bench measures the agent beside the floor of each measurement, and prints a table.
//
//	bench [-kills N] [-plot FILE] [PART...]
package main

import (
	"flag"
	"fmt"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	kills = flag.Int("kills", 200, "kills for each latency figure")
	plot  = flag.String("plot", "", "the SVG file for the latency plot")
)

func main() {
	flag.Parse()
	rig.Binary = "fusewatch"
	parts := []struct {
		name string
		run  func(rig.T)
	}{
		{"verdict", verdict}, {"guest", guest}, {"deletion", deletion}, {"burst", burst}, {"reattach", reattach}, {"crowd", crowd},
		{"status", status}, {"idle", idle}, {"kind", replaceInKind}, {"kind-repair", repairInKind}, {"requests", requests},
	}
	rig.Main(func(t rig.T) {
		for _, part := range parts {
			if slices.Contains(flag.Args(), part.name) {
				t.Logf("measuring: %s", part.name)
				rig.Scope(t, part.run)
			}
		}
	})
}

func ms(d time.Duration) string { return fmt.Sprintf("%.2f", d.Seconds()*1000) }

func ratio(c rig.Comparison, percentile int) float64 {
	return float64(c.Agent.Percentile(percentile)) / float64(c.Floor.Percentile(percentile))
}

// lag is how much later the agent is than its floor, at the median.
func lag(c rig.Comparison) time.Duration { return c.Agent.Percentile(50) - c.Floor.Percentile(50) }

// row prints one line of the Markdown table in docs/performance.md, and then its target.
func row(what, beside string, c rig.Comparison, target string, met bool) {
	fmt.Printf("| %s | %s / %s | %s | %s / %s | %.3g / %.3g | %s: %s |\n", what,
		ms(c.Agent.Percentile(50)), ms(c.Agent.Percentile(99)), beside, ms(c.Floor.Percentile(50)), ms(c.Floor.Percentile(99)),
		ratio(c, 50), ratio(c, 99), target, outcome(met))
}

func outcome(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}
