//go:build rig

package node

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func signalHelpers(agent *rig.Agent, signal syscall.Signal) {
	for _, pid := range rig.MountHelpersOf(agent.PID) {
		_ = syscall.Kill(pid, signal)
	}
}

// wantLatecomerProtected publishes the volume for another pod, whatever is at its staging path.
func (s *scene) wantLatecomerProtected(v *rig.Volume) {
	s.t.Helper()
	if latecomer := v.Publish(rig.Unowned); !strings.HasPrefix(rig.TypeAt(s.t, latecomer.Target), "fuse") {
		s.awaitProtected(latecomer.Target)
	}
}

func TestAHelperThatIsKilledLeavesNoTargetWritable(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"before-NodeStageVolume", "before-NodePublishVolume"} {
		t.Run(point, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(true)
			user := v.User(rig.Unowned)
			agent := s.startRepairing()
			agent.AwaitConnections(1, "healthy")
			resume := v.KillAndStopAt(point)
			signalHelpers(agent, syscall.SIGKILL)
			s.warned(user.UID, "FuseRepairFailed", "gave no answer")
			rig.Eventually(t, "the target to have a mount, and no seal", func() bool { return rig.TypeAt(t, user.Target) != "" && !immutable(t, user.Target) })
			s.wantLatecomerProtected(v)
			resume()
			s.awaitRepaired(user)
		})
	}
}

func TestAnUnstageThatOutlivesItsHelperLeavesNothingBare(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	agent := s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	resume := v.KillAndStopAt("before-NodeUnstageVolume")
	signalHelpers(agent, syscall.SIGKILL)
	s.warned(user.UID, "FuseRepairFailed", "gave no answer")
	// While it is paused, no remount will see to the staging path.
	s.configFlag("{repair: first, dryRun: true}")
	agent.AwaitMetric(1, "fusewatch_dry_run")
	resume()
	s.warned(user.UID, "FuseMountPlugged", v.Staging)
	s.configFlag("repair: first")
	s.awaitRepaired(user)
}

func TestAnUnstageThatOutlivesItsPluginLetsNoPodWriteToTheDisk(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	v.User(rig.Unowned)
	agent := s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	v.KillAndStopAt("before-NodeUnstageVolume")
	v.Plugin.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverDown")
	// This is what a mount service does that the plugin has handed the work to.
	rig.Check(t, unix.Unmount(v.Staging, unix.MNT_DETACH))
	s.wantLatecomerProtected(v)
}

func TestNothingIsStagedAfterAnUnstageThatTheDriverHasStoppedWaitingFor(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	timeOut := s.Data + "/" + v.Name + "/.time-out"
	rig.Check(t, os.WriteFile(timeOut, []byte("yes"), 0o644))
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "NodeUnstageVolume was not answered in time")
	if calls := v.Calls(); strings.Contains(calls, "NodeStageVolume") {
		t.Errorf("the driver has had:\n%s", calls)
	}
	// The mount service gets round to it.
	rig.Check(t, unix.Unmount(v.Staging, unix.MNT_DETACH))
	s.wantLatecomerProtected(v)
	rig.Check(t, os.Remove(timeOut))
	s.awaitRepaired(user)
}

func TestADriverThatRemovesTheStagingDirectoryIsRemountedWhileAPodWaits(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true, "removes-staging")
	user := v.User(rig.Unowned)
	s.PendingPod(rig.Unowned, rig.With(rig.Claim(v.Name), rig.At("/data")))
	s.startRepairing().AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitRepaired(user)
}

