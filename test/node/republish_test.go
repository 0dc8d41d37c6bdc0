//go:build rig

package node

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// republished starts a volume that only kubelet can publish. The test does that work.
func (s *scene) republished(staged bool, quirks ...string) *rig.Volume {
	s.t.Helper()
	v := s.StartVolume(staged, quirks...)
	s.Do(s.t, http.MethodPatch, "/apis/storage.k8s.io/v1/csidrivers/"+v.Driver, `{"spec":{"requiresRepublish":true,"tokenRequests":[{"audience":"cloud"}]}}`)
	return v
}

func (s *scene) awaitPrompt(u *rig.User) {
	s.t.Helper()
	rig.Eventually(s.t, "kubelet to be prompted", func() bool {
		return rig.Get[corev1.Pod](s.t, api, rig.PathOf(u.Pod)).Annotations["fusewatch.io/republish"] != ""
	})
	s.wantSealedAndBare(u)
}

func (s *scene) wantSealedAndBare(u *rig.User) {
	s.t.Helper()
	if mounted := rig.TypeAt(s.t, u.Target); mounted != "" || !immutable(s.t, u.Target) {
		s.t.Fatalf("the target has %q, or no seal", mounted)
	}
}

func TestEachPodIsReattachedAsSoonAsKubeletHasPublishedIt(t *testing.T) {
	s := newScene(t)
	v := s.republished(true)
	first, second, leaving := v.User(rig.Unowned), v.User(rig.Unowned), v.User(rig.Unowned)
	s.start(neverScan).AwaitConnections(1, "healthy")
	v.Kill()
	for _, user := range []*rig.User{first, second, leaving} {
		s.awaitPrompt(user)
	}
	rig.Bind(t, v.Staging, first.Target)
	rig.Eventually(t, "the first pod to work", first.Works)
	s.Remove(leaving.Pod)
	leaving.Container.Kill()
	rig.Eventually(t, "the seal of the pod that has gone to go", func() bool { return !immutable(t, leaving.Target) })
	rig.Bind(t, v.Staging, second.Target)
	s.awaitRepaired(first)
	s.awaitRepaired(second)
	if calls := v.Calls(); strings.Contains(calls, "NodePublishVolume") || !strings.Contains(calls, "NodeStageVolume") {
		t.Errorf("the driver has had:\n%s", calls)
	}
}

// Azure blob with workload identity stages nothing. An agent that starts late takes the empty directory for a broken staging.
func TestKubeletPublishesAVolumeWhoseStageMountsNothing(t *testing.T) {
	s := newScene(t)
	v := s.republished(false, "stages-nothing")
	v.Plugin.Kill()
	s.StartPlugin(v.Driver, "-stage")
	s.StagingPath(v.Driver, v.Name)
	user := v.User(rig.Unowned)
	s.start(neverScan).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitPrompt(user)
	rig.Serve(t, nil, user.Target)
	s.awaitRepaired(user)
}

func TestAPodThatKubeletDoesNotPublishIsPluggedAndReplaced(t *testing.T) {
	s := newScene(t)
	v := s.republished(false)
	user := v.User(statefulSet)
	s.start(neverScan).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitPrompt(user)
	s.warned(user.UID, "FuseRepairFailed", "kubelet has not published the volume again within 45s")
	s.AwaitDeleted(user.Pod)
	rig.Eventually(t, "the plug", func() bool { return rig.TypeAt(t, user.Target) == rig.PlugType })
}

func TestAnAgentThatMayNotPromptKubeletWaitsForItsNextSync(t *testing.T) {
	s := newScene(t)
	v := s.republished(false)
	user := v.User(statefulSet)
	s.proxy.Fail(func(r rig.Request) bool { return r.Method == http.MethodPatch }, rig.Refusal(http.StatusForbidden))
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	v.Kill()
	agent.Await("so that kubelet publishes")
	rig.Throughout(t, 50*time.Second, "the pod stays", func() bool { return !s.Deleted(user.Pod) })
	s.wantSealedAndBare(user)
	rig.Serve(t, nil, user.Target)
	s.awaitRepaired(user)
}

