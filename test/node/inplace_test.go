//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// startRepairing starts an agent that tries a repair in place first.
func (s *scene) startRepairing() *rig.Agent {
	s.t.Helper()
	return s.start(neverScan, s.configFlag("repair: first"))
}

func (s *scene) awaitRepaired(u *rig.User) {
	s.t.Helper()
	s.AwaitEvent(s.t, s.Namespace, u.UID, "FuseRepairedInPlace")
	if !u.Works() || s.Deleted(u.Pod) {
		s.t.Errorf("pod %s is called repaired, but has gone or has no live mount", u.Name)
	}
}

func wantNoCall(t *testing.T, v *rig.Volume) {
	t.Helper()
	if calls := v.Calls(); calls != "" {
		t.Errorf("the driver was called:\n%s", calls)
	}
}

func TestASparedPodsEventSaysHowToSwitchRepairOn(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	bare, annotated, excluded := v.User(rig.Unowned), v.User(rig.Annotated("repair")), v.User(rig.Annotated("report"))
	s.start(neverScan, s.noRepair()).AwaitConnections(3, "healthy")
	v.Kill()
	s.spared(bare.Pod, "NoOwner", "config.repair=fallback")
	s.spared(annotated.Pod, "RepairOnly", "config.repair=fallback")
	if told := s.AwaitEvent(t, s.Namespace, excluded.UID, "FusePodSpared").Message; strings.Contains(told, "fallback") {
		t.Errorf("an excluded pod is told: %s", told)
	}
	s.untouched(bare.Pod, annotated.Pod)
	wantNoCall(t, v)
}

func TestADryRunSaysWhatRepairWouldBeTried(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	remounted, reattached := v.User(), v.User()
	s.start(neverScan, s.configFlag("{repair: first, dryRun: true}")).AwaitConnections(2, "healthy")
	v.Kill()
	reattached.MendOnHost()
	s.AwaitEvent(t, s.Namespace, remounted.UID, "FuseDryRun", "asked to mount the volume again")
	rig.Eventually(t, "check to show the repair", func() bool {
		table, _, _ := rig.Try("", rig.Binary, "check", "--node-name", s.Name, "--kubelet-dir", s.Dir, "--kubeconfig", s.proxy.Kubeconfig, "--config", s.Dir+"/config.yaml")
		return strings.Contains(table, "swapped into its containers")
	})
	s.settle()
	if wantNoCall(t, v); reattached.Works() {
		t.Error("a mount was swapped")
	}

	s.configFlag("repair: first")
	s.awaitRepaired(remounted)
	s.awaitRepaired(reattached)
}

func TestFallbackRepairsOnlyWhatCannotBeReplaced(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	bare, annotated, owned, excluded := v.User(rig.Unowned), v.User(rig.Annotated("repair")), v.User(), v.User(rig.Annotated("report"))
	dead := rig.DeviceAt(t, excluded.Target)
	agent := s.start(neverScan, s.configFlag("repair: fallback"))
	agent.AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitRepaired(bare)
	s.awaitRepaired(annotated)
	if told := s.AwaitEvent(t, s.Namespace, owned.UID, "FusePodDeleted").Message; strings.Contains(told, "held") {
		t.Errorf("the deletion took a hold: %s", told)
	}
	if calls := v.Calls(); strings.Contains(calls, string(owned.UID)) || strings.Contains(calls, string(excluded.UID)) || rig.DeviceAt(t, excluded.Target) != dead || excluded.Works() {
		t.Errorf("another pod's mount was touched:\n%s", calls)
	}
	agent.AwaitMetric(2, "fusewatch_incident_duration_seconds_count", "repaired_in_place")
	agent.AwaitMetric(2, "fusewatch_repair_steps_total", "reattach", "worked")
}

func TestFallbackRepairsAPodWhoseRemovalIsRefused(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User()
	s.proxy.Fail(rig.Request.Removes, rig.Refusal(http.StatusForbidden))
	s.start(neverScan, s.configFlag("repair: fallback")).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitRepaired(user)
}

func TestRemountingCanBeSwitchedOffForADriver(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.start(neverScan, s.configFlag(fmt.Sprintf("{repair: first, driverSettings: {%s: {remount: false}}}", v.Driver))).AwaitConnections(1, "healthy")
	v.Kill()
	s.spared(user.Pod, "NoOwner", "remount: false")
	user.MendOnHost()
	s.awaitRepaired(user)
	wantNoCall(t, v)
}

