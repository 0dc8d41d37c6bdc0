//go:build rig

package node

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// member is a node of a fleet, whose agent can be asked.
type member struct {
	*scene
	agent   *rig.Agent
	address string
	// flags select the fleet among the other tests' nodes.
	flags []string
}

func (s *scene) startIn(fleet *rig.Fleet, flags ...string) *member {
	s.t.Helper()
	m := &member{scene: s, address: rig.FreeAddress(), flags: []string{"--agent-namespace", fleet.Namespace, "-l", fleet.Selector()}}
	fleet.Join(s.Name)
	fleet.AddAgentPod(s.Name, m.address)
	m.agent = s.start(append([]string{neverScan, "--status-address", m.address}, flags...)...)
	return m
}

func (m *member) status(flags ...string) *rig.Status {
	m.t.Helper()
	return api.Status(m.t, slices.Concat(m.flags, flags)...)
}

func (m *member) check() string {
	output, _, _ := rig.Try("", "env", "FUSEWATCH_STATUS_ADDRESS="+m.address, "fusewatch", "check", "--kubelet-dir", m.Dir, "--kubeconfig", api.Kubeconfig, "--node-name", m.Name)
	return output
}

// wantRow looks for a text in any of the next steps.
func wantRow(t *testing.T, status *rig.Status, pod *corev1.Pod, reason, nextStep string, blocks ...*corev1.Pod) {
	t.Helper()
	row, blocked := status.Pod(pod.Name), []string{}
	for _, other := range blocks {
		blocked = append(blocked, other.Namespace+"/"+other.Name)
	}
	if slices.Sort(blocked); row.Reason != reason || !strings.Contains(fmt.Sprint(row.NextSteps), nextStep) || !slices.Equal(row.Blocks, blocked) {
		t.Errorf("pod %s has %+v, want %s, %q and %v", pod.Name, row, reason, nextStep, blocked)
	}
}

func TestStatusListsBrokenPodsTaintsAndSilence(t *testing.T) {
	parallel(t)
	fleet := rig.NewFleet(t, api, 5)
	first := alone(t)
	blocked, holding, stopped, crashed, empty := first.startIn(fleet, first.noRepair()), alone(t).startIn(fleet), alone(t).startIn(fleet), alone(t).startIn(fleet), alone(t)
	v, held := blocked.stage(1), holding.stage(1)
	bare := v.user(rig.Unowned)
	if well := blocked.status(); well.ExitCode != 0 || well.Answered != 4 {
		t.Fatalf("with all well, status gave %+v", well)
	}

	v.daemon.Kill()
	held.daemon.Kill()
	blocked.spared(v.pods[0], "UserInTheWay")
	holding.AwaitDeleted(held.pods...)
	fleet.Join(empty.Name)
	crashed.agent.Stop()
	stopped.agent.Pause()
	defer stopped.agent.Signal(syscall.SIGCONT)
	status := blocked.status("--timeout=5s")
	wantRow(t, status, bare, "NoOwner", "save its manifest", v.pods[0])
	contains(t, status.Pod(bare.Name).NextStep, "set config.repair=fallback")
	wantRow(t, status, v.pods[0], "UserInTheWay", "for "+blocked.Namespace+"/"+bare.Name+", save its manifest")
	if row := status.Pod(bare.Name); row.Claim != v.name || row.Node != blocked.Name || !row.NeedsPerson || len(status.Pods) != 2 || status.ExitCode != 1 {
		t.Errorf("status gave %+v", status)
	}
	contains(t, fmt.Sprint(status.TaintedNodes), holding.Name)
	contains(t, fmt.Sprint(status.SilentNodes), stopped.Name+" its agent has not answered within 5s", empty.Name+" it has no agent pod", crashed.Name+" its agent gave no answer", "connection refused")

	table, _, _ := rig.StatusText(t, api.Kubeconfig, append(blocked.flags, "--node", blocked.Name)...)
	contains(t, table, "NEXT STEP", bare.Name, v.name, "2 broken pods. 1 of 1 node answered.")
	if filtered := blocked.status("--node", blocked.Name, "-n", holding.Namespace); len(filtered.Pods) > 0 || filtered.ExitCode != 0 {
		t.Errorf("another namespace has %+v", filtered)
	}
	if blind := blocked.status("--node", empty.Name); blind.ExitCode != 2 {
		t.Errorf("with no answer at all, status gave %+v", blind)
	}
}

func TestPodNamesNeedTheAPIServersPermission(t *testing.T) {
	fleet := rig.NewFleet(t, api, 1)
	m := newScene(t).startIn(fleet)
	pod := m.Pod(rig.Unowned)
	m.Serve(pod).Kill()
	m.spared(pod, "NoOwner")
	for _, route := range []string{"/status", "/what-if", "/check", "/metrics"} {
		if _, body := m.agent.Get(route); strings.Contains(body, pod.Name) {
			t.Errorf("the open port names the pod at %s", route)
		}
	}
	m.Kubectl(t, "-n", fleet.Namespace, "create", "serviceaccount", "viewer")
	m.Kubectl(t, "create", "clusterrole", fleet.Namespace, "--verb=list", "--resource=nodes,pods")
	m.Kubectl(t, "create", "clusterrolebinding", fleet.Namespace, "--clusterrole", fleet.Namespace, "--serviceaccount", fleet.Namespace+":viewer")
	viewer := rig.WriteKubeconfig(t, api.Host, m.Kubectl(t, "-n", fleet.Namespace, "create", "token", "viewer"))
	if stdout, stderr, code := rig.StatusText(t, viewer, m.flags...); stdout != "" || code != 2 || !strings.Contains(stderr, "right to port-forward") {
		t.Errorf("without the right, status exited with %d and printed %s%s", code, stdout, stderr)
	}
	m.Kubectl(t, "-n", fleet.Namespace, "create", "role", "ask", "--verb=get,create", "--resource=pods/portforward")
	m.Kubectl(t, "-n", fleet.Namespace, "create", "rolebinding", "ask", "--role=ask", "--serviceaccount", fleet.Namespace+":viewer")
	rig.Eventually(t, "the documented rights to do", func() bool {
		stdout, _, _ := rig.StatusText(t, viewer, m.flags...)
		return strings.Contains(stdout, pod.Name)
	})
}

func TestCheckGivesTheRunningAgentsVerdicts(t *testing.T) {
	s, other, fleet := newScene(t), alone(t), rig.NewFleet(t, api, 2)
	other.taintUntil(time.Now().Add(2 * time.Minute))
	giveTurn(t, fleet, other.Name, time.Now())
	v, m := s.stage(1), s.startIn(fleet, fleet.Flag())
	v.daemon.Kill()
	m.agent.AwaitMetric(1, "fusewatch_pods_affected", "AwaitingTurn")
	// A new agent would know nothing of the wait.
	contains(t, m.check(), v.pods[0].Name+": wait, as healing the volume takes a taint", "agent:     ready")
	m.agent.Stop()
	contains(t, m.check(), v.pods[0].Name, "what a new agent would see")
}

func TestAPodWhoseProcessKeepsTheDeadMountIsListed(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.Enter(user.Pod, user.Container, "cd /data; echo ready; exec /busybox sleep 9999")
	m := s.startIn(rig.NewFleet(t, api, 1), s.configFlag("repair: fallback"))
	m.agent.AwaitConnections(1, "healthy")
	v.Kill()
	s.spared(user.Pod, "StaleProcess", "its working directory")
	contains(t, m.status().Pod(user.Name).NextStep, "its working directory")
	contains(t, m.check(), user.Name+": spare")
}
