//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func (s *scene) journalPath() string { return s.Dir + "/fusewatch/journal.json" }

// awaitJournal waits for the agent to have written something down.
func (s *scene) awaitJournal(text string) {
	s.t.Helper()
	rig.Eventually(s.t, text+" to be in the journal", func() bool {
		journal, _ := os.ReadFile(s.journalPath())
		return strings.Contains(string(journal), text)
	})
}

func (s *scene) awaitNodeEvent(reason string) {
	s.t.Helper()
	rig.Eventually(s.t, reason+" about the node", func() bool {
		query := "events?fieldSelector=reason=" + reason + ",involvedObject.kind=Node,involvedObject.name=" + s.Name
		return len(rig.Get[corev1.EventList](s.t, api, rig.In("default", query)).Items) > 0
	})
}

func TestOnlyOneOfTwoAgentsActs(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stage(3), s.countHolds()
	s.forbidRemovalsWithoutTaint()
	first, silent := s.start(neverScan), rig.StartProxy(t, api)
	s.catchUp()
	second := s.StartAgent(silent.Kubeconfig, neverScan)
	rig.Eventually(t, "the second to wait", func() bool { return second.Metric("fusewatch_lock_wait_start_timestamp_seconds") > 0 })
	v.beginHold()
	s.settle()
	if writes := silent.Requests.Where(func(r rig.Request) bool { return r.Method != http.MethodGet }); len(writes) > 0 {
		t.Errorf("the second agent sent %v", writes)
	}

	first.Stop()
	second.AwaitMetric(0, "fusewatch_lock_wait_start_timestamp_seconds")
	v.unstage()
	s.awaitRelease()
	wantHolds(1)
	for _, pod := range v.pods {
		s.wantDeletes(pod, 1)
	}
	if again := silent.Requests.Where(rig.Request.Removes); len(again) > 0 {
		t.Errorf("the second agent sent %v", again)
	}
}

func TestAnAgentUnlocksThoughAProbeIsStuck(t *testing.T) {
	s := newScene(t)
	hung, first := s.Serve(s.Pod()), s.start(quickly...)
	hung.Fault("hang")
	first.AwaitConnections(1, "hung")
	first.Signal(syscall.SIGTERM)
	s.start(neverScan)
	s.catchUp()
	hung.Fault("")
}

func TestASuccessorGoesOnWithReportsAndCounts(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	spared, kept := s.Pod(rig.Annotated("report")), v.User(rig.Unowned)
	daemon := s.Serve(spared)
	inside := s.Enter(kept.Pod, kept.Container, "cd /data; echo ready; exec /busybox sleep 9999")
	fleet, first := rig.NewFleet(t, api, 1), s.startRepairing()
	first.AwaitConnections(2, "healthy")
	daemon.Kill()
	v.Kill()
	s.spared(spared, "Annotated")
	s.spared(kept.Pod, "StaleProcess", "its working directory")
	first.AwaitMetric(2, "fusewatch_deaths_total")
	first.Stop()

	m := s.startIn(fleet, s.configFlag("repair: first"))
	m.agent.AwaitMetric(1, "fusewatch_pods_affected", "StaleProcess")
	m.agent.AwaitMetric(1, "fusewatch_pods_needing_person")
	wantRow(t, m.status(), kept.Pod, "StaleProcess", "its working directory")
	s.settle()
	s.wantEvents(spared, 1)
	if deaths := m.agent.Metric("fusewatch_deaths_total", v.Driver) + m.agent.Metric("fusewatch_deaths_total", rig.Direct); deaths > 0 {
		t.Errorf("the successor has counted %v deaths again", deaths)
	}
	inside.Kill()
	s.awaitRepaired(kept)
}

func TestASuccessorGoesOnBackingOff(t *testing.T) {
	s := newScene(t)
	agent, owner := s.start(neverScan), rig.OwnedBy("apps/v1", "ReplicaSet", "web")
	breakOne := func() (*corev1.Pod, string) {
		pod := s.Pod(owner)
		daemon := s.serveData(pod)
		daemon.Kill()
		return pod, daemon.Path
	}
	for range 3 {
		pod, target := breakOne()
		s.AwaitDeleted(pod)
		s.finish(pod, target)
	}
	agent.Stop()
	s.start(neverScan)
	fourth, _ := breakOne()
	s.warned(fourth.UID, "FuseBackingOff", "[BackingOff]")
}

func TestASuccessorKnowsWhichVolumesWereFUSE(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.Unowned)
	daemon := s.serveData(pod)
	s.sandbox(pod)
	first := s.start(neverScan)
	s.awaitJournal("volumes")
	first.Kill()
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	s.start(neverScan)
	s.awaitProtected(daemon.Path)
}

func TestASuccessorFinishesARemountAtAnyStep(t *testing.T) {
	t.Parallel()
	for _, point := range []string{"before-NodeUnstageVolume", "before-NodeStageVolume", "before-NodePublishVolume", "after-NodePublishVolume"} {
		t.Run(point, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(true)
			user, agent := v.User(rig.Unowned), s.startRepairing()
			agent.AwaitConnections(1, "healthy")
			resume := v.KillAndStopAt(point)
			helpers := rig.MountHelpersOf(agent.PID)
			agent.Kill()
			rig.Eventually(t, "the helper to die with its agent", func() bool { return !rig.Exists(fmt.Sprint("/proc/", helpers[0], "/root/")) })
			if rig.TypeAt(t, user.Target) == "" && !immutable(t, user.Target) {
				t.Error("a container that starts now would write to the node's disk")
			}
			resume()
			s.startRepairing()
			s.awaitRepaired(user)
			rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
		})
	}
}