func TestAnAgentThatLacksARightForARepairSaysSoAndReplacesThePod(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User()
	s.proxy.Fail(func(r rig.Request) bool { return strings.Contains(r.Path, "storage.k8s.io") }, rig.Refusal(http.StatusForbidden))
	s.startRepairing().AwaitConnections(1, "healthy")
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "may not get csidrivers")
	s.AwaitDeleted(user.Pod)
}

func TestADeadMountInsideAVolumeIsNotTakenForTheVolumes(t *testing.T) {
	for name, onDisk := range map[string]bool{"of FUSE": false, "on a disk": true} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			user := v.Publish(rig.Unowned)
			if onDisk {
				rig.Check(t, unix.Unmount(user.Target, 0))
				rig.Bind(t, s.Data+"/"+v.Name, user.Target)
			}
			own, inner := rig.DeviceAt(t, user.Target), rig.Serve(t, nil, user.Target+"/sub")
			user.Container = s.StartContainer(user.Pod, user.Target, "/data")
			inner.Kill()
			s.startRepairing()
			s.spared(user.Pod, "NoOwner", "is not the volume's own")
			if wantNoCall(t, v); rig.DeviceAt(t, user.Target) != own || rig.IsFUSE(fmt.Sprint("/proc/", user.Container.PID, "/root/data/sub")) {
				t.Error("a mount has been replaced")
			}
		})
	}
}

func TestAMountThatALinkInTheImageHasPutInsideAVolumeIsNotHidden(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	linked := rig.With(rig.EmptyDir(), rig.At("/app/scratch/sub"))
	nesting, beside := v.User(rig.Unowned, linked), v.User(rig.Unowned, linked)
	for user, folder := range map[*rig.User]string{nesting: "../data", beside: "/database"} {
		s.Enter(user.Pod, user.Container, "/busybox mkdir -p /app /database/sub; /busybox ln -s "+folder+" /app/scratch; /busybox mount -t tmpfs scratch /app/scratch/sub; echo ready")
	}
	v.Kill()
	root := fmt.Sprint("/proc/", nesting.Container.PID)
	rig.Eventually(t, "the kernel to drop the mount", func() bool {
		return !rig.Exists(root+"/root/data/sub") && !strings.Contains(rig.Read(t, root+"/mountinfo"), "/data/sub")
	})
	s.startRepairing()
	s.awaitRepaired(beside)
	if s.settle(); nesting.Works() {
		t.Fatal("what the pod writes to its emptyDir now goes to the volume")
	}
	s.warned(nesting.UID, "FuseRepairFailed", `would hide the mount at "/app/scratch/sub"`)
}

func TestAPodWhoseNewDaemonHasForgottenItsFSGroupIsReplaced(t *testing.T) {
	t.Parallel()
	const user, group = 1000, 2000
	for name, c := range map[string]struct {
		owner, group int
		mode         os.FileMode
		repaired     bool
	}{
		"it has forgotten":        {0, 0, 0o755, false},
		"it has not":              {0, group, 0o775, true},
		"it lets everyone write":  {0, 0, 0o777, true},
		"the user owns the files": {user, 0, 0o755, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			give := func(owner, group int, mode os.FileMode) {
				rig.Check(t, os.Chown(s.Data+"/"+v.Name, owner, group))
				rig.Check(t, os.Chmod(s.Data+"/"+v.Name, mode))
			}
			give(0, group, 0o775)
			u := v.User()
			// The container's first process is root's, and its worker is not.
			const worker = `/busybox sh -ec '/busybox ls -ld /data; echo ready; exec /busybox sleep 9999'`
			rig.Start(t, "sh", "-ec", fmt.Sprintf("%sexec nsenter --mount --target %d --setuid %d --setgid %d %s", rig.JoinPod(u.Pod), u.Container.PID, user, group, worker)).Await("ready")
			v.Kill()
			give(c.owner, c.group, c.mode)
			if s.startRepairing(); c.repaired {
				s.awaitRepaired(u)
				return
			}
			rig.Eventually(t, "an outcome", func() bool { return s.Deleted(u.Pod) || u.Works() })
			if u.Works() {
				t.Fatal("the pod was given a mount that it may not write to")
			}
			s.warned(u.UID, "FuseRepairFailed", "fsGroup")
		})
	}
}
