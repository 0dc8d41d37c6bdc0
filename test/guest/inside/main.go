// Command inside is what runs in a QEMU guest.
//
//	inside test API-SERVER PREFIX SCENARIO...
//	inside soak API-SERVER SEED FAULTS
//	inside bench KILLS
package main

import (
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
	"github.com/fusewatch/fusewatch/test/soak"
)

// Each scenario gets a node of its own.
var scenarios = map[string]func(rig.T, *rig.Node){
	"heal":                ebpfHeals,
	"heal-and-overflow":   ebpfHealsAndOverflows,
	"heal-by-hint":        aHintHeals,
	"causes-by-fentry":    func(t rig.T, node *rig.Node) { eachDeathHasItsCause(t, node, "fentry") },
	"causes-by-kprobe":    func(t rig.T, node *rig.Node) { eachDeathHasItsCause(t, node, "kprobe") },
	"deaths-by-hint":      eachDeathGivesAHint,
	"fanotify":            fanotifySeesADeath,
	"no-fanotify":         theScanStandsInForFanotify,
	"request-timeout":     aRequestTimeoutEndsInAHeal,
	"repair":              aPodIsRepaired,
	"repair-on-top":       aPodIsRepairedOnTop,
	"invalidated-subpath": anInvalidatedSubPathIsDeclined,
	"no-repair":           aRepairIsDeclined,
	"loop":                aHungConnectionBehindALoopDeviceIsNotAborted,
	"old-autofs-root":     aPodWithAnOldAutofsRootIsTold,
	"btrfs":               aPodIsRepairedOnBtrfs,
	"unblock-on-top":      aDaemonIsUnblockedOnTop,
	"autofs":              anIdleAutomountExpires,
	"daemon":              aHungDaemonIsNamed,
}

func main() {
	rig.Main(func(t rig.T) {
		number := func(i int) int {
			n, err := strconv.Atoi(os.Args[i])
			rig.Check(t, err)
			return n
		}
		if os.Args[1] == "bench" {
			fmt.Println("result", rig.KillToVerdict(t, "ebpf", number(2)))
			return
		}
		api := rig.Connect(t, rig.WriteKubeconfig(t, os.Args[2], ""))
		if os.Args[1] == "soak" {
			opts := soak.Options{Seed: uint64(number(3)), Faults: number(4), Binary: rig.Binary, Trigger: "ebpf", NoContainers: true}
			if counts := soak.OnNode(t, api, opts); counts != (soak.Counts{}) {
				t.Errorf("%v", counts)
			}
			return
		}
		rig.Prefix = os.Args[3] + "-"
		for _, name := range os.Args[4:] {
			if scenarios[name] == nil {
				t.Fatalf("there is no scenario %q", name)
			}
			started := time.Now()
			rig.Scope(t, func(t rig.T) { scenarios[name](t, rig.NewNode(t, api)) })
			t.Logf("%s passed in %v", name, time.Since(started).Round(time.Second))
		}
	})
}
