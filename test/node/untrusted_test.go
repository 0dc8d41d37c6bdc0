//go:build rig

package node

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// confined is a container that has only the folder "sub" of a host mount, at /above/data.
type confined struct {
	*scene
	daemon    *rig.Daemon
	container *rig.Process
	user      *rig.User
	root      string
	agent     *rig.Agent
}

func newConfined(t *testing.T) *confined {
	c := &confined{scene: newScene(t), daemon: rig.Serve(t, nil, rig.TempDir(t))}
	rig.Write(t, c.daemon.Source+"/outside/secret", "")
	c.user = &rig.User{Pod: c.Pod(rig.Unowned, rig.With(rig.HostPath(c.daemon.Path+"/sub"), rig.At("/above/data")))}
	c.container = c.StartContainer(c.user.Pod, c.daemon.Path+"/sub", "/above/data")
	c.root = fmt.Sprint("/proc/", c.container.PID, "/root")
	c.agent = c.start(neverScan, c.configFlag("repair: first"))
	c.agent.AwaitConnections(1, "healthy")
	return c
}

func (c *confined) restartDaemon() {
	c.t.Helper()
	source := c.daemon.Source
	c.daemon.Kill()
	rig.Check(c.t, unix.Unmount(c.daemon.Path, unix.MNT_DETACH))
	c.daemon = rig.Serve(c.t, []string{"-source", source}, c.daemon.Path)
	c.daemon.Source = source
}

// fuseMountOf fails unless a process has exactly one.
func fuseMountOf(t *testing.T, process *rig.Process) *mountinfo.Info {
	t.Helper()
	table := strings.NewReader(rig.Read(t, fmt.Sprint("/proc/", process.PID, "/mountinfo")))
	all, err := mountinfo.GetMountsFromReader(table, mountinfo.FSTypeFilter(rig.FixtureType))
	if rig.Check(t, err); len(all) != 1 {
		t.Fatalf("the container has %d FUSE mounts", len(all))
	}
	return all[0]
}

// awaitSwap waits until the container has the present daemon's mount and no other.
func (c *confined) awaitSwap() {
	c.t.Helper()
	rig.Eventually(c.t, "the swap", func() bool {
		table := rig.Read(c.t, fmt.Sprint("/proc/", c.container.PID, "/mountinfo"))
		return strings.Count(table, rig.FixtureType) == 1 && strings.Contains(table, " "+c.daemon.Device+" ")
	})
}

func exchange(a, b string) {
	_ = unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
}

func TestASubPathThatHasBecomeALinkIsNotFollowed(t *testing.T) {
	for name, target := range map[string]string{"within the volume": "outside", "to the host": "/etc", "upwards": ".."} {
		t.Run(name, func(t *testing.T) {
			c := newConfined(t)
			dead := c.daemon.Device
			rig.Check(t, os.Symlink(target, c.daemon.Source+"/link"))
			exchange(c.daemon.Source+"/link", c.daemon.Source+"/sub")
			c.restartDaemon()
			c.warned(c.user.UID, "FuseRepairFailed", "following no link")
			if m := fuseMountOf(t, c.container); fmt.Sprint(m.Major, ":", m.Minor) != dead {
				t.Errorf("the container has got %+v", m)
			}
		})
	}
}

func TestASubPathThatKeepsChangingRevealsNothing(t *testing.T) {
	c := newConfined(t)
	source := c.daemon.Source
	rig.Check(t, os.Symlink("outside", source+"/link"))
	for range 2 {
		attempts := func() float64 { return c.agent.Metric("fusewatch_repair_steps_total", "reattach") }
		before := attempts()
		stop := rig.Flood(t, func() { exchange(source+"/link", source+"/sub"); exchange(source+"/link", source+"/sub") })
		c.restartDaemon()
		rig.Eventually(t, "a swap or a refusal", func() bool { return attempts() > before })
		stop()
		c.awaitSwap()
		if root := fuseMountOf(t, c.container).Root; !strings.HasPrefix(root, "/sub") || rig.Exists(c.root+"/above/data/secret") {
			t.Fatalf("the container has %s", root)
		}
	}
}

func TestAMountPointThatKeepsMovingSteersNoMount(t *testing.T) {
	c := newConfined(t)
	rig.Check(t, os.MkdirAll(c.root+"/elsewhere/data", 0o755))
	rig.Check(t, os.Symlink("elsewhere", c.root+"/link"))
	for range 10 {
		stop := rig.Flood(t, func() { exchange(c.root+"/link", c.root+"/above"); exchange(c.root+"/link", c.root+"/above") })
		c.restartDaemon()
		c.awaitSwap()
		stop()
		if m := fuseMountOf(t, c.container); m.Mountpoint != "/above/data" || m.Root != "/sub" {
			t.Fatalf("the container has %+v", m)
		}
	}
}

// There the kernel would let the process take "ro" off the new mount.
func TestNothingIsMountedInAUserNamespace(t *testing.T) {
	c := newConfined(t)
	dead := c.daemon.Device
	nested := c.Enter(c.user.Pod, c.container, "exec /busybox unshare --user --mount /busybox sh -c 'echo ready; exec /busybox sleep 9999'")
	c.restartDaemon()
	c.AwaitEvent(t, c.Namespace, c.user.UID, "FusePodSpared", "a mount in a user namespace")
	c.awaitSwap()
	if m := fuseMountOf(t, nested); fmt.Sprint(m.Major, ":", m.Minor) != dead {
		t.Errorf("the user namespace has got %+v", m)
	}
}

func TestAMountThatAContainerHasMadeInTheVolumeIsNotHidden(t *testing.T) {
	c := newConfined(t)
	rig.Check(t, os.Mkdir(c.daemon.Source+"/sub/inner", 0o755))
	c.Enter(c.user.Pod, c.container, "/busybox mount -t tmpfs none /above/data/inner; echo ready")
	c.restartDaemon()
	c.warned(c.user.UID, "FuseRepairFailed", `would hide the mount at "/above/data/inner"`)
}

// /proc then shows neither the process's mounts nor its files under its own ID.
func TestAProcessWhoseFirstThreadHasEndedIsNotOverlooked(t *testing.T) {
	c := newConfined(t)
	rig.Run(t, "cp", rig.Cache("bin", "fixture"), c.root)
	headless := c.Enter(c.user.Pod, c.container, "cd /above/data; echo ready; exec /fixture headless")
	rig.Eventually(t, "the first thread to end", func() bool {
		return strings.Contains(rig.Read(t, fmt.Sprint("/proc/", headless.PID, "/status")), "zombie")
	})
	c.restartDaemon()
	c.AwaitEvent(t, c.Namespace, c.user.UID, "FusePodSpared", "its working directory")
	headless.Kill()
	c.AwaitEvent(t, c.Namespace, c.user.UID, "FuseRepairedInPlace")
}
