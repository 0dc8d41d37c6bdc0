//go:build rig

package node

import (
	"net/http"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// These tests hold Events, gauges and "fusewatch status" to what is so.

const keepsTheMount = "exec 3</data; echo ready; exec /busybox sleep 9999"

func TestADriversRepairDoesNotCountWhileAProcessKeepsTheDeadMount(t *testing.T) {
	s := newScene(t)
	v := s.share(rig.LikeJuiceFS, 0)
	owned, bare := v.publish(s.Pod(v.claim(), propagates)), v.publish(s.Pod(v.claim(), propagates, rig.Unowned))
	s.Enter(owned, s.StartContainer(owned, v.target(owned), "/data"), keepsTheMount)
	keeper := s.Enter(bare, s.StartContainer(bare, v.target(bare), "/data"), keepsTheMount)
	m := s.startIn(rig.NewFleet(t, api, 1))
	m.agent.AwaitConnections(1, "healthy")
	v.daemon.Kill()
	m.agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverRepair")
	rig.Serve(t, nil, v.target(bare)) // it propagates to the peers

	s.spared(bare, "StaleProcess", "an open file")
	wantRow(t, m.status(), bare, "StaleProcess", "an open file")
	if told := len(s.events(owned.UID, "FuseMountRepaired")) + len(s.events(bare.UID, "FuseMountRepaired")); told > 0 {
		t.Error("a pod is called repaired")
	}
	keeper.Kill()
	s.AwaitEvent(t, s.Namespace, bare.UID, "FuseMountRepaired")
	s.AwaitDeleted(owned)
}

func TestAProcessThatKeepsTheDeadMountStillCountsOnceRepairIsOff(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.Enter(user.Pod, user.Container, keepsTheMount)
	m := s.startIn(rig.NewFleet(t, api, 1), s.configFlag("repair: fallback"))
	m.agent.AwaitConnections(1, "healthy")
	v.Kill()
	s.spared(user.Pod, "StaleProcess", "an open file")
	s.configFlag("repair: never")
	m.agent.Await("configuration reloaded")
	s.settle()
	wantRow(t, m.status(), user.Pod, "StaleProcess", "an open file")
	if told := s.events(user.UID, "FuseMountRepaired", "FuseRepairedInPlace"); len(told) > 0 {
		t.Errorf("the pod was told %v", told)
	}
}

func TestEachDeathIsCountedOnce(t *testing.T) {
	const deaths = 8
	s := newScene(t)
	v := s.StartVolume(false)
	var users []*rig.User
	for range deaths {
		users = append(users, v.User(rig.Unowned))
	}
	s.Enter(users[0].Pod, users[0].Container, "cd /data; echo ready; exec /busybox sleep 9999")
	agent := s.start(scanOften, s.configFlag("repair: first"))
	agent.AwaitConnections(deaths, "healthy")
	v.Kill()
	for _, user := range users[1:] {
		s.awaitRepaired(user)
	}
	s.spared(users[0].Pod, "StaleProcess", "its working directory")
	s.settle()
	if counted := agent.Metric("fusewatch_deaths_total", v.Driver); counted != deaths {
		t.Errorf("the agent has counted %v deaths of %d", counted, deaths)
	}
}

func TestPodsBehindAUserThatEndsSlowlyNeedAPerson(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	slow := v.user(rig.Grace(3600))
	s.StartContainer(slow, v.target(slow), "/data")
	s.Do(t, http.MethodDelete, rig.PathOf(slow), nil)
	m := s.startIn(rig.NewFleet(t, api, 1))
	v.daemon.Kill()
	s.spared(v.pods[0], "UserInTheWay", slow.Name)
	rig.Within(t, 5*time.Second, "the gauge to rise", func() bool { return m.agent.Metric("fusewatch_pods_needing_person") > 0 })
	wantRow(t, m.status(), v.pods[0], "UserInTheWay", slow.Name)
}

func TestAPodThatIsStuckOnAHungMountIsListedAndCanBeFreed(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	daemon, fleet, address := s.Serve(pod), rig.NewFleet(t, api, 1), rig.FreeAddress()
	s.StartContainer(pod, daemon.Path, "/data")
	fleet.Join(s.Name)
	fleet.AddAgentPod(s.Name, address)
	agent := s.start(append(quickly, s.configFlag(""), "--status-address", address)...)
	s.overdue(pod)
	daemon.Fault("hang")
	s.warned(pod.UID, "FusePodStuck", "abortHungAfter")
	agent.AwaitMetric(1, "fusewatch_pods_needing_person")
	wantRow(t, api.Status(t, "--agent-namespace", fleet.Namespace, "-l", fleet.Selector()), pod, "StuckTerminating", "abortHungAfter")

	s.configFlag(abortSoon)
	rig.Eventually(t, "the abort", func() bool { return rig.Ended(t, daemon.Device) })
}

func TestAStuckPodIsListedWhileItIsPlugged(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	daemon := s.Serve(pod)
	m := s.startIn(rig.NewFleet(t, api, 1))
	s.overdue(pod)
	s.MarkStopped(pod)
	daemon.Kill()
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountPlugged")
	counted := func() bool { return m.agent.Metric("fusewatch_pods_needing_person") == 1 }
	rig.Within(t, 65*time.Second, "the gauge to rise", counted)
	rig.Throughout(t, 3*time.Second, "the pod is counted", counted)
	wantRow(t, m.status(), pod, "StuckTerminating", "")
	s.wantMount(daemon.Path, "tmpfs")
	s.finish(pod, daemon.Path)
	m.agent.AwaitMetric(0, "fusewatch_pods_needing_person")
}

func TestAReplacementThatCannotMountIsListedFromTheStart(t *testing.T) {
	s := newScene(t)
	m := s.startIn(rig.NewFleet(t, api, 1))
	replacement := s.PendingPod(siblingOf(s.replaced()))
	rig.Within(t, 10*time.Second, "it to be listed", func() bool { return m.status().Pod(replacement.Name).Reason == "NotMounted" })
	s.serveData(replacement)
	s.MarkRunning(replacement)
	rig.Eventually(t, "a clean status", func() bool { return len(m.status().Pods) == 0 })
}

func TestNoPersonIsCalledWhileTheNextStepIsToWait(t *testing.T) {
	t.Parallel()
	t.Run("for the driver's repair", func(t *testing.T) {
		s := newScene(t)
		pod := s.Pod(rig.Unowned)
		daemon := s.Serve(pod)
		m := s.startIn(rig.NewFleet(t, api, 1), s.configFlag("driverSettings: {"+rig.Direct+": {wait: 10m, remount: false}}"))
		daemon.Kill()
		m.agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverRepair")
		if row := m.status().Pod(pod.Name); row.NeedsPerson || m.agent.Metric("fusewatch_pods_needing_person") != 0 {
			t.Errorf("a person is called: %+v", row)
		}
		rig.Check(t, unix.Unmount(daemon.Path, 0))
		rig.Serve(t, nil, daemon.Path)
		s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountRepaired")
		s.wantEvents(pod, 1)
	})
	t.Run("for the node's turn", func(t *testing.T) {
		s, other, fleet := newScene(t), alone(t), rig.NewFleet(t, api, 2)
		other.taintUntil(time.Now().Add(2 * time.Minute))
		giveTurn(t, fleet, other.Name, time.Now())
		v, m := s.stage(1), s.startIn(fleet, fleet.Flag())
		v.daemon.Kill()
		s.spared(v.pods[0], "AwaitingTurn")
		s.catchUp()
		if row := m.status().Pod(v.pods[0].Name); row.NeedsPerson || m.agent.Metric("fusewatch_pods_needing_person") != 0 {
			t.Errorf("a person is called: %+v", row)
		}
		other.untaint()
		s.Do(t, http.MethodDelete, fleet.Leases(), nil)
		s.AwaitEvent(t, s.Namespace, v.pods[0].UID, "FusePodDeleted")
		s.wantEvents(v.pods[0], 2)
	})
}
