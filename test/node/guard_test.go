//go:build rig

package node

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// guardTime is generous. What the guard takes is measured by the benchmarks.
const guardTime = 5 * time.Second

// sandbox gives a pod a process, as it has from before its first container until after its last.
func (s *scene) sandbox(pod *corev1.Pod) *rig.Process {
	s.t.Helper()
	return s.StartContainer(pod, rig.TempDir(s.t), "/sandbox")
}

// awaitProtected waits until a container that started on a target could not write.
func (s *scene) awaitProtected(target string) {
	s.t.Helper()
	rig.Within(s.t, guardTime, "the guard", func() bool {
		return rig.TypeAt(s.t, target) == rig.PlugType || rig.TypeAt(s.t, target) == "" && immutable(s.t, target)
	})
}

func TestATargetWhoseMountVanishesIsSealedAndThenPlugged(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.start(neverScan, s.noRepair()).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	v.Kill()
	s.awaitProtected(user.Target)
	s.warned(user.UID, "FuseMountPlugged", user.Target)
	s.wantMount(user.Target, rig.PlugType)
	s.spared(user.Pod, "NoOwner")

	user.Container.Kill()
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
	s.finish(user.Pod, user.Target)
}

func TestADriverMayMountOnASealedTarget(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.Unowned)
	first := s.Serve(pod)
	s.sandbox(pod)
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	second := rig.Serve(t, nil, rig.TempDir(t))
	rig.Check(t, unix.Unmount(first.Path, 0))
	s.awaitProtected(first.Path)
	rig.Bind(t, second.Path, first.Path)
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, first.Path) })
	if s.settle(); !rig.IsFUSE(first.Path) {
		t.Error("the driver's mount does not work")
	}
	s.untouched(pod)
}

func TestABindOfABareStagingDirectoryIsPlugged(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*staged){
		"while a user is in the way": func(v *staged) {
			v.user(rig.Unowned)
			v.start(neverScan).AwaitConnections(1, "healthy")
		},
		"while the node awaits its turn": func(v *staged) {
			other, fleet := alone(v.t), rig.NewFleet(v.t, api, 2)
			other.taintUntil(time.Now().Add(2 * time.Minute))
			giveTurn(v.t, fleet, other.Name, time.Now())
			v.start(neverScan, fleet.Flag()).AwaitConnections(1, "healthy")
		},
		"while the driver's own repair is pending": func(v *staged) {
			v.start(neverScan, v.configFlag("driverSettings: {"+rig.Staged+": {wait: 10m, remount: false}}")).AwaitConnections(1, "healthy")
		},
		"while the API server is away": func(v *staged) {
			v.start(neverScan).AwaitConnections(1, "healthy")
			v.proxy.Down()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(1)
			start(v)
			v.leaveBare()
			target := v.target(v.publish(s.PendingPod(v.claim())))
			s.awaitProtected(target)
			rig.Eventually(t, "the plug", func() bool { return rig.TypeAt(t, target) == rig.PlugType })

			// The driver can still restore its own mount.
			s.wantMount(v.daemon.Path, "")
			rig.Serve(t, nil, v.daemon.Path)
			if rig.Check(t, unix.Unmount(target, 0)); !rig.IsFUSE(v.daemon.Path) || rig.TypeAt(t, target) != "" {
				t.Error("the plug had a peer, or hid a mount")
			}
		})
	}
}

func TestATargetThatIsBareBeforeItsPodStartsIsSealedOnceThePodHasAProcess(t *testing.T) {
	s := newScene(t)
	pod := s.PendingPod(rig.Unowned)
	daemon := s.Serve(pod)
	s.start(neverScan).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	rig.Throughout(t, 3*time.Second, "it could be an ordinary end", func() bool { return !immutable(t, daemon.Path) })
	s.sandbox(pod)
	s.awaitProtected(daemon.Path)
}

func TestTheGuardLeavesAlone(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config string
		option rig.PodOption
	}{
		"a dry run":          {"dryRun: true", rig.Unowned},
		"with clearing off":  {"clearDeadMounts: false", rig.Unowned},
		"an excluded driver": {"drivers: {exclude: [" + rig.Direct + "]}", rig.Unowned},
		"an excluded pod":    {"", rig.Annotated("report")},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod := s.Pod(c.option)
			daemon := s.Serve(pod)
			s.sandbox(pod)
			s.start(neverScan, s.configFlag(c.config)).AwaitConnections(1, "healthy")
			s.catchUp()
			rig.Check(t, unix.Unmount(daemon.Path, 0))
			rig.Throughout(t, guardTime, "the target is as it was", func() bool { return rig.TypeAt(t, daemon.Path) == "" && !immutable(t, daemon.Path) })
		})
	}
}

