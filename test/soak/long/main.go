// Command long is the parts of "make soak" that need a guest or a cluster.
package main

import (
	"flag"
	"fmt"

	"github.com/fusewatch/fusewatch/test/rig"
	"github.com/fusewatch/fusewatch/test/soak"
)

func main() {
	seed := flag.Uint64("seed", 1, "fixes the faults and their order")
	faults := flag.Int("faults", 500, "how many faults to inject")
	guest := flag.Bool("guest", false, "run on eBPF in a QEMU guest, not in kind")
	flag.Parse()
	rig.Main(func(t rig.T) {
		if *guest {
			fmt.Println(rig.RunInGuest(t, "6.12", "soak", rig.APIForGuests(t), fmt.Sprint(*seed), fmt.Sprint(*faults)))
			return
		}
		if counts := soak.InKind(t, *seed, *faults); counts != (soak.Counts{}) {
			t.Errorf("%v", counts)
		}
	})
}
