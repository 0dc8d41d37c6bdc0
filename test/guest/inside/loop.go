package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Loop devices are the whole machine's, so this runs in a guest. One shows in no mount table, and in no process's descriptors.
func aHungConnectionBehindALoopDeviceIsNotAborted(t rig.T, node *rig.Node) {
	daemon := node.Serve(node.Pod())
	rig.Check(t, os.WriteFile(daemon.Source+"/disk", make([]byte, 1<<16), 0o644))
	// After the unmount, the kernel gives the file's path as /disk. Another file has that name.
	rig.Write(t, "/disk", "other")
	rig.Run(t, "sh", "-ec", `[ -e /dev/loop-control ] || insmod /modules/loop.ko; losetup -r /dev/loop0 "$1"`, "sh", daemon.Path+"/disk")
	agent := node.StartAgent(node.Kubeconfig, "--triggers=none", "--scan-interval=200ms", "--probe-timeout=3s")
	daemon.Fault("hang")
	agent.AwaitConnections(1, "hung")
	rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
	rig.Throughout(t, 5*time.Second, "the connection stays up", func() bool { return !rig.Ended(t, daemon.Device) })
	daemon.Fault("")
	rig.Run(t, "losetup", "-d", "/dev/loop0")
}