// While a block volume is formatted, its staging path and its target are bare.
func TestAVolumeThatHasNeverBeenFUSEIsLeftAloneUnderATaint(t *testing.T) {
	s := newScene(t)
	fuse := s.stage(1)
	disk := s.NewVolume(t, s.Namespace, fuse.driver, nil)
	pod := s.PendingPod(rig.With(rig.Claim(disk), rig.At("/disk")))
	staging, target := s.StagingPath(fuse.driver, disk), s.VolumePath(pod, fuse.driver, disk)
	rig.Mountpoint(t, staging)
	rig.Mountpoint(t, target)
	s.sandbox(pod)
	s.taint(deadlineIn(time.Minute))
	s.start(neverScan)
	s.settle()
	s.ignored(pod, fuse.pods[0])
	for _, path := range []string{staging, target} {
		if s.wantMount(path, ""); immutable(t, path) {
			t.Errorf("%s is sealed", path)
		}
	}
}

func TestTheAgentsOwnPlugKeepsNoSparedPodFromEnding(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.With(rig.EmptyDir(), rig.At("/scratch")))
	rig.Write(t, s.Dir+rig.EmptyDirPath(pod)+"/file", "")
	daemon, sandbox := s.Serve(pod), s.sandbox(pod)
	s.start(neverScan, s.noRepair()).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	s.spared(pod, "LocalData")
	s.wantMount(daemon.Path, rig.PlugType)
	s.overdue(pod)
	sandbox.Kill()
	s.awaitNoMount(daemon.Path)
}

func TestARemountWhoseDriverBindsTheBareStagingDirectoryLeavesTheTargetSealed(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	publish, answer := v.KillAndStopAt("before-NodePublishVolume"), v.StopAt("after-NodePublishVolume")
	rig.Check(t, unix.Unmount(v.Staging, unix.MNT_DETACH))
	publish()
	// The second removal outlasts a last write from the first stop.
	for range 2 {
		stopped := s.Data + "/" + v.Name + ".stopped"
		rig.Check(t, os.Remove(stopped))
		rig.Eventually(t, "the driver to have bound", func() bool { return rig.Exists(stopped) })
	}
	s.awaitProtected(user.Target)
	answer()
}

// kubelet publishes a running pod's volume again after its own restart, and for a driver with requiresRepublish.
func TestTheBareStagingDirectoryIsTakenOffATargetThatAwaitsItsRemount(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	resume := v.KillAndStopAt("before-NodeStageVolume")
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	rig.Bind(t, v.Staging, user.Target)
	s.awaitProtected(user.Target)
	s.wantMount(user.Target, "")
	resume()
	s.awaitRepaired(user)
}

func TestATargetIsGuardedWhileItsRemountWaitsForThePlugin(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	agent := s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	s.catchUp() // by when the agent has found the plugin
	v.Plugin.Pause()
	v.Kill()
	helper := awaitMountHelper(t, agent)
	rig.Check(t, unix.Kill(helper, unix.SIGSTOP)) // or its call would time out, which ends the job
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	s.awaitProtected(user.Target)
	v.Plugin.Signal(unix.SIGCONT)
	rig.Check(t, unix.Kill(helper, unix.SIGCONT))
	s.awaitRepaired(user)
}

func awaitMountHelper(t *testing.T, agent *rig.Agent) (pid int) {
	t.Helper()
	// A spare one has no socket.
	rig.Eventually(t, "a mount helper to call the driver", func() bool {
		for _, pid = range rig.MountHelpersOf(agent.PID) {
			if descriptors := rig.Run(t, "ls", "-l", fmt.Sprint("/proc/", pid, "/fd")); strings.Contains(descriptors, "socket:") {
				return true
			}
		}
		return false
	})
	return pid
}

func TestAFlexVolumeIsGuarded(t *testing.T) {
	s := newScene(t)
	empty, written := s.Pod(rig.Unowned), s.Pod(rig.Unowned)
	target := func(pod *corev1.Pod) string {
		return s.Dir + "/pods/" + string(pod.UID) + "/volumes/vendor~driver/data"
	}
	for _, pod := range []*corev1.Pod{empty, written} {
		rig.Serve(t, nil, target(pod))
		s.sandbox(pod)
	}
	writeBeneath(t, target(written), "mount/file")
	agent := s.start(neverScan, s.configFlag("drivers: {include: [vendor/driver]}"))
	agent.AwaitConnections(2, "healthy")
	for _, pod := range []*corev1.Pod{empty, written} {
		rig.Check(t, unix.Unmount(target(pod), 0))
		s.awaitProtected(target(pod))
		s.spared(pod, "NoOwner")
		s.wantMount(target(pod), rig.PlugType)
	}
	s.warned(written.UID, "FuseFilesSetAside")
	agent.AwaitMetric(1, "fusewatch_stranded_directories")
}

// An agent that has no list of pods, or is stopping, writes nothing else to the journal.
func TestTheNextAgentGuardsAVolumeWhoseMountOnlyTheLastOneSaw(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.Unowned)
	s.sandbox(pod)
	daemon := s.Serve(pod)
	s.proxy.Down()
	first := s.LaunchAgent(s.proxy.Kubeconfig, neverScan)
	rig.Within(t, 30*time.Second, "the journal", func() bool { return rig.Exists(s.Dir + "/fusewatch/journal.json") })
	first.Kill()
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	s.StartAgent(api.Kubeconfig, neverScan)
	s.awaitProtected(daemon.Path)
}