// The kernel hands the driver's new mount to such a container, and does not copy "ro" from the mount that it covers.
func TestAReadOnlyContainerThatFollowsTheHostGainsNoRight(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned, rig.With(rig.HostPath("/unused"), corev1.VolumeMount{MountPath: "/unused", MountPropagation: new(corev1.MountPropagationHostToContainer)}))
	s.startRepairing().AwaitConnections(1, "healthy")
	publish := v.KillAndStopAt("before-NodePublishVolume")
	restarted := s.StartContainer(user.Pod, user.Target, "/data")
	s.Enter(user.Pod, restarted, "/busybox mkdir /proc; /busybox mount -t proc none /proc; /busybox mount -o remount,bind,ro /data; echo ready")
	answer := v.StopAt("after-NodePublishVolume")
	isReadOnly := func() bool {
		var stat unix.Statfs_t
		return unix.Statfs(fmt.Sprint("/proc/", restarted.PID, "/root/data"), &stat) == nil && stat.Type == unix.FUSE_SUPER_MAGIC && stat.Flags&unix.ST_RDONLY != 0
	}
	publish()
	rig.Eventually(t, "the new mount to be read-only before the driver has answered", isReadOnly)
	answer()
	if s.awaitRepaired(user); !isReadOnly() {
		t.Error("the container can write to the volume")
	}
}

func TestAPodPublishedJustBeforeTheDriverStagesTakesNothingAlong(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	stage := v.KillAndStopAt("before-NodeStageVolume")
	latecomer := v.Publish(rig.Unowned)
	s.awaitProtected(latecomer.Target)
	stage()
	s.awaitRepaired(user)
	rig.Eventually(t, "the latecomer's own remount", func() bool { return rig.IsFUSE(latecomer.Target) })
	rig.Eventually(t, "the latecomer's seal to go", func() bool { return !immutable(t, latecomer.Target) })
	if rig.TearDown(t, latecomer.Target); !rig.IsFUSE(v.Staging) || !user.Works() {
		t.Error("the volume's mounts have gone with the latecomer's")
	}
}

// A driver may yet mount on it, and that mount must not reach other pods.
func TestWhatAFailedRemountLeavesAtATargetHasNoPeers(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user, excluded := v.User(rig.Unowned), v.User(rig.Annotated("report"))
	s.startRepairing().AwaitConnections(1, "healthy")
	rig.Write(t, s.Data+"/"+v.Name+"/.refuse-publish", "")
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "NodePublishVolume")
	rig.Bind(t, v.Staging, user.Target)
	if rig.IsFUSE(excluded.Target) {
		t.Error("the excluded pod's target has got the mount too")
	}
}

func TestATargetThatIsUnpublishedMeanwhileIsNotPublishedAgain(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	staying, leaving := v.User(rig.Unowned), v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	stage := v.KillAndStopAt("before-NodeStageVolume")
	s.Remove(leaving.Pod)
	leaving.Container.Kill()
	rig.Check(t, unix.Unmount(leaving.Target, 0))
	stage()
	if s.awaitRepaired(staying); strings.Contains(v.Calls(), string(leaving.UID)) {
		t.Errorf("the pod that has gone was published:\n%s", v.Calls())
	}
}

func TestARunningPodsTargetThatIsUnmountedMeanwhileIsNotLeftBare(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	stage := v.KillAndStopAt("before-NodeStageVolume")
	rig.Check(t, unix.Unmount(user.Target, 0))
	rig.Write(t, s.Data+"/"+v.Name+"/.mount-nothing", "")
	stage()
	s.warned(user.UID, "FuseRepairFailed", "said OK")
	s.awaitProtected(user.Target)
	s.warned(user.UID, "FuseMountPlugged", user.Target)
}

func TestASpareHelperThatIsKilledCostsNoRepair(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user, agent := v.User(rig.Unowned), s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	rig.Eventually(t, "a spare helper", func() bool { return len(rig.MountHelpersOf(agent.PID)) == 1 })
	first := rig.MountHelpersOf(agent.PID)[0]
	signalHelpers(agent, syscall.SIGKILL)
	rig.Eventually(t, "another", func() bool {
		return slices.ContainsFunc(rig.MountHelpersOf(agent.PID), func(pid int) bool { return pid != first })
	})
	v.Kill()
	if s.awaitRepaired(user); len(s.events(user.UID, "FuseRepairFailed")) > 0 {
		t.Error("the first attempt has failed")
	}
}
