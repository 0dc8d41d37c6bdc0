//go:build rig

package node

import (
	"errors"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// overdue deletes a pod with a grace period that is over in a second.
func (s *scene) overdue(pod *corev1.Pod) {
	s.t.Helper()
	s.Do(s.t, http.MethodDelete, rig.PathOf(pod)+"?gracePeriodSeconds=1", nil)
}

func TestADeadStagingMountThatOutlivesItsUsersIsCleared(t *testing.T) {
	t.Parallel()
	for name, kubelet := range map[string]func(*staged){
		"unstaging fails": func(v *staged) {
			stop := v.failToUnstage()
			v.unpublish()
			v.awaitNoMount(v.daemon.Path)
			// Until kubelet has unstaged the volume, a new pod would get the bare directory.
			rig.Throughout(v.t, 10*time.Second, "the node is held", v.held)
			stop()
			rig.TearDown(v.t, v.daemon.Path)
			v.awaitRelease()
		},
		"unstaging says OK, and kubelet is done with the volume": func(v *staged) {
			rig.TearDown(v.t, v.target(v.pods[0]))
			rig.Read(v.t, v.record()) // kubelet's one attempt
			v.Remove(v.pods[0])
			v.awaitNoMount(v.daemon.Path)
			rig.Within(v.t, 20*time.Second, "the taint to go", v.released)
			// Not even a pause plugs it, since kubelet's next stage would fail.
			v.configFlag("dryRun: true")
			rig.Throughout(v.t, 3*time.Second, "the staging path is bare", func() bool { return rig.TypeAt(v.t, v.daemon.Path) == "" })
			v.configFlag("")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v, wantHolds := s.stage(1), s.countHolds()
			old := v.pods[0]
			agent := s.start(neverScan, s.configFlag(""))
			v.beginHold()
			kubelet(v)
			s.AwaitEvent(t, s.Namespace, ownerOf(old), "FuseMountCleared")

			v.mount()
			replacement := v.user(siblingOf(old))
			s.AwaitEvent(t, s.Namespace, ownerOf(old), "FuseHealed")
			s.settle()
			s.ignored(replacement)
			s.wantMount(v.daemon.Path, rig.FixtureType)
			wantHolds(1)
			agent.AwaitMetric(1, "fusewatch_mount_actions_total", "cleared")
			agent.AwaitMetric(0, "fusewatch_mount_actions_total", "plugged")
			agent.AwaitMetric(0, "fusewatch_restage_failures_total")
		})
	}
}

// A busy kubelet leaves every pod of a full node so.
func TestAClearForAPodThatTheAgentHasDeletedCostsNoEvent(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	daemon := s.Serve(pod)
	agent := s.start(neverScan, s.configFlag("repair: never"))
	daemon.Kill()
	s.AwaitDeleted(pod)
	s.MarkStopped(pod)
	agent.AwaitMetric(1, "fusewatch_mount_actions_total", "cleared")
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodDeleted")
	s.settle()
	s.wantEvents(pod, 1)
}

// A driver's repair on top of the staging path has died too.
func TestTwoDeadStagingMountsAreClearedInOneHold(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stage(1), s.countHolds()
	v.daemon.Kill()
	onTop := rig.Serve(t, nil, rig.TempDir(t))
	rig.Check(t, unix.Mount("", v.daemon.Path, "", unix.MS_PRIVATE, ""))
	rig.Bind(t, onTop.Path, v.daemon.Path)
	onTop.Kill()
	agent := s.start(neverScan)
	v.awaitHold()
	stop := v.failToUnstage()
	v.unpublish()
	agent.AwaitMetric(2, "fusewatch_mount_actions_total", "cleared")
	v.wantMount(v.daemon.Path, "")
	stop()
	rig.TearDown(t, v.daemon.Path)
	s.awaitRelease()
	wantHolds(1)
}

