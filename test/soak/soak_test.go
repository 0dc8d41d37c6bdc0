//go:build rig

package soak

import (
	"flag"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	seed   = flag.Uint64("seed", 1, "fixes the faults and their order")
	faults = flag.Int("faults", 400, "how many faults to inject")
)

var api *rig.API

func TestMain(m *testing.M) {
	rig.Main(func(t rig.T) {
		api = rig.StartAPIServer(t)
		if m.Run() != 0 {
			t.Errorf("tests failed")
		}
	})
}

// It runs alone, since its containers race the guard, which has a share of the processor to itself on a real node.
func TestNothingGoesWrongUnderChaos(t *testing.T) {
	counts := OnNode(t, api, Options{Seed: *seed, Faults: *faults, Binary: rig.Binary, Trigger: "fanotify"})
	if counts != (Counts{}) {
		t.Errorf("%v", counts)
	}
}