func TestAPauseEndsTheWaitForKubelet(t *testing.T) {
	s := newScene(t)
	v := s.republished(false)
	user := v.User(rig.Unowned)
	s.start(neverScan, s.configFlag("")).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitPrompt(user)
	s.configFlag("dryRun: true")
	s.AwaitEvent(t, s.Namespace, user.UID, "FuseDryRun")
	rig.Eventually(t, "the plug", func() bool { return rig.TypeAt(t, user.Target) == rig.PlugType })
	if failures := s.events(user.UID, "FuseRepairFailed"); len(failures) > 0 {
		t.Errorf("the pause is told as a failure: %v", failures)
	}
}

func TestAPodWhosePromptIsRefusedHoldsNoOtherUp(t *testing.T) {
	s := newScene(t)
	v := s.republished(true)
	refused, other := v.User(rig.Unowned), v.User(rig.Unowned)
	s.proxy.Fail(func(r rig.Request) bool { return r.Method == http.MethodPatch && r.Names(rig.PathOf(refused.Pod)) }, rig.Refusal(http.StatusUnprocessableEntity))
	s.start(neverScan).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitPrompt(other)
}

// At each of a pod's syncs, kubelet empties the record of such a volume, and then writes it.
func TestARecordThatKubeletIsRewritingFailsNoRepair(t *testing.T) {
	s := newScene(t)
	v := s.republished(false)
	user := v.User(rig.Unowned)
	s.start(neverScan).AwaitConnections(1, "healthy")
	record := filepath.Dir(user.Target) + "/vol_data.json"
	whole := rig.Read(t, record)
	rig.Write(t, record, "")
	v.Kill()
	time.Sleep(500 * time.Millisecond)
	rig.Write(t, record, whole)
	s.awaitPrompt(user)
	rig.Serve(t, nil, user.Target)
	s.awaitRepaired(user)
	if failures := s.events(user.UID, "FuseRepairFailed"); len(failures) > 0 {
		t.Error(failures[0].Message)
	}
}

// A full disk leaves the record empty.
func TestNoVolumeIsUnstagedUnderALiveMountWhoseRecordIsLost(t *testing.T) {
	s := newScene(t)
	v := s.republished(true)
	user, other := v.User(rig.Unowned), s.Pod(rig.Unowned)
	target := s.VolumePath(other, v.Driver, v.Name)
	rig.Serve(t, nil, target)
	rig.Write(t, filepath.Dir(target)+"/vol_data.json", "")
	s.start(neverScan).AwaitConnections(2, "healthy")
	v.Kill()
	rig.Eventually(t, "the remount's end", func() bool {
		return strings.Contains(v.Calls(), "NodeUnstageVolume") || len(s.events(user.UID, "FuseRepairFailed")) > 0
	})
	if calls := v.Calls(); strings.Contains(calls, "NodeUnstageVolume") {
		t.Fatalf("the driver has had:\n%s", calls)
	}
	s.warned(user.UID, "FuseRepairFailed", "may not be unstaged")
}

// Until then, a container that follows the host has the new mount without its readOnly.
func TestAPodThatKubeletHasPublishedWaitsForNoOtherVolumesDriver(t *testing.T) {
	s := newScene(t)
	v := s.republished(false)
	user := v.User(rig.Unowned)
	slow := []*rig.Volume{s.StartVolume(false), s.StartVolume(false), s.StartVolume(false)}
	var waiting []*rig.User
	for _, other := range slow {
		waiting = append(waiting, other.User(rig.Unowned))
	}
	s.start(neverScan).AwaitConnections(1+len(slow), "healthy")
	v.Kill()
	s.awaitPrompt(user)
	for _, other := range slow {
		defer other.KillAndStopAt("before-NodePublishVolume")()
	}
	rig.Serve(t, nil, user.Target)
	s.awaitRepaired(user)
	for _, other := range waiting {
		if failures := s.events(other.UID, "FuseRepairFailed"); len(failures) > 0 {
			t.Errorf("the pod has waited for this: %s", failures[0].Message)
		}
	}
}
