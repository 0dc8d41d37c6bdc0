//go:build rig

package node

import (
	"net/http"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

const incidents = "fusewatch_incident_duration_seconds_count"

func (s *scene) wantNotHealed(agent *rig.Agent, pod *corev1.Pod) {
	s.t.Helper()
	if events, count := s.events(ownerOf(pod), "FuseHealed"), agent.Metric(incidents, `"healed"`); len(events) > 0 || count != 0 {
		s.t.Errorf("the agent counts %v as healed, and has written %d such Events", count, len(events))
	}
}

// replaced breaks a pod with the volume "data", and ends it once the agent has deleted it.
func (s *scene) replaced() *corev1.Pod {
	s.t.Helper()
	pod := s.Pod()
	daemon := s.serveData(pod)
	daemon.Kill()
	s.AwaitDeleted(pod)
	s.finish(pod, daemon.Path)
	return pod
}

func TestAnIncidentEndsAsHealedOnceTheReplacementHasALiveMount(t *testing.T) {
	t.Parallel()
	for name, arrive := range map[string]func(*scene, *corev1.Pod) (mend func()){
		"not while it has no mount": func(s *scene, pod *corev1.Pod) func() {
			s.MarkRunning(pod)
			return func() { s.serveData(pod) }
		},
		"not while it is Pending": func(s *scene, pod *corev1.Pod) func() {
			s.serveData(pod)
			return func() { s.MarkRunning(pod) }
		},
		"not while its container fails to start": func(s *scene, pod *corev1.Pod) func() {
			setState := func(state string) {
				s.Do(s.t, http.MethodPatch, rig.PathOf(pod)+"/status", `{"status":{"phase":"Running","containerStatuses":[{"name":"app","image":"app","state":`+state+`}]}}`)
			}
			s.serveData(pod)
			setState(`{"waiting":{"reason":"RunContainerError"}}`)
			return func() { setState(`{"waiting":null,"running":{}}`) }
		},
		"not while it has only another volume of the driver": func(s *scene, pod *corev1.Pod) func() {
			s.MarkRunning(pod)
			s.Serve(pod)
			return func() { s.serveData(pod) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			agent := s.start(neverScan)
			old := s.replaced()
			mend := arrive(s, s.PendingPod(siblingOf(old)))
			s.settle()
			s.wantNotHealed(agent, old)
			agent.AwaitMetric(0, incidents)

			mend()
			s.AwaitEvent(t, s.Namespace, ownerOf(old), "FuseHealed", "its replacement has a live mount")
			agent.AwaitMetric(1, incidents, `"healed"`)
		})
	}
}

func TestAnIncidentEndsAsHealedThoughItsReplacementHadAFaultThatPassed(t *testing.T) {
	s := newScene(t)
	agent := s.start(scanOften, s.configFlag(""))
	old := s.replaced()
	s.configFlag("driverSettings: {" + rig.Direct + ": {wait: 10m, remount: false}}")
	agent.Await("configuration reloaded")
	replacement := s.PendingPod(siblingOf(old))
	first := s.serveData(replacement)
	first.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverRepair")
	s.catchUp()
	rig.TearDown(t, first.Path)
	agent.AwaitMetric(0, "fusewatch_pods_affected", "DriverRepair")

	s.serveData(replacement)
	s.MarkRunning(replacement)
	s.AwaitEvent(t, s.Namespace, ownerOf(old), "FuseHealed", old.Name)
}

func TestAReplacementThatIsNeverSeenIsAnOutcomeOfItsOwn(t *testing.T) {
	s := newScene(t)
	agent := s.start(neverScan)
	old := s.replaced()
	rig.Eventually(t, "an outcome", func() bool { return len(s.events(ownerOf(old), "FuseReplacementNotSeen", "FuseHealed")) > 0 })
	s.wantNotHealed(agent, old)
	s.AwaitEvent(t, s.Namespace, ownerOf(old), "FuseReplacementNotSeen", old.Name)
	agent.AwaitMetric(1, incidents, `"unverified"`)
	agent.AwaitMetric(0, "fusewatch_pods_needing_person")
}

func TestARestageThatRunsOutIsAWarningAndAnAlertAndHealsNothing(t *testing.T) {
	s := newScene(t)
	v := s.stage(0)
	gone, stuck := v.user(rig.Grace(1)), v.user(rig.Grace(1))
	rig.StartContainer(t, stuck, v.target(stuck), "/"+v.name)
	agent := s.start(neverScan)
	prometheus := rig.StartPrometheus(t, agent.Address)
	rig.Eventually(t, "a scrape", func() bool { return prometheus.Series("fusewatch_ready") > 0 })

	v.beginHold()
	s.finish(gone, v.target(gone))
	const alert = "FusewatchRestageFailed"
	if prometheus.Series(`ALERTS{alertname="`+alert+`"}`) > 0 {
		t.Error("the alert came before the failure")
	}
	rig.Eventually(t, "the hold to run out", s.released)
	s.settle()
	s.wantNotHealed(agent, gone)
	s.wantMount(v.daemon.Path, rig.FixtureType)

	s.warned(stuck.UID, "FuseRestageFailed", "kubectl cordon "+s.Name, umountCommand(v.daemon.Path))
	s.warned(ownerOf(stuck), "FuseRestageFailed")
	agent.AwaitMetric(1, "fusewatch_restage_failures_total")
	prometheus.AwaitAlert(alert)
}

func TestADriversRepairIsToldThoughTheNewDaemonIsSlowToAnswer(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	daemon := s.serveData(pod)
	agent := s.start(neverScan, "--probe-timeout=1m", s.configFlag("driverSettings: {"+rig.Direct+": {wait: 10m, remount: false}}"))
	daemon.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverRepair")

	repaired := rig.Serve(t, []string{"-late-init"}, daemon.Path)
	s.settle()
	s.ignored(pod)
	repaired.Signal(syscall.SIGUSR1)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountRepaired")
	s.untouched(pod)
}
