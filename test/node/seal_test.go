//go:build rig

package node

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

func immutable(t *testing.T, target string) bool {
	t.Helper()
	_, _, err := rig.Try("", "unshare", "--mount", "sh", "-ec", `umount -l "$1" || true; touch "$1"`, "sh", target)
	return err != nil
}

func TestAPodThatWaitsForTheVolumeCannotWriteToWhatAKilledAgentHasLeft(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.PendingPod(rig.With(rig.Claim(v.Name), rig.At("/data")))
	agent := s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	resume := v.KillAndStopAt("before-NodeStageVolume")
	agent.Pause()
	signalHelpers(agent, syscall.SIGKILL)
	agent.Kill()
	if rig.TypeAt(t, v.Staging) != "" || os.Mkdir(v.Staging+"/stray", 0o755) == nil {
		t.Fatal("the staging directory is not bare, or a pod could write to it")
	}
	resume()
	s.startRepairing()
	s.awaitRepaired(user)
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, v.Staging) })
}

func TestASealOutlastsAProcessThatIsInTheBareDirectory(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	resume := v.KillAndStopAt("before-NodePublishVolume")
	restarted := s.StartContainer(user.Pod, user.Target, "/data")
	inside := s.Enter(user.Pod, restarted, "cd /data; echo ready; exec /busybox sleep 9999")
	resume()
	s.spared(user.Pod, "NoOwner", "its working directory")
	if os.Mkdir(fmt.Sprint("/proc/", inside.PID, "/cwd/stray"), 0o755) == nil || !rig.IsFUSE(fmt.Sprint("/proc/", restarted.PID, "/root/data")) {
		t.Error("the container can write to the node's disk, or has no live mount")
	}
	inside.Kill()
	s.awaitRepaired(user)
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
}

// The second remount has nothing to do with the excluded pod, but finds the seal that the first has left for it.
func TestAStagingSealOutlastsAProcessOfAPodThatIsNotRemounted(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	agent := s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	stage := v.KillAndStopAt("before-NodeStageVolume")
	signalHelpers(agent, syscall.SIGSTOP)
	excluded := v.User(rig.Annotated("report"))
	inside := s.Enter(excluded.Pod, excluded.Container, "cd /data; echo ready; exec /busybox sleep 9999")
	signalHelpers(agent, syscall.SIGCONT)
	rig.Eventually(t, "the seal", func() bool { return immutable(t, v.Staging) })
	stage()
	s.awaitRepaired(user)

	rig.Abort(t, rig.DeviceAt(t, v.Staging))
	rig.Eventually(t, "the second repair", user.Works)
	if err := os.Mkdir(fmt.Sprint("/proc/", inside.PID, "/cwd/stray"), 0o755); !errors.Is(err, unix.EPERM) {
		t.Fatalf("the excluded pod's write to the node's disk gave %v, want EPERM", err)
	}
	inside.Kill()
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, v.Staging) })
}

func TestAContainerWhoseStartOutlastsARemountCannotWriteToTheDisk(t *testing.T) {
	for _, step := range []rig.RuntimeStep{rig.Copied, rig.Mounted, rig.Pivoted} {
		t.Run(string(step), func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			user := v.User(rig.Unowned)
			s.startRepairing().AwaitConnections(1, "healthy")
			resume := v.KillAndStopAt("before-NodePublishVolume")
			finish := rig.BeginCrunContainer(t, user.Pod, user.Target, "/data", step)
			resume()
			rig.Eventually(t, "the running container to work", user.Works)
			data := fmt.Sprint("/proc/", finish().PID, "/root/data")
			if !immutable(t, user.Target) && !rig.IsFUSE(data) {
				t.Fatal("the seal has gone, and the new container has the bare directory")
			}
			rig.Eventually(t, "the new container to get the mount", func() bool { return rig.IsFUSE(data) })
			rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
		})
	}
}

func TestAnImmutableFlagThatIsNoSealStays(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	dir, err := os.Open(user.Target)
	rig.Check(t, err)
	const immutableFlag = 0x10
	rig.Check(t, unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, immutableFlag))
	t.Cleanup(func() { _, _ = unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, 0), dir.Close() })
	v.Kill()
	s.startRepairing()
	if s.awaitRepaired(user); !immutable(t, user.Target) {
		t.Error("the agent has taken another's flag off")
	}
}

// A seal would not keep a container from changing them.
func TestADirectoryThatHasFilesIsNotBared(t *testing.T) {
	for name, staged := range map[string]bool{"a target": false, "a staging directory": true} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(staged)
			user := v.User(rig.Unowned)
			path := cmp.Or(v.Staging, user.Target)
			rig.Run(t, "unshare", "--mount", "sh", "-ec", `umount -l "$1"; touch "$1/stray"`, "sh", path)
			dead := rig.DeviceAt(t, path)
			s.startRepairing().AwaitConnections(1, "healthy")
			v.Kill()
			s.warned(user.UID, "FuseRepairFailed", `such as "stray"`)
			if wantNoCall(t, v); rig.DeviceAt(t, path) != dead {
				t.Error("the dead mount has gone")
			}
		})
	}
}
