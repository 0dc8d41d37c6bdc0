package main

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	kills = flag.Int("kills", 200, "kills for each latency figure")
	plot  = flag.String("plot", "", "the SVG file for the latency plot")
)

var parts = map[string]func(rig.T){
	"verdict": verdict, "guest": guest, "deletion": deletion, "burst": burst, "storm": storm, "reattach": reattach, "crowd": crowd, "guard": guard,
	"status": status, "idle": idle, "kind": replaceInKind, "kind-repair": repairInKind, "requests": requests,
}

func main() {
	flag.Parse()
	rig.Binary = "fusewatch"
	rig.Main(func(t rig.T) {
		if flag.NArg() == 0 || slices.ContainsFunc(flag.Args(), func(name string) bool { return parts[name] == nil }) {
			t.Fatalf("name one or more of these parts: %v", slices.Sorted(maps.Keys(parts)))
		}
		for _, name := range flag.Args() {
			t.Logf("measuring: %s", name)
			rig.Scope(t, parts[name])
		}
	})
}

func ms(d time.Duration) string { return fmt.Sprintf("%.2f", d.Seconds()*1000) }

func ratio(c rig.Comparison, percentile int) float64 {
	return float64(c.Agent.Percentile(percentile)) / float64(c.Floor.Percentile(percentile))
}

// lag is how much later the agent is than its floor, at the median.
func lag(c rig.Comparison) time.Duration { return c.Agent.Percentile(50) - c.Floor.Percentile(50) }

// row prints one line of a table of latencies in docs/performance.md, and then its target.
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
