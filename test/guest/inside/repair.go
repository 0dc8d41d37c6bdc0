package main

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// repairScene has two bare pods. One has the whole volume, read-only. The other has kubelet's bind of a subPath.
type repairScene struct {
	t           rig.T
	node        *rig.Node
	volume      *rig.Volume
	whole, part *rig.User
	bind        string
}

func newRepairScene(t rig.T, node *rig.Node) *repairScene {
	if !rig.Exists("/sys/fs/cgroup/cgroup.procs") {
		rig.Check(t, unix.Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, ""))
	}
	s := &repairScene{t: t, node: node, volume: node.StartVolume(false)}
	s.whole, s.part = s.volume.Publish(rig.Unowned), s.volume.Publish(rig.Unowned)
	s.bind = fmt.Sprintf("%s/pods/%s/volume-subpaths/%s/app/0", node.Dir, s.part.UID, s.volume.Name)
	rig.Bind(t, s.part.Target+"/sub", s.bind)
	s.startContainer(s.whole, s.whole.Target, "ro")
	s.startContainer(s.part, s.bind, "rw")
	rig.Write(t, node.Dir+"/config.yaml", "repair: first")
	node.StartAgent(node.Kubeconfig, "--triggers=none", "--scan-interval=500ms", "--config", node.Dir+"/config.yaml").AwaitConnections(2, "healthy")
	return s
}

// A guest's root is its initramfs, from which there is no pivoting. So the container's own is moved on top, as runc's --no-pivot does.
func (s *repairScene) startContainer(user *rig.User, from, mode string) {
	const script = `mkdir -p /image; mount -t tmpfs tmpfs /image; cd /image; mkdir data; cp /bin/busybox .
mount --bind "$1" data; mount -o remount,bind,"$2" /image/data
for path in $(grep /pods/ /proc/mounts | cut -d' ' -f2); do umount -l $path; done
mount --move . /; exec chroot . /busybox sh -c 'echo ready; exec /busybox sleep 9999'`
	user.Container = rig.Start(s.t, "unshare", "--mount", "--propagation", "private", "sh", "-ec", rig.JoinPod(user.Pod)+script, "sh", from, mode)
	user.Container.Await("ready")
}

// killAgain kills the daemon that the plugin has started for a pod.
func (s *repairScene) killAgain(user *rig.User) {
	rig.Check(s.t, unix.Kill(rig.FindProcess(s.t, fmt.Sprintf("fixture fs -source %s/%s %s", s.node.Data, s.volume.Name, user.Target)), unix.SIGKILL))
	rig.Eventually(s.t, "the death", func() bool { return strings.Count(s.volume.Calls(), user.Target) > 1 })
}

// repairTwice wants no more than some mounts at the container's path, however often the daemon dies.
func (s *repairScene) repairTwice(depth int) {
	t := s.t
	s.volume.Kill()
	for _, user := range []*rig.User{s.whole, s.part} {
		s.node.AwaitEvent(t, s.node.Namespace, user.UID, "FuseRepairedInPlace")
	}
	if !s.whole.Works() || !s.part.Works() || !rig.IsFUSE(s.bind) {
		t.Errorf("a container or kubelet's bind has no live mount")
	}
	s.killAgain(s.whole)
	rig.Eventually(t, "the second repair", s.whole.Works)
	table := rig.Read(t, fmt.Sprint("/proc/", s.whole.Container.PID, "/mountinfo"))
	if strings.Count(table, " /data ro,") != depth || strings.Count(table, " /data ") != depth {
		t.Errorf("want %d read-only mounts at /data:\n%s", depth, table)
	}
}

func aPodIsRepaired(t rig.T, node *rig.Node) { newRepairScene(t, node).repairTwice(1) }

// aPodIsRepairedOnTop is for kernels that cannot mount beneath.
func aPodIsRepairedOnTop(t rig.T, node *rig.Node) { newRepairScene(t, node).repairTwice(2) }

func anInvalidatedSubPathIsDeclined(t rig.T, node *rig.Node) {
	s := newRepairScene(t, node)
	// The look-up goes through a descriptor, since the agent may have replaced the host's mount by then.
	dead, err := os.Open(s.part.Target)
	rig.Check(t, err)
	defer dead.Close()
	resume := s.volume.KillAndStopAt("before-NodePublishVolume")
	_ = unix.Faccessat(int(dead.Fd()), "sub", unix.F_OK, 0)
	resume()
	node.AwaitEvent(t, node.Namespace, s.part.UID, "FusePodSpared", "needs Linux 6.5")
}

func aRepairIsDeclined(t rig.T, node *rig.Node) {
	s := newRepairScene(t, node)
	s.volume.Kill()
	node.AwaitEvent(t, node.Namespace, s.whole.UID, "FusePodSpared", "needs Linux 5.12")
	if calls := s.volume.Calls(); calls != "" {
		t.Errorf("the driver was called:\n%s", calls)
	}
}
