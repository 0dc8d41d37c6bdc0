// Command demo heals four workloads in a kind cluster, and prints the times that it measured.
package main

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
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
		direct, staged, counted := scene.Volume(rig.Direct), scene.Volume(rig.Staged), scene.Volume(rig.Direct)
		one, two := scene.Deployment(1, rig.UsingClaim(direct)), scene.Deployment(2, rig.UsingClaim(staged))
		counter := scene.BarePod(rig.UsingClaim(counted), rig.Flags("-pause", "10ms"))
		counter.AwaitWorking(nil, counted)
		one.AwaitWorking(nil, direct)
		two.AwaitWorking(nil, staged)

		heal("A Deployment on a FUSE volume", one, direct)
		heal("A Deployment of two on a staged FUSE volume", two, staged)
		repair("A bare pod that counts in memory, repaired in place", counter, counted)
		guard("A pod whose mount vanishes while its driver is down, kept from the node's disk", scene)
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
		{logged(w, old[0].Name).Noticed, "noticed: fusewatch finds the connection dead"},
		{deleted, "deleted: every pod on it"},
		{readable, "data readable: every replacement has used the volume"},
		{ready, "Ready: every replacement"},
	}
	for _, held := range holds.All() {
		steps = append(steps, step{held, "held: the node is tainted until the volume is unstaged"})
	}
	printSteps(title, died, steps)
}

func repair(title string, w *rig.Workload, volume string) {
	pod := w.AwaitWorking(nil, volume)[0]
	before := awaitCount(w, pod, volume)
	// The pod creates this file again at its first success. With the daemon stopped, there is none before the kill.
	daemon := w.Daemons(w.T, w.Node, volume)
	w.Signal(w.T, w.Node, syscall.SIGSTOP, daemon)
	w.Touch(volume+"/"+string(pod.UID)+".ok", "")
	died := w.Signal(w.T, w.Node, syscall.SIGKILL, daemon)
	w.AwaitEvent(w.T, w.Namespace, pod.UID, "FuseRepairedInPlace")
	after, restarts := awaitCount(w, pod, volume), w.AwaitWorking(nil, volume)[0].Status.ContainerStatuses[0].RestartCount
	if after <= before || restarts > 0 {
		w.T.Fatalf("the count went from %d to %d, with %d restarts", before, after, restarts)
	}
	printSteps(title, died, []step{
		{died, fmt.Sprintf("died: the FUSE daemon is killed, with the count past %d", before)},
		{logged(w, pod.Name).Noticed, "noticed: fusewatch finds the connection dead"},
		{w.FirstUse(volume, pod.UID), fmt.Sprintf("data readable: by the same process, which has since counted on to %d", after)},
	})
}

func guard(title string, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.BarePod(rig.UsingClaim(volume), rig.With(rig.HostPath("/fixture"), rig.At("/fixture")), rig.Flags("-crash", "-witness", "/fixture/wrote-to-disk"))
	pod := w.AwaitWorking(nil, volume)[0]
	target := "/var/lib/kubelet/pods/" + string(pod.UID) + "/volumes/kubernetes.io~csi/" + volume + "/mount"
	steps := []step{{time.Now(), "unmounted: the target is a bare directory, and the driver goes down"}}
	s.Exec(s.T, s.Node, "umount -l "+target)
	restore := s.CrashPlugins(rig.Direct)
	s.AwaitEvent(s.T, s.Namespace, pod.UID, "FuseMountPlugged")
	steps = append(steps, step{logged(w, "FuseMountPlugged").Time, "plugged: no container can start on the directory, which was sealed until now"})
	rig.Eventually(s.T, "the container to fail", func() bool { return s.Pods.Get(pod.UID).Status.ContainerStatuses[0].RestartCount > 0 })
	steps = append(steps, step{time.Now(), "refused: kubelet has restarted the container in vain; the driver may now come back"})
	restore()
	s.AwaitStillWorking(pod, volume)
	if rig.Exists(s.Shared + "/wrote-to-disk") {
		s.T.Fatalf("the container wrote to the node's disk")
	}
	printSteps(title, steps[0].at, append(steps, step{s.FirstUse(volume, pod.UID), "data readable: after kubelet's back-off, and nothing was written to the node's disk"}))
}

// awaitCount allows for the moment in which the pod has emptied its file.
func awaitCount(w *rig.Workload, pod rig.PodHistory, volume string) (count int) {
	rig.Eventually(w.T, "the count", func() bool {
		count = w.Count(volume, pod.UID)
		return count > 0
	})
	return count
}

func printSteps(title string, died time.Time, steps []step) {
	slices.SortFunc(steps, func(a, b step) int { return a.at.Compare(b.at) })
	fmt.Printf("\n%s\n", title)
	for _, s := range steps {
		fmt.Printf("%9.1f ms  %s\n", s.at.Sub(died).Seconds()*1000, s.what)
	}
}

type logLine struct{ Time, Noticed time.Time }

// logged returns the first line of the agent's log that has a text.
func logged(w *rig.Workload, text string) *logLine {
	for line := range strings.Lines(w.Kubectl(w.T, "-n", "fusewatch", "logs", "daemonset/fusewatch")) {
		if strings.Contains(line, text) {
			return rig.Decode[logLine](w.T, []byte(line))
		}
	}
	w.T.Fatalf("the agent's log does not mention %s", text)
	return nil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
