//go:build rig

package node

import (
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// agentPod makes a pod of the agents' DaemonSet.
func (s *scene) agentPod() *corev1.Pod {
	return s.Pod(rig.OwnedBy("apps/v1", "DaemonSet", "fusewatch"), toleratesAll)
}

// terminate deletes an agent's pod, and stops the agent as kubelet then does.
func (s *scene) terminate(pod *corev1.Pod, agent *rig.Agent) {
	s.t.Helper()
	s.Do(s.t, http.MethodDelete, rig.PathOf(pod), nil)
	agent.Stop()
}

func TestAHoldOutlivesItsAgent(t *testing.T) {
	t.Parallel()
	for name, handOver := range map[string]func(s *scene, pod *corev1.Pod, agent *rig.Agent){
		"which is stopped": func(s *scene, pod *corev1.Pod, agent *rig.Agent) {
			agent.Stop()
			s.StartAgentAs(pod, s.proxy.Kubeconfig, neverScan)
		},
		"which is killed": func(s *scene, pod *corev1.Pod, agent *rig.Agent) {
			agent.Kill()
			s.StartAgentAs(pod, s.proxy.Kubeconfig, neverScan)
		},
		"which is upgraded with a surge": func(s *scene, pod *corev1.Pod, agent *rig.Agent) {
			s.StartAgentAs(s.agentPod(), s.proxy.Kubeconfig, neverScan)
			s.terminate(pod, agent)
		},
		"whose successor has yet to start": func(s *scene, pod *corev1.Pod, agent *rig.Agent) {
			successor := s.PendingPod(siblingOf(pod), toleratesAll)
			s.terminate(pod, agent)
			s.StartAgentAs(successor, s.proxy.Kubeconfig, neverScan)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v, wantHolds, pod := s.stage(2), s.countHolds(), s.agentPod()
			s.forbidRemovalsWithoutTaint()
			agent := s.StartAgentAs(pod, s.proxy.Kubeconfig, neverScan)
			v.beginHold()
			s.catchUp() // if the first write was slow, a second one makes up for the time
			deadline := s.TaintDeadline(t, s.Name)

			handOver(s, pod, agent)
			s.settle()
			// An agent that takes over adds a second, since it deletes only under a value that it has seen change.
			if now := s.TaintDeadline(t, s.Name); now.Before(deadline) || now.After(deadline.Add(time.Second)) {
				t.Errorf("the deadline went from %v to %v", deadline, now)
			}
			s.AwaitDeleted(v.user())
			v.unstage()
			s.awaitRelease()
			wantHolds(1)
			for _, user := range v.pods[:2] {
				s.wantDeletes(user, 1)
			}
		})
	}
}

func TestAnUninstallLeavesNoTaint(t *testing.T) {
	s := newScene(t)
	v, pod := s.stage(1), s.agentPod()
	agent := s.StartAgentAs(pod, s.proxy.Kubeconfig, neverScan)
	v.beginHold()
	s.terminate(pod, agent)
	if s.held() {
		t.Error("the node is still held")
	}
}

func TestAPausedSuccessorEndsTheHold(t *testing.T) {
	s := newScene(t)
	v, agent := s.stage(1), s.start(neverScan)
	v.beginHold()
	agent.Kill()
	s.start(neverScan, s.configFlag("dryRun: true"))
	rig.Within(t, 10*time.Second, "the taint to go", s.released)
}

func TestAnAgentWithTheDryRunFlagNeitherTakesOverNorKeepsAnotherFromIt(t *testing.T) {
	s := newScene(t)
	v, agent := s.stage(1), s.start(neverScan)
	v.beginHold()
	agent.Kill()
	s.start(neverScan, "--dry-run")
	s.settle()
	s.wantHeld()
	s.start(neverScan)
	v.unstage()
	s.awaitRelease()
}
