package main

import (
	"fmt"
	"os"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// deaths has a way to end a connection for each cause.
var deaths = map[string]func(rig.T, *rig.Daemon){
	"killed":  func(_ rig.T, d *rig.Daemon) { d.Signal(syscall.SIGKILL) },
	"crashed": func(_ rig.T, d *rig.Daemon) { d.Signal(syscall.SIGABRT) },
	"exited":  func(_ rig.T, d *rig.Daemon) { d.Signal(syscall.SIGHUP) },
	"aborted": func(t rig.T, d *rig.Daemon) { rig.Abort(t, d.Device) },
	"oom-killed": func(t rig.T, d *rig.Daemon) {
		rig.Check(t, os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", d.PID), []byte("1000"), 0))
		rig.Check(t, os.WriteFile("/proc/sysrq-trigger", []byte("f"), 0)) // the guest's own kernel
	},
	"force-unmounted": func(t rig.T, d *rig.Daemon) {
		other := rig.TempDir(t)
		rig.Bind(t, d.Path, other)
		rig.Check(t, unix.Unmount(other, unix.MNT_FORCE))
	},
}

func eachDeathHasItsCause(t rig.T, node *rig.Node, method string) {
	watcher := watchOn(t, node, method+"/", "--triggers=ebpf", "--ebpf-attach", method)
	for cause, end := range deaths {
		if death := watchDeath(t, watcher, end); death.Trigger != "ebpf" || death.Cause != cause {
			t.Errorf("want a death through ebpf with cause %s; got %+v", cause, death)
		}
	}
}

func eachDeathGivesAHint(t rig.T, node *rig.Node) {
	watcher := watchOn(t, node, "kretprobe/", "--triggers=ebpf", "--ebpf-attach=kretprobe")
	for cause, end := range deaths {
		if death := watchDeathThrough(t, watcher, "ebpf", end); death.Cause != "unknown" {
			t.Errorf("%s: a hint cannot know the cause; got %+v", cause, death)
		}
	}
}

func fanotifySeesADeath(t rig.T, node *rig.Node) {
	watchDeathThrough(t, watchOn(t, node, "/dev/fuse", "--triggers=fanotify"), "fanotify", deaths["killed"])
}

// Before Linux 5.13 tmpfs has no file system ID, without which fanotify refuses to mark a device node.
func theScanStandsInForFanotify(t rig.T, node *rig.Node) {
	watcher := rig.StartWatcher(t, "--kubelet-dir", node.Dir, "--triggers=fanotify", "--scan-interval=200ms")
	if !regexp.MustCompile(`fanotify: .*mark the fuse device.*no such device`).MatchString(watcher.Output()) {
		t.Errorf("want fanotify to be refused with ENODEV:\n%s", watcher.Output())
	}
	if death := watchDeath(t, watcher, deaths["killed"]); death.Trigger != "scan" {
		t.Errorf("want a death through the scan; got %+v", death)
	}
}

// watchOn starts a watcher that does not scan, and whose trigger must be live on a hook with the given prefix.
func watchOn(t rig.T, node *rig.Node, hook string, flags ...string) *rig.Watcher {
	watcher := rig.StartWatcher(t, append(flags, "--kubelet-dir", node.Dir, "--scan-interval=1h")...)
	live := regexp.MustCompile(`live on ` + hook + `\S*`).FindString(watcher.Output())
	if live == "" {
		t.Fatalf("the trigger is not live on %s:\n%s", hook, watcher.Output())
	}
	t.Logf("%s", live)
	return watcher
}

// watchDeath ends a new connection, which must go from healthy straight to dead.
func watchDeath(t rig.T, watcher *rig.Watcher, end func(rig.T, *rig.Daemon)) rig.StateChange {
	daemon := rig.Serve(t, nil, rig.TempDir(t))
	watcher.AwaitState(daemon.Device, "healthy")
	end(t, daemon)
	death := watcher.AwaitState(daemon.Device, "dead")
	t.Logf("seen by %s: %s", death.Trigger, death.Detail)
	daemon.Wait()
	if changes := watcher.Changes(daemon.Device); len(changes) != 2 {
		t.Errorf("want healthy, then dead; got %+v", changes)
	}
	return death
}

// watchDeathThrough is for a trigger that only asks for a look at fusectl. The look that follows a change
// of mounts can find a death first, which then counts as the scan's, so this tries again with a new connection.
func watchDeathThrough(t rig.T, watcher *rig.Watcher, trigger string, end func(rig.T, *rig.Daemon)) (death rig.StateChange) {
	rig.Eventually(t, "a death that "+trigger+" reports", func() bool {
		death = watchDeath(t, watcher, end)
		return death.Trigger == trigger
	})
	return death
}
