package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/test/rig"
)

type curve struct {
	name, colour string
	samples      rig.Samples
}

// draw returns an SVG of cumulative distributions, from 1 ms to 10 s on a logarithmic axis.
func draw(curves []curve) string {
	x := func(ms float64) float64 { return 60 + 160*math.Log10(max(ms, 1)) }
	y := func(share float64) float64 { return 290 - 240*share }
	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" width="730" height="325" font-family="sans-serif" font-size="13">`)
	add(`<rect width="730" height="325" fill="white"/>`)
	add(`<text x="60" y="28" font-size="15">Kill to deletion: the share of kills that were answered within a time</text>`)
	for i, label := range []string{"1 ms", "10 ms", "100 ms", "1 s", "10 s"} {
		at := x(math.Pow10(i))
		add(`<path d="M%.0f 50V290" stroke="#dddddd"/><text x="%.0f" y="310" text-anchor="middle">%s</text>`, at, at, label)
	}
	for _, share := range []float64{0, 0.5, 1} {
		add(`<path d="M60 %.0fH700" stroke="#dddddd"/><text x="52" y="%.0f" text-anchor="end">%.0f%%</text>`, y(share), y(share)+4, 100*share)
	}
	for i, c := range curves {
		var points strings.Builder
		for rank, sample := range slices.Sorted(slices.Values(c.samples)) {
			fmt.Fprintf(&points, "%.1f,%.1f ", x(sample.Seconds()*1000), y(float64(rank+1)/float64(len(c.samples))))
		}
		add(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, &points, c.colour)
		add(`<text x="300" y="%d" fill="%s">%s (median %s ms)</text>`, 95+20*i, c.colour, c.name, ms(c.samples.Percentile(50)))
	}
	add(`</svg>`)
	return svg.String()
}