func TestADeadStagingMountWithNoUserIsClearedDuringAHold(t *testing.T) {
	s := newScene(t)
	v := s.stage(0)
	s.start(neverScan)
	v.daemon.Kill()
	v.failToUnstage()
	s.awaitNoMount(v.daemon.Path)
	if !s.held() {
		t.Error("the staging path is bare, and the node is not held")
	}
	s.awaitNodeEvent("FuseMountCleared")
	v.unstage()
	s.awaitRelease()
}

func TestATerminatingPodsDeadMountIsCleared(t *testing.T) {
	t.Parallel()
	target := func(s *scene, pod *corev1.Pod) string { return s.VolumePath(pod, rig.Direct, "data") }
	inEmptyDir := func(s *scene, pod *corev1.Pod) string {
		return s.Dir + "/pods/" + string(pod.UID) + "/volumes/kubernetes.io~empty-dir/scratch/remote"
	}
	stopped := func(s *scene, pod *corev1.Pod) {
		s.Do(s.t, http.MethodDelete, rig.PathOf(pod)+"?gracePeriodSeconds=600", nil)
		s.MarkStopped(pod)
	}
	for name, c := range map[string]struct {
		path func(*scene, *corev1.Pod) string
		end  func(*scene, *corev1.Pod)
	}{
		"its containers have stopped":  {target, stopped},
		"its grace period is over":     {target, (*scene).overdue},
		"the mount is in its emptyDir": {inEmptyDir, stopped},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod := s.Pod()
			daemon := rig.Serve(t, nil, c.path(s, pod))
			agent := s.start(neverScan)
			c.end(s, pod)
			daemon.Kill()
			s.awaitNoMount(daemon.Path)
			s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountCleared")
			agent.AwaitMetric(1, "fusewatch_mount_actions_total", "cleared")
			if !rig.Exists(daemon.Path) {
				t.Error("the mount point was removed")
			}
		})
	}
}

func TestADriverThatFailsWithNothingToUnmountIsGivenSomething(t *testing.T) {
	s := newScene(t)
	set := rig.OwnedBy("apps/v1", "StatefulSet", "database")
	pod := s.Pod(set)
	daemon := s.serveData(pod)
	s.start(neverScan)
	daemon.Kill()
	s.AwaitDeleted(pod)
	s.MarkStopped(pod)

	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountPlugged")
	s.wantMount(daemon.Path, "tmpfs")
	if err := os.WriteFile(daemon.Path+"/file", nil, 0o644); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write to the stand-in gave %v", err)
	}
	s.finish(pod, daemon.Path)
	s.serveData(s.Pod(set, named(pod.Name)))
	s.AwaitEvent(t, s.Namespace, ownerOf(pod), "FuseHealed")
}

func TestAPodsMountIsClearedOnlyIfItIsDeadAndUnused(t *testing.T) {
	s := newScene(t)
	pods, daemons := map[string]*corev1.Pod{}, map[string]*rig.Daemon{}
	for name, options := range map[string][]rig.PodOption{
		"live": nil, "hung": nil, "failing": nil, "has-a-process": nil, "in-its-grace": nil, "unused": nil,
		"running": {rig.Unowned}, "annotated": {rig.Annotated("report")}, "excluded": {labelled("tier", "database")},
	} {
		pods[name] = s.Pod(append(options, named(name))...)
		daemons[name] = rig.Serve(t, nil, s.VolumePath(pods[name], rig.Direct, name))
	}
	container := rig.StartContainer(t, pods["has-a-process"], daemons["has-a-process"].Path, "/data")
	for name, daemon := range daemons {
		switch name {
		case "live":
		case "hung":
			daemon.Fault("hang")
		case "failing":
			daemon.Fault("enotconn")
		default:
			daemon.Kill()
		}
		switch name {
		case "running":
		case "in-its-grace":
			s.Do(t, http.MethodDelete, rig.PathOf(pods[name])+"?gracePeriodSeconds=600", nil)
		default:
			s.overdue(pods[name])
		}
	}
	agent := s.start(append(quickly, s.configFlag("podSelector: tier!=database"))...)
	agent.AwaitConnections(1, "hung")
	agent.AwaitConnections(1, "failing")

	s.awaitNoMount(daemons["unused"].Path)
	s.settle()
	for name, daemon := range daemons {
		if name != "unused" {
			s.wantMount(daemon.Path, rig.FixtureType)
		}
	}
	container.Kill()
	s.awaitNoMount(daemons["has-a-process"].Path)
}

