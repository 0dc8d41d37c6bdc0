package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/fusewatch/fusewatch/test/rig"
)

const (
	// The setting is machine-wide, and applies to the connections that are made while it is set.
	timeoutSetting = "/proc/sys/fs/fuse/default_request_timeout"
	// shortestTimeout is in seconds. The kernel also checks only this often, so the abort takes up to twice as long.
	shortestTimeout = "15"
)

// No pod uses the mount: the request that times out is the agent's own probe.
func aRequestTimeoutEndsInAHeal(t rig.T, node *rig.Node) {
	agent := node.StartAgent(node.Kubeconfig, "--triggers=ebpf", "--scan-interval=200ms", "--probe-timeout=3s")
	pod, bystander := node.Pod(), node.Pod()
	rig.Check(t, os.WriteFile(timeoutSetting, []byte(shortestTimeout), 0))
	daemon := node.Serve(pod)
	node.Serve(bystander)
	agent.AwaitConnections(2, "healthy")
	rig.Check(t, os.WriteFile(timeoutSetting, []byte("0"), 0))

	daemon.Fault("hang")
	agent.AwaitConnections(1, "hung")
	event := node.AwaitEvent(t, node.Namespace, pod.UID, "FusePodDeleted", "seen by ebpf")
	if !strings.Contains(event.Message, "the kernel aborted the connection") {
		t.Fatalf("the Event has the wrong cause: %s", event.Message)
	}
	agent.AwaitMetric(1, "fusewatch_deaths_total", `cause="aborted"`)
	if !node.Deleted(pod) || node.Deleted(bystander) {
		t.Errorf("the wrong pod was deleted")
	}
}

// On a kernel that does not name a descriptor's connection, the daemon is found by its mount point.
func aHungDaemonIsNamed(t rig.T, node *rig.Node) {
	pod := node.Pod()
	daemon := node.Serve(pod)
	node.Serve(node.Pod())
	if named, _, _ := rig.Try("", "sh", "-c", fmt.Sprintf("grep fuse_connection /proc/%d/fdinfo/*", daemon.PID)); named != "" {
		t.Fatalf("this kernel says %s", named)
	}
	node.StartAgent(node.Kubeconfig, "--triggers=none", "--scan-interval=1s", "--probe-timeout=5s").AwaitConnections(2, "healthy")
	daemon.Fault("hang")
	defer daemon.Fault("")
	node.AwaitEvent(t, node.Namespace, pod.UID, "FuseMountUnhealthy", fmt.Sprintf("(PID %d on the node)", daemon.PID))
}
