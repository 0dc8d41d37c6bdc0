// Command inside is what runs in a QEMU guest.
//
//	inside test API-SERVER PREFIX
//	inside soak API-SERVER SEED FAULTS
//	inside bench KILLS
package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
	"github.com/fusewatch/fusewatch/test/soak"
)

const fuseModule = "/modules/fuse.ko"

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
			opts := soak.Options{Seed: uint64(number(3)), Faults: number(4), Binary: rig.Binary, Trigger: "ebpf", Patience: rig.Patience}
			if counts := soak.OnNode(t, api, opts); counts != (soak.Counts{}) {
				t.Errorf("%+v", counts)
			}
			return
		}
		rig.Prefix = os.Args[3] + "-"
		node := rig.NewNode(t, api)
		agent := node.StartAgent(node.Kubeconfig, "--triggers=ebpf", "--scan-interval=1h")
		onlyEBPFDeletesTheRightPod(t, node, agent)
		anOverflowIsMadeUpFor(t, node, agent)
		agent.Stop()
		for _, method := range []string{"fentry", "kprobe"} {
			eachDeathHasItsCause(t, node.Dir, method)
		}
	})
}

func onlyEBPFDeletesTheRightPod(t rig.T, node *rig.Node, agent *rig.Agent) {
	if rig.Exists(fuseModule) {
		t.Logf("the fuse module loads after the agent has started")
		if strings.Contains(rig.Read(t, "/proc/filesystems"), "fuse") || agent.Metric("fusewatch_trigger_live") != 0 {
			t.Fatalf("the module is loaded, or the trigger live, too soon")
		}
		rig.Run(t, "insmod", fuseModule)
	}
	t.Logf("eBPF alone deletes the right pod")
	pod, bystander := node.Pod(), node.Pod()
	daemon := node.Serve(pod)
	node.Serve(bystander)
	agent.AwaitMetric(1, "fusewatch_trigger_live", "ebpf")
	agent.AwaitConnections(2, "healthy")
	daemon.Kill()
	node.AwaitEvent(t, node.Namespace, pod.UID, "FusePodDeleted", `"fixture" was killed by signal 9`, "seen by ebpf")
	if !node.Deleted(pod) || node.Deleted(bystander) {
		t.Errorf("the wrong pod was deleted")
	}
}

// The number lost also shows that each death sends one event, and an ordinary unmount none.
func anOverflowIsMadeUpFor(t rig.T, node *rig.Node, agent *rig.Agent) {
	t.Logf("an overflow of the ring is made up for")
	const extra = 100
	pod := node.Pod()
	daemon := node.Serve(pod)
	agent.AwaitConnections(2, "healthy")
	agent.Pause()
	rig.FillRing(t, extra)
	daemon.Kill()
	agent.Signal(syscall.SIGCONT)
	node.AwaitDeleted(pod)
	agent.AwaitMetric(extra+1, "fusewatch_lost_events_total")
}

func eachDeathHasItsCause(t rig.T, dir, method string) {
	watcher := rig.StartWatcher(t, "--kubelet-dir", dir, "--triggers=ebpf", "--scan-interval=1h", "--ebpf-attach", method)
	defer watcher.Stop()
	if !strings.Contains(watcher.Output(), "live on "+method+"/") {
		t.Fatalf("%s did not attach:\n%s", method, watcher.Output())
	}
	for cause, end := range map[string]func(*rig.Daemon){
		"killed":  func(d *rig.Daemon) { d.Signal(syscall.SIGKILL) },
		"crashed": func(d *rig.Daemon) { d.Signal(syscall.SIGABRT) },
		"exited":  func(d *rig.Daemon) { d.Signal(syscall.SIGHUP) },
		"aborted": func(d *rig.Daemon) { rig.Abort(t, d.Device) },
		"oom-killed": func(d *rig.Daemon) {
			rig.Check(t, os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", d.PID), []byte("1000"), 0))
			rig.Check(t, os.WriteFile("/proc/sysrq-trigger", []byte("f"), 0)) // the guest's own kernel
		},
		"force-unmounted": func(d *rig.Daemon) {
			other := rig.TempDir(t)
			rig.Bind(t, d.Path, other)
			rig.Check(t, unix.Unmount(other, unix.MNT_FORCE))
		},
	} {
		daemon := rig.Serve(t, nil, rig.TempDir(t))
		watcher.AwaitState(daemon.Device, "healthy")
		end(daemon)
		death := watcher.AwaitState(daemon.Device, "dead")
		t.Logf("%s, %s: %s", method, cause, death.Detail)
		daemon.Wait()
		if changes := watcher.Changes(daemon.Device); death.Trigger != "ebpf" || death.Cause != cause || len(changes) != 2 {
			t.Errorf("want healthy, then dead through ebpf with cause %s; got %+v", cause, changes)
		}
	}
}