// kubelet's pause after a failure is about as long as the failures have lasted.
func TestASuccessorWaitsForKubeletsNextAttemptToUnstage(t *testing.T) {
	s := newScene(t)
	v, agent := s.stage(1), s.start(neverScan)
	v.beginHold()
	stop := v.failToUnstage()
	v.unpublish()
	v.awaitNoMount(v.daemon.Path)
	rig.Throughout(t, 8*time.Second, "the node is held", v.held)
	stop()
	agent.Kill()
	s.start(neverScan)
	rig.Throughout(t, 10*time.Second, "the node is still held", v.held)
	rig.TearDown(t, v.daemon.Path)
	s.awaitRelease()
}

// kubelet may count a volume as unstaged and keep its record. The staging directory is then bare until the next pod has it staged.
func TestAReplacementGetsTimeToHaveItsVolumeStagedAfterAResumedRestage(t *testing.T) {
	s := newScene(t)
	v, agent, wantHolds := s.stage(1), s.start(neverScan), s.countHolds()
	v.beginHold()
	v.unpublish()
	v.awaitNoMount(v.daemon.Path)
	agent.Kill()
	s.start(neverScan)
	rig.Eventually(t, "the taint to go", s.released)
	replacement := s.PendingPod(siblingOf(v.pods[0]), v.claim())
	s.settle()
	s.untouched(replacement)
	wantHolds(1)
}

// An agent that is killed just then must leave nothing for its successor to resume.
func TestARestageLeavesTheJournalBeforeItsTaintGoes(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	s.start(neverScan)
	v.beginHold()
	s.awaitJournal(`"restages"`)
	var atWrites rig.Log[string]
	s.proxy.Observe(func(r rig.Request) {
		if s.writesNode(r) {
			journal, _ := os.ReadFile(s.journalPath())
			atWrites.Add(string(journal))
		}
	})
	v.unstage()
	rig.Eventually(t, "the taint to go", s.released)
	if journals := atWrites.All(); strings.Contains(journals[len(journals)-1], `"restages"`) {
		t.Errorf("when the taint was taken off, the journal was %s", journals[len(journals)-1])
	}
}

func TestAPauseLetsACallToTheDriverRunToItsEnd(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user, agent := v.User(rig.Unowned), s.startRepairing()
	agent.AwaitConnections(1, "healthy")
	resume := v.KillAndStopAt("before-NodeUnstageVolume")
	s.configFlag("{repair: first, dryRun: true}")
	agent.AwaitMetric(1, "fusewatch_dry_run")
	resume()
	s.awaitRepaired(user)
}

func TestAfterARebootTheAgentsOwnTaintGoesAtOnce(t *testing.T) {
	s := newScene(t)
	v, agent := s.stage(1), s.start(neverScan)
	v.beginHold()
	agent.Kill()
	v.unstage()
	rig.Write(t, s.journalPath(), regexp.MustCompile(`"boot":"[^"]*"`).ReplaceAllString(rig.Read(t, s.journalPath()), `"boot":"earlier"`))
	s.start(neverScan)
	s.awaitRelease()
}

func TestAJournalThatFailsIsReportedAndHealingGoesOn(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(*scene){
		"it is cut short":       func(s *scene) { rig.Write(s.t, s.journalPath(), `{"version":1,"restages":[{"vol`) },
		"it is of another kind": func(s *scene) { rig.Write(s.t, s.journalPath(), `{"version":99}`) },
		"its disk is full": func(s *scene) {
			rig.Mountpoint(s.t, s.Dir+"/fusewatch")
			rig.Check(s.t, unix.Mount("tmpfs", s.Dir+"/fusewatch", "tmpfs", 0, "size=4k"))
			rig.Write(s.t, s.Dir+"/fusewatch/filler", strings.Repeat("x", 4096))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(1)
			damage(s)
			s.start(neverScan)
			s.awaitNodeEvent("FuseJournalFailed")
			v.beginHold()
			v.unstage()
			s.awaitRelease()
		})
	}
}

func TestAHoldWhoseJournalIsLostStillEnds(t *testing.T) {
	s := newScene(t)
	v := s.stage(0)
	pod, agent := v.user(rig.Grace(1)), s.start(neverScan)
	v.beginHold()
	agent.Kill()
	rig.Check(t, os.Remove(s.journalPath()))
	s.start(neverScan)
	v.unstage()
	rig.Eventually(t, "the taint to go", s.released)
	s.wantDeletes(pod, 1)
}

func TestASuccessorTellsWhatItsPredecessorCouldNot(t *testing.T) {
	s := newScene(t)
	pod, first := s.Pod(rig.Unowned), s.start(scanOften)
	s.proxy.Fail(func(r rig.Request) bool { return strings.HasSuffix(r.Path, "/events") }, rig.Refusal(http.StatusInternalServerError))
	s.Serve(pod).Kill()
	s.awaitJournal("needs_person")
	first.Kill()
	s.proxy.Restore()
	s.start(neverScan)
	s.spared(pod, "NoOwner")
}
