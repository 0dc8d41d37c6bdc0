//go:build rig

package kind

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestTheMorningAfter(t *testing.T) {
	t.Cleanup(func() { reinstall(t) })
	reinstall(t, "config.abortHungAfter=0s", "scanInterval=1s", "triggers={fanotify}")
	var namespaces rig.Log[string]
	t.Run("in the night", func(t *testing.T) {
		noted := func(scenario func(*testing.T, *rig.Scene)) func(*testing.T, *rig.Scene) {
			return func(t *testing.T, s *rig.Scene) {
				namespaces.Add(s.Namespace)
				scenario(t, s)
			}
		}
		together(t, scenarios{
			"a driver's pod is rolled":                noted(daemonsPodRolled),
			"a daemon's container runs out of memory": noted(daemonOutOfMemory),
			"a daemon hangs":                          noted(hungDaemonIsNamed),
		})
	})
	history := func() []rig.Incident {
		return slices.DeleteFunc(cluster.Status(t, "--history").Incidents, func(i rig.Incident) bool { return !slices.Contains(namespaces.All(), i.Pods[0].Namespace) })
	}
	before := history()
	reinstall(t)
	if after := history(); len(after) != len(before) || len(after) < len(namespaces.All()) {
		t.Errorf("an upgrade has made\n%+v of\n%+v", after, before)
	}
}

func awaitCause(s *rig.Scene, cause string) (found rig.Incident) {
	s.T.Helper()
	rig.Eventually(s.T, "a healed incident with the cause "+cause, func() bool {
		if all := s.Status(s.T, "--history", "--node", s.Node, "-n", s.Namespace).Incidents; len(all) > 0 {
			found = all[0]
		}
		return found.Cause == cause && found.Healed
	})
	return found
}

func awaitDaemonFound(s *rig.Scene, user rig.PodHistory, daemonsPod string) {
	s.T.Helper()
	rig.Eventually(s.T, "the agent to find the daemon", func() bool {
		return strings.Contains(fmt.Sprint(s.Status(s.T, "--what-if", "--node", s.Node).Outlook(user.Name).Pods), "/"+daemonsPod)
	})
}

func daemonsPodRolled(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "service")
	old := s.PodOn(t, s.Node, "app="+rig.Mounter)
	awaitDaemonFound(s, s.Deployment(1, rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0], old.Name)
	replaceMounter(s)
	contains(t, awaitCause(s, "pod-deleted").Why, old.Name)
}

func daemonOutOfMemory(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "sidecar")
	w := s.Deployment(1, rig.Annotated("report"), rig.UsingClaim(volume), untilTold(volume), servedBySidecar(volume), func(p *corev1.Pod) {
		p.Spec.InitContainers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
	})
	pod := w.AwaitWorking(nil, volume)[0]
	awaitDaemonFound(s, pod, pod.Name)
	s.Touch(volume+"/.fault", "grow")
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared")
	s.Touch(volume+"/.fault", "")
	s.Kubectl(t, "-n", s.Namespace, "annotate", "pod", pod.Name, "--overwrite", "fusewatch.io/action=delete")
	contains(t, awaitCause(s, "oom-killed").Why, pod.Name)
}

func hungDaemonIsNamed(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.UsingClaim(volume))
	old, daemon := w.AwaitWorking(nil, volume), s.Daemons(t, s.Node, volume)
	s.Signal(t, s.Node, syscall.SIGSTOP, daemon)
	defer s.Succeeds("kill -CONT " + daemon)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FuseMountUnhealthy")
	row := s.Status(t, "--node", s.Node, "-n", s.Namespace).Pod(old[0].Name)
	if contains(t, row.Daemon, "PID "+daemon, s.PodOn(t, s.Node, "app="+rig.Direct).Name); len(row.NextSteps) != 2 || !strings.Contains(row.NextSteps[0].Command, " logs ") {
		t.Fatalf("the pod's row is %+v", row)
	}
	s.Paste(t, rig.TempDir(t), row.NextSteps[0].Command)
	s.Exec(t, s.Node, row.NextSteps[1].OnNode)
	w.AwaitWorking(old, volume)
	awaitCause(s, "unknown")
}
