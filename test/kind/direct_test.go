//go:build rig

package kind

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestVolumesThatAreNotStaged(t *testing.T) {
	together(t, scenarios{
		"a killed daemon's pod is healed":               killedDaemon,
		"an inline volume is healed":                    inlineVolume,
		"a subPath is healed":                           subPath,
		"a pod with two dead volumes gets one DELETE":   twoVolumes,
		"a crash-looping container is healed":           crashLoop,
		"a container that keeps a dead mount is healed": hostPathRepaired,
		"a repair that reaches the container spares it": containerRepaired,
		"a repair that misses a subPath does not":       subPathNotRepaired,
		"replacements whose daemons die are backed off": dyingReplacements,
		"an inherited mount gets one more round":        inheritedMount,
		"a Job that ignores disruptions completes":      tolerantJob,
		"a sidecar's pod is not advised a repair":       sidecarIsNotAdvisedARepair,
		"another Job is reported unless it opts in":     otherJobs,
		"a Job that succeeds with its sidecar is left":  finishingJob(0),
		"a Job that fails with its sidecar is left":     finishingJob(1),
	})
	t.Cleanup(func() {
		if failures, _ := filepath.Glob(cluster.Shared + "/unmount-failed-*"); len(failures) > 0 {
			t.Errorf("an unmount failed: %s", rig.Read(t, failures[0]))
		}
	})
}

func killedDaemon(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	old := killAndHeal(s.Deployment(1, rig.UsingClaim(volume)), volume)[0]
	s.AwaitEvent(t, s.Namespace, old.UID, "FusePodDeleted", volume, rig.Direct)
	s.AwaitEvent(t, s.Namespace, old.OwnerReferences[0].UID, "FuseHealed")
	if events := s.Events(t, s.Namespace, old.UID); len(events) != 1 {
		t.Errorf("the pod has %d Events, want 1", len(events))
	}
	wantDeletes(t, s, 1)
}

func inlineVolume(t *testing.T, s *rig.Scene) {
	name := rig.Unique("inline")
	// An inline volume is never staged, whatever its driver does with others.
	source := corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{Driver: rig.Staged, VolumeAttributes: map[string]string{"name": name}}}
	killAndHeal(s.Deployment(1, rig.Using(source, corev1.VolumeMount{})), name)
	wantDeletes(t, s, 1)
}

func subPath(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.Using(rig.Claim(volume), corev1.VolumeMount{SubPath: "sub"}))
	old := w.AwaitWorking(nil, volume+"/sub")
	s.Kill(t, s.Node, volume)
	w.AwaitWorking(old, volume+"/sub")
	wantDeletes(t, s, 1)
}

func twoVolumes(t *testing.T, s *rig.Scene) {
	a, b := s.Volume(rig.Direct), s.Volume(rig.Direct)
	w := s.Deployment(1, rig.UsingClaim(a), rig.UsingClaim(b))
	old := w.AwaitWorking(nil, a, b)
	s.Signal(t, s.Node, syscall.SIGKILL, s.Daemons(t, s.Node, a)+" "+s.Daemons(t, s.Node, b))
	w.AwaitWorking(old, a, b)
	wantDeletes(t, s, 1)
}

// The driver's wait gives the container the time to crash.
func crashLoop(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Repairing)
	w := s.Deployment(1, rig.UsingClaim(volume), rig.Flags("-crash"))
	old := w.AwaitWorking(nil, volume)
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "the container to be down before the deletion", func() bool {
		pod := s.Pods.Get(old[0].UID)
		return pod.Deleted.IsZero() && pod.Status.ContainerStatuses[0].State.Running == nil
	})
	w.AwaitWorking(old, volume)
}

// repair does what a driver that repairs its mounts does, with a daemon on the node itself.
func repair(s *rig.Scene, volume, path, before string) {
	s.T.Helper()
	s.Exec(s.T, s.Node, fmt.Sprintf(`%s
		mkfifo /tmp/%[2]s; setsid /fixture/fixture fs -source /fixture/%[2]s %[3]s >/tmp/%[2]s 2>&1 &
		read -r _ </tmp/%[2]s`, before, volume, path))
}

