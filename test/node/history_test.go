//go:build rig

package node

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// awaitHistory waits until a node has some number of incidents, and the last is as wanted.
func (m *member) awaitHistory(count int, what string, wanted func(last rig.Incident) bool) (all []rig.Incident) {
	m.t.Helper()
	rig.Eventually(m.t, what, func() bool {
		all = m.status("--history").Incidents
		return len(all) == count && wanted(all[count-1])
	})
	return all
}

func TestTheHistoryHasALineForEachIncidentAndOutlastsTheAgent(t *testing.T) {
	s, began := newScene(t), time.Now()
	v := s.StartVolume(true)
	kept, replaced, left := s.withFile(v.User(scratch)), v.User(), s.Pod(rig.Annotated("report"))
	other := s.Serve(left)
	m := s.startIn(rig.NewFleet(t, api, 1))
	m.agent.AwaitConnections(2, "healthy")
	v.Kill()
	s.awaitRepaired(kept)
	s.AwaitDeleted(replaced.Pod)
	replaced.Container.Kill()
	s.finish(replaced.Pod, replaced.Target)
	v.User(siblingOf(replaced.Pod))
	m.awaitHistory(1, "both pods to be healed", func(last rig.Incident) bool { return last.Healed })
	other.Kill()
	s.spared(left, "Annotated")

	m.agent.Stop()
	m.agent = s.start(neverScan, "--status-address", m.address)
	all := m.awaitHistory(2, "the new agent to have the history", func(last rig.Incident) bool { return last.Open })
	first := all[0]
	if first.Node != s.Name || first.Driver != v.Driver || first.Volume != v.Name || first.Began.Before(began) || first.Seconds <= 0 || first.Open || len(first.Pods) != 2 {
		t.Errorf("the first incident is %+v", first)
	}
	contains(t, fmt.Sprint(first.Pods), kept.Name+" repair open files repaired_in_place", replaced.Name+" replace memory and containers' files healed")
	table, _, _ := rig.StatusText(t, api.Kubeconfig, append(m.flags, "--history")...)
	contains(t, table, "1: repaired in place; 1: replaced", "1: still broken (Annotated)", " so far", "2 incidents in the last 7d.")

	s.finish(left, other.Path)
	m.awaitHistory(2, "the incident to end", func(last rig.Incident) bool { return !last.Open && !last.Healed && last.Pods[0].Outcome == "deleted" })
	if recent, foreign := m.status("--history", "--since=1ms"), m.status("--history", "-n", "other"); len(recent.Incidents)+len(foreign.Incidents) > 0 {
		t.Errorf("the filters pass %+v and %+v", recent.Incidents, foreign.Incidents)
	}
}

// servedFrom gives a pod a volume whose daemon runs in another pod's container.
func (s *scene) servedFrom(daemonsPod, user *corev1.Pod) *rig.Process {
	s.t.Helper()
	s.MarkContainer(daemonsPod, rig.Running)
	rig.Write(s.t, s.Dir+"/pods/"+string(daemonsPod.UID)+"/etc-hosts", "")
	path := s.VolumePath(user, rig.Direct, user.Name)
	rig.Mountpoint(s.t, path)
	daemon := rig.Start(s.t, "sh", "-ec", rig.JoinPod(daemonsPod)+`exec fixture fs -source "$1" "$2"`, "sh", rig.TempDir(s.t), path)
	daemon.Await("ready")
	return daemon
}

func TestACauseIsFoundWithoutEBPF(t *testing.T) {
	t.Parallel()
	for cause, end := range map[string]func(s *scene, pod *corev1.Pod, daemon *rig.Process){
		"pod-deleted": func(s *scene, pod *corev1.Pod, daemon *rig.Process) {
			s.Do(s.t, http.MethodDelete, rig.PathOf(pod), nil)
			daemon.Kill()
		},
		// kubelet reports that after the agent has acted.
		"oom-killed": func(s *scene, pod *corev1.Pod, daemon *rig.Process) {
			daemon.Kill()
			rig.Eventually(s.t, "a deletion", func() bool { return len(s.proxy.Requests.Where(rig.Request.Removes)) > 0 })
			status := pod.Status.ContainerStatuses[0]
			s.Do(s.t, http.MethodPatch, rig.PathOf(pod)+"/status", fmt.Sprintf(`{"status":{"containerStatuses":[{"name":%q,"containerID":%q,`+
				`"state":{"terminated":{"reason":"OOMKilled","exitCode":137,"containerID":%[2]q}}}]}}`, status.Name, status.ContainerID))
		},
		// A rollout that follows a death is not its cause.
		"unknown": func(s *scene, pod *corev1.Pod, daemon *rig.Process) {
			daemon.Kill()
			s.settle()
			s.Do(s.t, http.MethodDelete, rig.PathOf(pod), nil)
			s.catchUp()
		},
	} {
		t.Run(cause, func(t *testing.T) {
			s := newScene(t)
			daemonsPod, user := s.Pod(daemonSet), s.Pod()
			daemon := s.servedFrom(daemonsPod, user)
			m := s.startIn(rig.NewFleet(t, api, 1), "--triggers=fanotify")
			rig.Eventually(t, "the agent to find the daemon", func() bool {
				return strings.Contains(fmt.Sprint(m.status("--what-if").Outlook(user.Name).Pods), daemonsPod.Name)
			})
			end(s, daemonsPod, daemon)
			var first rig.Incident
			rig.Eventually(t, "the cause", func() bool {
				if all := m.status("--history").Incidents; len(all) > 0 {
					first = all[0]
				}
				return first.Cause == cause
			})
			if cause != "unknown" {
				contains(t, first.Why, daemonsPod.Name)
			}
		})
	}
}

func TestAHungDaemonsProcessAndPodAreNamed(t *testing.T) {
	s := newScene(t)
	daemonsPod, user, beside := s.Pod(daemonSet), s.Pod(), s.Pod()
	daemon := s.servedFrom(daemonsPod, user)
	s.servedFrom(s.Pod(daemonSet), beside)
	m := s.startIn(rig.NewFleet(t, api, 1), quickly...)
	m.agent.AwaitConnections(2, "healthy")
	daemon.Pause()
	defer daemon.Kill()
	s.warned(user.UID, "FuseMountUnhealthy")
	rig.Eventually(t, "the daemon's name", func() bool { return m.status().Pod(user.Name).Daemon != "" })
	table, _, _ := rig.StatusText(t, api.Kubeconfig, m.flags...)
	contains(t, table, fmt.Sprint("PID ", daemon.PID), s.Namespace+"/"+daemonsPod.Name, "kubectl --kubeconfig='"+api.Kubeconfig+"' -n "+s.Namespace+" logs ")
}
