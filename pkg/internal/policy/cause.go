package policy

import (
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// CauseOf adds what the daemon's pod shows about a death. That needs no eBPF, but kubelet may take seconds to report it.
func (s Situation) CauseOf(dead fault.Condition) fault.Cause {
	leavesRoom := slices.Contains([]fault.CauseKind{fault.Unexplained, fault.Killed, fault.Exited, fault.Closed, fault.OOMKilled}, dead.Cause.Kind)
	if !leavesRoom || dead.Daemon == nil {
		return dead.Cause
	}
	pod := s.Pods.Get(dead.Daemon.Pod)
	hadDaemon := func(container string) bool { return strings.Contains(dead.Daemon.Cgroups, container) }
	switch {
	case pod == nil:
		return dead.Cause
	case slices.ContainsFunc(pod.OOMKilled, hadDaemon):
		return fault.Cause{Kind: fault.OOMKilled, Process: dead.Daemon.Name, Pod: pod.String()}
	case dead.Cause.Kind == fault.OOMKilled, !pod.Terminating(), s.removedSince(pod, dead), pod.Leaving.After(dead.Noticed.Add(informerLag)):
		return dead.Cause
	default:
		return fault.Cause{Kind: fault.PodDeleted, Process: dead.Daemon.Name, Pod: pod.String()}
	}
}

// removedSince reports whether the agent has deleted a pod after a death, as it does a sidecar's.
func (s Situation) removedSince(pod *Pod, dead fault.Condition) bool {
	return s.removed(pod.Key) && !s.Removals[pod.Key].First.Before(dead.Noticed)
}