func hostPathRepaired(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.UsingClaim(volume))
	old := w.AwaitWorking(nil, volume)
	daemon, path := s.Daemons(t, s.Node, volume), hostPath(old[0], volume)
	repair(s, volume, path, "umount "+path)
	s.AwaitStillWorking(old[0], volume)
	s.Signal(t, s.Node, syscall.SIGKILL, daemon)
	w.AwaitWorking(old, volume)
	wantDeletes(t, s, 1)
}

var propagated = corev1.VolumeMount{MountPropagation: new(corev1.MountPropagationHostToContainer)}

func containerRepaired(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Repairing)
	pod := s.Deployment(1, rig.Using(rig.Claim(volume), propagated)).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	// A repair that comes before the agent has looked leaves it nothing to tell.
	rig.Eventually(t, "the agent to wait for the driver", func() bool { return len(agentLog(s, pod.Name)) > 0 })
	repair(s, volume, hostPath(pod, volume), "")
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountRepaired")

	// A pod whose wait began later is deleted, so the first one's has passed.
	later := s.Volume(rig.Repairing)
	killAndHeal(s.Deployment(1, rig.UsingClaim(later)), later)
	s.AwaitStillWorking(pod, volume)
	wantDeletes(t, s, 1)
}

func subPathNotRepaired(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Repairing)
	w := s.Deployment(1, rig.Using(rig.Claim(volume), propagated), func(p *corev1.Pod) {
		app := &p.Spec.Containers[0]
		app.VolumeMounts, app.Args = append(app.VolumeMounts, corev1.VolumeMount{Name: "v0", MountPath: "/sub", SubPath: "sub"}), append(app.Args, "/sub")
	})
	old := w.AwaitWorking(nil, volume, volume+"/sub")
	died := s.Kill(t, s.Node, volume)
	repair(s, volume, hostPath(old[0], volume), "")
	w.AwaitWorking(old, volume, volume+"/sub")
	if waited := s.Pods.Get(old[0].UID).Deleted.Sub(died); waited.Seconds() < 20 {
		t.Errorf("the pod was deleted after %v, within its driver's wait", waited)
	}
}

func dyingReplacements(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Deployment(1, rig.UsingClaim(volume))
	first := w.AwaitWorking(nil, volume)[0]
	s.Touch(volume+"/.fault", "die")
	w.Kill(t, w.Node, volume)
	w.AwaitEvent(t, w.Namespace, first.OwnerReferences[0].UID, "FuseBackingOff")
	rig.Eventually(t, "a round after the pause", func() bool { return w.Deletes() >= 4 && len(w.History()) >= 5 })
	history := w.History()
	if pause := s.DeleteAsked(history[3]).Sub(s.DeleteAsked(history[2])); pause.Seconds() < 9 {
		t.Errorf("the fourth round came %v after the third", pause)
	}
	s.Touch(volume+"/.fault", "")
	awaitCured(w, first, volume)
}

// awaitCured waits until the newest pod works, and its owner has been told.
func awaitCured(w *rig.Workload, first rig.PodHistory, volume string) {
	w.T.Helper()
	var healed rig.PodHistory
	rig.Eventually(w.T, "an Event that says so", func() bool {
		healed = w.History()[len(w.History())-1]
		return !w.FirstUse(volume, healed.UID).IsZero() &&
			slices.ContainsFunc(w.Events(w.T, w.Namespace, first.OwnerReferences[0].UID), func(e corev1.Event) bool { return e.Reason == "FuseHealed" })
	})
	w.AwaitStillWorking(healed, volume)
}

func inheritedMount(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "shared")
	w := s.Deployment(1, rig.UsingClaim(volume))
	first := w.AwaitWorking(nil, volume)[0]
	died := s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, first.OwnerReferences[0].UID, "FuseBackingOff")
	rig.Eventually(t, "one more round", func() bool { return len(w.History()) >= 3 })
	rig.Throughout(t, 15*time.Second, "no third round comes", func() bool { return len(w.History()) == 3 })
	if pause := s.DeleteAsked(w.History()[1]).Sub(died); pause.Seconds() < 10 {
		t.Errorf("the second round came %v after the death", pause)
	}
	s.AwaitEvent(t, s.Namespace, first.OwnerReferences[0].UID, "FuseBackingOff", "NotHelping")
	wantDeletes(t, s, 2)
	s.Exec(t, s.Node, "umount /var/lib/kubelet/plugins/"+rig.Direct+"/"+volume)
	awaitCured(w, first, volume)
}

