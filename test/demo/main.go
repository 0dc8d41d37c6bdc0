// Command demo heals two workloads in a kind cluster, and prints the times that it measured.
package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

func main() {
	rig.Main(func(t rig.T) {
		kind := rig.StartKind(t, 1)
		t.Logf("installing fusewatch")
		kind.Install(t)
		t.Logf("starting the workloads")
		scene := kind.NewScene(t, kind.Nodes[0])
		direct, staged := scene.Volume(rig.Direct), scene.Volume(rig.Staged)
		one, two := scene.Deployment(1, rig.UsingClaim(direct)), scene.Deployment(2, rig.UsingClaim(staged))
		one.AwaitWorking(nil, direct)
		two.AwaitWorking(nil, staged)

		heal("A Deployment on a FUSE volume", one, direct)
		heal("A Deployment of two on a staged FUSE volume", two, staged)
		fmt.Println()
		t.Logf("cleaning up")
	})
}

type step struct {
	at   time.Time
	what string
}

func heal(title string, w *rig.Workload, volume string) {
	old := w.AwaitWorking(nil, volume)
	holds := rig.WatchHolds(w.T, w.API, w.Node)
	died := w.Kill(w.T, w.Node, volume)
	replacements := w.AwaitWorking(old, volume)

	var deleted, ready, readable time.Time
	for i, pod := range replacements {
		deleted, ready = later(deleted, w.Pods.Get(old[i].UID).Deleted), later(ready, pod.Ready)
		readable = later(readable, w.FirstUse(volume, pod.UID))
	}
	steps := []step{
		{died, "died: the FUSE daemon is killed"},
		{noticed(w, old[0].Name), "noticed: fusewatch finds the connection dead"},
		{deleted, "deleted: every pod on it"},
		{readable, "data readable: every replacement has used the volume"},
		{ready, "Ready: every replacement"},
	}
	for _, held := range holds.All() {
		steps = append(steps, step{held, "held: the node is tainted until the volume is unstaged"})
	}
	slices.SortFunc(steps, func(a, b step) int { return a.at.Compare(b.at) })
	fmt.Printf("\n%s\n", title)
	for _, s := range steps {
		fmt.Printf("%9.1f ms  %s\n", s.at.Sub(died).Seconds()*1000, s.what)
	}
}

// noticed reads the time from the agent's log.
func noticed(w *rig.Workload, pod string) time.Time {
	for line := range strings.Lines(w.Kubectl(w.T, "-n", "fusewatch", "logs", "daemonset/fusewatch")) {
		if strings.Contains(line, pod) {
			return rig.Decode[struct{ Noticed time.Time }](w.T, []byte(line)).Noticed
		}
	}
	w.T.Fatalf("the agent's log does not mention %s", pod)
	return time.Time{}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
