package main

import (
	"strings"
	"syscall"

	"github.com/fusewatch/fusewatch/test/rig"
)

const (
	fuseModule = "/modules/fuse.ko"
	// An Event says one of these of a SIGKILL, depending on whether the cause is known.
	killed  = `"fixture" was killed by signal 9`
	noCause = "its daemon ended or the connection was aborted"
)

func ebpfHeals(t rig.T, node *rig.Node) {
	onlyTheRightPodIsDeleted(t, node, startOnEBPFAlone(t, node), killed)
}

func ebpfHealsAndOverflows(t rig.T, node *rig.Node) {
	agent := startOnEBPFAlone(t, node)
	onlyTheRightPodIsDeleted(t, node, agent, killed)
	anOverflowIsMadeUpFor(t, node, agent)
}

// aHintHeals is for a kernel on which only the last resort loads.
func aHintHeals(t rig.T, node *rig.Node) {
	agent := startOnEBPFAlone(t, node)
	onlyTheRightPodIsDeleted(t, node, agent, noCause)
	anOrdinaryUnmountDeletesNothing(t, node, agent)
}

func startOnEBPFAlone(t rig.T, node *rig.Node) *rig.Agent {
	agent := node.StartAgent(node.Kubeconfig, "--triggers=ebpf", "--scan-interval=1h")
	if rig.Exists(fuseModule) {
		t.Logf("the fuse module loads after the agent has started")
		if strings.Contains(rig.Read(t, "/proc/filesystems"), "fuse") || agent.Metric("fusewatch_trigger_live") != 0 {
			t.Fatalf("the module is loaded, or the trigger live, too soon")
		}
		rig.Run(t, "insmod", fuseModule)
	}
	return agent
}

// onlyTheRightPodIsDeleted leaves one healthy connection behind.
func onlyTheRightPodIsDeleted(t rig.T, node *rig.Node, agent *rig.Agent, cause string) {
	t.Logf("eBPF alone deletes the right pod")
	pod, bystander := node.Pod(), node.Pod()
	daemon := node.Serve(pod)
	node.Serve(bystander)
	agent.AwaitMetric(1, "fusewatch_trigger_live", "ebpf")
	agent.AwaitConnections(2, "healthy")
	daemon.Kill()
	node.AwaitEvent(t, node.Namespace, pod.UID, "FusePodDeleted", cause, "seen by ebpf")
	if !node.Deleted(pod) || node.Deleted(bystander) {
		t.Errorf("the wrong pod was deleted")
	}
}

// The last unmount ends a connection too, and for a moment fusectl shows it as ended.
func anOrdinaryUnmountDeletesNothing(t rig.T, node *rig.Node, agent *rig.Agent) {
	t.Logf("an ordinary unmount deletes nothing")
	const unmounts = 10
	pod := node.Pod()
	for range unmounts {
		daemon := node.Serve(pod)
		agent.AwaitConnections(2, "healthy")
		rig.TearDown(t, daemon.Path)
		agent.AwaitConnections(1, "healthy")
	}
	if deaths := agent.Metric("fusewatch_deaths_total"); deaths != 1 || node.Deleted(pod) {
		t.Errorf("an unmount was taken for a death: %v are counted, want only the earlier one", deaths)
	}
}

// The number lost also shows that each death sends one event, and an ordinary unmount none.
func anOverflowIsMadeUpFor(t rig.T, node *rig.Node, agent *rig.Agent) {
	t.Logf("an overflow of the ring is made up for")
	const extra = 100
	pod := node.Pod()
	daemon := node.Serve(pod)
	agent.AwaitConnections(2, "healthy")
	agent.Pause()
	rig.FillRing(t, extra)
	daemon.Kill()
	agent.Signal(syscall.SIGCONT)
	node.AwaitDeleted(pod)
	agent.AwaitMetric(extra+1, "fusewatch_lost_events_total")
}