// untilTold has the app exit with the status that the test writes to VOLUME.exit.
func untilTold(volume string) rig.PodOption {
	return func(p *corev1.Pod) {
		rig.With(rig.HostPath("/fixture"), rig.At("/fixture"))(p)
		rig.Flags("-exit-file", "/fixture/"+volume+".exit")(p)
	}
}

func awaitJob(t *testing.T, w *rig.Workload, want batchv1.JobConditionType) {
	t.Helper()
	rig.Eventually(t, "the Job to be "+string(want), func() bool {
		return slices.ContainsFunc(rig.Get[batchv1.Job](t, w.API, w.Path).Status.Conditions, func(c batchv1.JobCondition) bool { return c.Type == want })
	})
}

func tolerantJob(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	w := s.Job(rig.IgnoreDisruptions, rig.UsingClaim(volume), untilTold(volume))
	old := killAndHeal(w, volume)[0]
	if !hasCondition(s.Pods.Get(old.UID), corev1.DisruptionTarget) {
		t.Error("the pod was not marked DisruptionTarget")
	}
	s.Touch(volume+".exit", "0")
	awaitJob(t, w, batchv1.JobComplete)
}

func otherJobs(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	plain := s.Job(nil, rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	optedIn := s.Job(nil, rig.UsingClaim(volume), rig.Annotated("delete")).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, plain.UID, "FusePodSpared", "JobWouldFail")
	s.AwaitEvent(t, s.Namespace, optedIn.UID, "FusePodDeleted")
	wantDeletes(t, s, 1)
}

// servedBySidecar comes after untilTold, whose mount it shares.
func servedBySidecar(volume string) rig.PodOption {
	return func(p *corev1.Pod) {
		p.Spec.InitContainers = []corev1.Container{{
			Name: "daemon", Image: "fixture:test", RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
			Args:         []string{"fs", "-source", "/fixture/" + volume, "-socket", "/fixture/" + volume + ".sock"},
			VolumeMounts: p.Spec.Containers[0].VolumeMounts[1:],
		}}
	}
}

func finishingJob(status int) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(rig.Direct, "daemon", "sidecar")
		w := s.Job(rig.IgnoreDisruptions, rig.UsingClaim(volume), untilTold(volume), servedBySidecar(volume))
		pod := w.AwaitWorking(nil, volume)[0]
		s.Touch(volume+".exit", fmt.Sprint(status))
		awaitJob(t, w, []batchv1.JobConditionType{batchv1.JobComplete, batchv1.JobFailed}[status])
		rig.Eventually(t, "kubelet to unmount", func() bool { return s.Exec(t, s.Node, "grep -c "+string(pod.UID)+" /proc/mounts || true") == "0" })
		for _, request := range s.Audit(t, s.Namespace) {
			if request.ObjectRef.Resource == "pods" {
				t.Errorf("the agent sent %+v", request)
			}
		}
	}
}

func TestTheAgentsOfTwoNodesKeepToTheirOwn(t *testing.T) {
	here, there := cluster.NewScene(t, cluster.Nodes[0]), cluster.Nodes[1]
	volume := here.Volume(rig.Direct)
	far := here.Deployment(1, rig.UsingClaim(volume), rig.On(there)).AwaitWorking(nil, volume)[0]
	deaths, served := rig.FindMetric(cluster.Metrics(t, there), "fusewatch_deaths_total")

	// The nodes share a kernel, so both agents see this connection end.
	near := here.Deployment(1, rig.UsingClaim(volume))
	event, kills := killUntilATriggerSeesIt(here, func() rig.PodHistory { return killAndHeal(near, volume)[0] })
	here.AwaitStillWorking(far, volume)
	wantDeletes(t, here, kills)
	if now, still := rig.FindMetric(cluster.Metrics(t, there), "fusewatch_deaths_total"); !served || !still || now != deaths || event.Source.Host != here.Node {
		t.Errorf("the other node's agent counted %v deaths more", now-deaths)
	}
}

// A repair could not help, so switching it on is no advice.
func sidecarIsNotAdvisedARepair(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "sidecar")
	pod := s.BarePod(rig.UsingClaim(volume), untilTold(volume), servedBySidecar(volume)).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	if told := s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared", "Next step").Message; strings.Contains(told, "fallback") {
		t.Errorf("the pod is told: %s", told)
	}
}
