//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func unowned(p *corev1.Pod) { p.OwnerReferences = nil }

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
	bare, annotated, excluded := v.User(unowned), v.User(rig.Annotated("repair")), v.User(rig.Annotated("report"))
	s.start(neverScan).AwaitConnections(3, "healthy")
	v.Kill()
	s.spared(bare.Pod, "NoOwner", `"repair: fallback"`)
	s.spared(annotated.Pod, "RepairOnly", `"repair: fallback"`)
	if told := s.AwaitEvent(t, s.Namespace, excluded.UID, "FusePodSpared").Message; strings.Contains(told, "repair") {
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
	bare, annotated, owned, excluded := v.User(unowned), v.User(rig.Annotated("repair")), v.User(), v.User(rig.Annotated("report"))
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
	rig.Eventually(t, "the taint to go", s.released)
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
	user := v.User(unowned)
	s.start(neverScan, s.configFlag(fmt.Sprintf("{repair: first, driverSettings: {%s: {remount: false}}}", v.Driver))).AwaitConnections(1, "healthy")
	v.Kill()
	s.spared(user.Pod, "NoOwner", "remount: false")
	user.MendOnHost()
	s.awaitRepaired(user)
	wantNoCall(t, v)
}

func TestWithTheFirstReleasesRightsAPodIsReplaced(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User()
	s.proxy.Fail(func(r rig.Request) bool { return strings.Contains(r.Path, "storage.k8s.io") }, rig.Refusal(http.StatusForbidden))
	s.start(neverScan, s.configFlag("repair: first")).AwaitConnections(1, "healthy")
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "may not get csidrivers")
	s.AwaitDeleted(user.Pod)
}

func immutable(t *testing.T, target string) bool {
	t.Helper()
	_, _, err := rig.Try("", "unshare", "--mount", "sh", "-ec", `umount -l "$1" || true; touch "$1"`, "sh", target)
	return err != nil
}

func TestAHelperThatIsKilledLeavesNoPathBare(t *testing.T) {
	for _, point := range []string{"before-NodeStageVolume", "before-NodePublishVolume"} {
		t.Run(point, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(true)
			user := v.User(unowned)
			agent := s.start(neverScan, s.configFlag("repair: first"))
			agent.AwaitConnections(1, "healthy")
			resume := v.KillAndStopAt(point)
			for _, pid := range rig.Family(agent.PID) {
				if command, _ := os.ReadFile(fmt.Sprint("/proc/", pid, "/cmdline")); strings.Contains(string(command), "mount-helper") {
					_ = syscall.Kill(pid, syscall.SIGKILL)
				}
			}
			s.warned(user.UID, "FuseRepairFailed", "gave no answer")
			rig.Eventually(t, "the taint and the seal to go", func() bool { return s.released() && !immutable(t, user.Target) })
			if rig.TypeAt(t, v.Staging) == "" || rig.TypeAt(t, user.Target) == "" {
				t.Error("a path is bare")
			}
			resume()
			s.awaitRepaired(user)
		})
	}
}

func TestASealOutlastsAProcessThatIsInTheBareDirectory(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(unowned)
	s.start(neverScan, s.configFlag("repair: first")).AwaitConnections(1, "healthy")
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

func TestAnImmutableFlagThatIsNoSealStays(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(unowned)
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	dir, err := os.Open(user.Target)
	rig.Check(t, err)
	const immutableFlag = 0x10
	rig.Check(t, unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, immutableFlag))
	t.Cleanup(func() { _, _ = unix.IoctlSetPointerInt(int(dir.Fd()), unix.FS_IOC_SETFLAGS, 0), dir.Close() })
	v.Kill()
	s.start(neverScan, s.configFlag("repair: first"))
	if s.awaitRepaired(user); !immutable(t, user.Target) {
		t.Error("the agent has taken another's flag off")
	}
}