func TestAStagingMountIsClearedOnlyIfItIsDeadAndUnused(t *testing.T) {
	s := newScene(t)
	live, hung, failing, spared, leaving := s.stage(0), s.stageAnother(0), s.stageAnother(0), s.stageAnother(0), s.stageAnother(1)
	spared.user(rig.Unowned)
	agent := s.start(quickly...)
	hung.daemon.Fault("hang")
	failing.daemon.Fault("enotconn")
	agent.AwaitConnections(1, "hung")
	agent.AwaitConnections(1, "failing")
	spared.daemon.Kill()
	leaving.beginHold()

	// A pod that was deleted by force has left the API, but not the node.
	s.settle()
	rig.StartContainer(t, leaving.pods[0], rig.TempDir(t), "/scratch")
	s.Remove(leaving.pods[0])
	s.settle()
	for _, v := range []*staged{live, hung, failing, spared, leaving} {
		s.wantMount(v.daemon.Path, rig.FixtureType)
	}
	agent.AwaitMetric(0, "fusewatch_mount_actions_total")
}

// It runs alone, since another test could take the number.
func TestANewMountWithADeadOnesPathAndNumberIsNotCleared(t *testing.T) {
	s := alone(t)
	agent := s.start(neverScan)
	var paths []string
	succeed := func(pod *corev1.Pod, dead *rig.Daemon) {
		rig.Eventually(t, "the kernel to reuse the number", func() bool {
			rig.TearDown(t, dead.Path)
			fresh := s.serveData(pod)
			if fresh.Device != dead.Device {
				rig.Bind(t, fresh.Path, rig.TempDir(t)) // the kernel gives out the lowest free number, so this one is kept taken
			}
			return fresh.Device == dead.Device
		})
		paths = append(paths, dead.Path)
	}
	doomed := func() (*corev1.Pod, *rig.Daemon) {
		pod := s.Pod()
		daemon := s.serveData(pod)
		s.overdue(pod)
		daemon.Kill()
		return pod, daemon
	}

	cleared, dead := doomed()
	s.awaitNoMount(dead.Path)
	agent.AwaitConnections(0, "dead")
	succeed(cleared, dead)

	// This one changes while the agent is not looking, and is due to be cleared when it looks again.
	due, dead := doomed()
	agent.AwaitConnections(1, "dead")
	agent.Pause()
	succeed(due, dead)
	time.Sleep(longestPause)
	agent.Signal(syscall.SIGCONT)

	s.settle()
	for _, path := range paths {
		if !rig.IsFUSE(path) {
			t.Errorf("the live mount at %s is gone or covered", path)
		}
	}
}

func TestWithClearingOffTheEventGivesTheCommand(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{"by its own key": "clearDeadMounts: false", "by a dry run": "dryRun: true"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod, unused := s.Pod(rig.Grace(1)), s.stage(0)
			daemon := s.Serve(pod)
			agent := s.start(neverScan, s.configFlag(config))
			daemon.Kill()
			unused.daemon.Kill()
			rig.Eventually(t, "a verdict", func() bool { return len(s.events(pod.UID, "FusePodDeleted", "FuseDryRun")) > 0 })
			s.overdue(pod)
			s.MarkStopped(pod)

			s.warned(pod.UID, "FusePodStuck", umountCommand(daemon.Path))
			s.wantMount(daemon.Path, rig.FixtureType)
			s.wantMount(unused.daemon.Path, rig.FixtureType)
			agent.AwaitMetric(0, "fusewatch_mount_actions_total")
		})
	}
}
