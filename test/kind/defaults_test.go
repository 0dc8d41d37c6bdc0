//go:build rig

package kind

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestTheDefaults(t *testing.T) {
	// The chart can grant only the Secrets of a namespace that exists.
	granted := cluster.NewScene(t, cluster.Nodes[0])
	t.Cleanup(func() { reinstall(t) })
	cluster.Install(t, "repairSecrets[0].namespace="+granted.Namespace, "repairSecrets[0].name="+grantedSecret)
	awaitOnlyNewAgents(t)
	// These time a repair. Beside all the others, on two cores, they would time the wait for a processor.
	t.Run("no wait", func(t *testing.T) {
		together(t, scenarios{"for a unit that is not there": noWaitForAUnit, "for a driver's later repair": noWaitForTheDriver})
	})
	together(t, scenarios{
		"every kind of pod on one staged volume":      func(t *testing.T, s *rig.Scene) { everyKind(t, s, createSecret(granted, grantedSecret)) },
		"with no right to the Secret, files block it": blockedByFiles,
		"a container that keeps a file is restarted":  restartedContainer,
		"a plugin that is not ready at first":         unreadyPlugin,
		"a driver's own mount, after SIGKILL":         driversOwnMount(syscall.SIGKILL),
		"a driver's own mount, after SIGTERM":         driversOwnMount(syscall.SIGTERM),
		"kubelet publishes, as for Mountpoint":        publishedByKubelet(rig.LikeMountpoint, mountpointVolume...),
		"so it does for blob, which is staged":        publishedByKubelet(rig.LikeBlob, "quirks", "needs-token"),
		"and for blob with workload identity":         publishedByKubelet(rig.LikeBlob, "quirks", "needs-token,stages-nothing"),
		"kubelet's publish fails at first":            kubeletsPublishFailsAtFirst,
		"a sidecar that mounts on an emptyDir":        sidecarOnEmptyDir,
		"a DaemonSet that mounts on its own hostPath": daemonOnItsHostPath,
	})
}

// keepingFiles has the app write to an emptyDir as well. It comes after the volume.
var keepingFiles = rig.Using(rig.EmptyDir(), corev1.VolumeMount{})

// recordFile returns a check that a pod still has the first file that it wrote to its emptyDir.
func recordFile(s *rig.Scene, pod rig.PodHistory) (wantKept func()) {
	s.T.Helper()
	stat := fmt.Sprintf("stat -c '%%i %%y' /var/lib/kubelet%s/%s.ok", rig.EmptyDirPath(pod.Pod), pod.UID)
	rig.Eventually(s.T, "the pod's file", func() bool { return s.Succeeds(stat) })
	before := s.Exec(s.T, s.Node, stat)
	return func() {
		s.T.Helper()
		if !s.Pods.Get(pod.UID).Deleted.IsZero() || s.Exec(s.T, s.Node, stat) != before {
			s.T.Errorf("pod %s has lost its file", pod.Name)
		}
	}
}

func stagedWith(s *rig.Scene, secret *corev1.SecretReference) string {
	s.T.Helper()
	return s.NewVolume(s.T, s.Namespace, rig.Staged, nil, func(spec *corev1.PersistentVolumeSpec) { spec.CSI.NodeStageSecretRef = secret })
}

func awaitEach(volume string, workloads ...*rig.Workload) (pods []rig.PodHistory) {
	for _, w := range workloads {
		pods = append(pods, w.AwaitWorking(nil, volume)...)
	}
	return pods
}

func everyKind(t *testing.T, s *rig.Scene, secret *corev1.SecretReference) {
	volume := stagedWith(s, secret)
	use := rig.UsingClaim(volume)
	plain := s.Deployment(1, use, rig.With(rig.EmptyDir(), rig.At("/unused")))
	repaired := awaitEach(volume, s.Deployment(1, use, keepingFiles), s.StatefulSet(use, keepingFiles), s.StatefulSet(use), s.Job(nil, use), s.BarePod(use),
		s.Deployment(1, use, rig.Annotation("karpenter.sh/do-not-disrupt", "true")))
	checks := []func(){recordFile(s, repaired[0]), recordFile(s, repaired[1])}
	old := killAndHeal(plain, volume)[0]
	for _, pod := range repaired {
		awaitRepaired(s, pod, volume)
	}
	for _, wantKept := range checks {
		wantKept()
	}
	if told := s.AwaitEvent(t, s.Namespace, old.UID, "FusePodDeleted").Message; strings.Contains(told, "held") {
		t.Errorf("the deletion took the taint: %s", told)
	}
	wantDeletes(t, s, 1)
}

func blockedByFiles(t *testing.T, s *rig.Scene) {
	volume := stagedWith(s, createSecret(s, "other"))
	use := rig.UsingClaim(volume)
	workloads := []*rig.Workload{s.Deployment(1, use, keepingFiles), s.Deployment(1, use), s.StatefulSet(use)}
	old := awaitEach(volume, workloads...)
	wantKept := recordFile(s, old[0])
	forecast := s.Status(t, "--what-if", "--namespace", s.Namespace).Pod(old[0].Name)
	contains(t, forecast.Reason+forecast.NextStep, "LocalData", "create rolebinding")
	contains(t, fmt.Sprint(forecast.NextSteps), "fusewatch.io/action=delete")

	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodSpared", "[LocalData]", "Next step: let the agents read", "fusewatch.io/action=delete")
	s.AwaitEvent(t, s.Namespace, old[1].UID, "FusePodSpared", "[UserInTheWay]", old[0].Name, "Next step: let the agents read", "fusewatch.io/action=delete")
	wantDeletes(t, s, 0)
	wantKept()
	s.Kubectl(t, "-n", s.Namespace, "annotate", "pod", old[0].Name, "fusewatch.io/action=delete")
	for _, w := range workloads {
		w.AwaitWorking(old, volume)
	}
}

func restartedContainer(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	pod := s.Deployment(1, rig.UsingClaim(volume), keepingFiles, rig.Flags("-keep", "file"), func(p *corev1.Pod) {
		p.Spec.Containers = append(p.Spec.Containers, corev1.Container{
			Name: "other", Image: "fixture:test", Args: []string{"app"}, VolumeMounts: p.Spec.Containers[0].VolumeMounts,
		})
	}).AwaitWorking(nil, volume)[0]
	wantKept := recordFile(s, pod)
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseContainerRestarted")
	s.AwaitStillWorking(pod, volume)
	wantKept()
	now := s.Pods.Get(pod.UID)
	if last := now.Status.ContainerStatuses[0].LastTerminationState.Terminated; restartsOf(now) != 1 || last == nil || last.ExitCode != 128+int32(syscall.SIGTERM) {
		t.Errorf("want one restart, after SIGTERM: %+v", now.Status.ContainerStatuses)
	}
}

func unreadyPlugin(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	pod := s.StatefulSet(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	s.Touch(volume+"/.refuse-publish", "yes")
	s.Kill(t, s.Node, volume)
	rig.Eventually(t, "two more calls", func() bool { return len(callsFor(s, volume, "NodePublishVolume")) > 2 })
	s.Touch(volume+"/.refuse-publish", "")
	awaitRepaired(s, pod, volume)
}

func driversOwnMount(signal syscall.Signal) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		folder := rig.Unique("own")
		plugin, driver := s.StartOwnDriver(folder)
		use, contents := rig.UsingClaim(s.Volume(driver)), folder+"/sub"
		deployment, bare := s.Deployment(1, use), s.BarePod(use)
		old, oldPlugin := awaitEach(contents, deployment, bare), plugin.History()[0]
		s.Signal(t, s.Node, signal, s.Daemons(t, s.Node, folder))
		deployment.AwaitWorking(old, contents)
		awaitRepaired(s, old[1], contents)
		s.AwaitEvent(t, s.Namespace, oldPlugin.UID, "FuseDriverReplaced")
		if all := plugin.History(); len(all) != 2 || s.DeleteAsked(old[0]).Before(all[1].Seen) {
			t.Errorf("the driver has had %d pods, or its user was deleted before the second", len(all))
		}
		// The pods can end only while their driver is there.
		remove(deployment)
		remove(bare)
	}
}

// A unit would get 3 s. One quicker repair shows that there is no such wait, however busy the node is for the others.
func noWaitForAUnit(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.LikeS3, "quirks", "unstage-leaves-dead,publish-restages")
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	for range 4 {
		killed := s.Kill(t, s.Node, volume)
		s.AwaitStillWorking(pod, volume)
		if s.FirstUse(volume, pod.UID).Sub(killed) < 2900*time.Millisecond {
			return
		}
	}
	t.Error("each repair has taken 3 s")
}

// The profile gives SeaweedFS 45 s, and its own repair does not come at all here.
func noWaitForTheDriver(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.LikeSeaweedFS, "quirks", "unstage-fails-on-dead,remembers,removes-staging")
	pods := awaitEach(volume, s.Deployment(1, rig.UsingClaim(volume)), s.BarePod(rig.UsingClaim(volume)))
	for range 2 {
		killed := s.Kill(t, s.Node, volume)
		for _, pod := range pods {
			s.AwaitStillWorking(pod, volume)
			if took := s.FirstUse(volume, pod.UID).Sub(killed); took > 19*time.Second {
				t.Fatalf("pod %s has waited for %v", pod.Name, took)
			}
		}
	}
	wantDeletes(t, s, 0)
}

// servesOn has a container run the fixture's daemon on the very path of a pod's first volume.
func servesOn(volume string) corev1.Container {
	return corev1.Container{
		Name: "daemon", Image: "fixture:test", Args: []string{"fs", "-source", "/fixture/" + volume, "/shared"}, SecurityContext: &corev1.SecurityContext{Privileged: new(true)},
		VolumeMounts: []corev1.VolumeMount{{Name: "v0", MountPath: "/shared", MountPropagation: new(corev1.MountPropagationBidirectional)}, {Name: "v1", MountPath: "/fixture"}},
	}
}

func sidecarOnEmptyDir(t *testing.T, s *rig.Scene) {
	volume := rig.Unique("sidecar")
	s.Touch(volume+"/file", "text")
	pod := s.Deployment(1, rig.Using(rig.EmptyDir(), propagated), rig.With(rig.HostPath("/fixture"), rig.At("/fixture")), func(p *corev1.Pod) {
		p.Spec.Containers = append(p.Spec.Containers, servesOn(volume))
	}).AwaitWorking(nil, volume)[0]
	// The app may have written there before the sidecar's first mount.
	beneath := fmt.Sprintf(`unshare -m sh -c 'mount --bind /var/lib/kubelet /var/lib/kubelet; ls -lA --full-time /var/lib/kubelet%s'`, rig.EmptyDirPath(pod.Pod))
	before := s.Exec(t, s.Node, beneath)
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountCleared")
	s.AwaitStillWorking(pod, volume)
	if after := s.Exec(t, s.Node, beneath); after != before {
		t.Errorf("the app has written to the node's disk:\n%s", after)
	}
	wantDeletes(t, s, 0)
	clearAndWantNothingLeft(s, volume)
}

func daemonOnItsHostPath(t *testing.T, s *rig.Scene) {
	volume := rig.Unique("host")
	path := "/mnt/other/" + volume
	s.Exec(t, s.Node, "mkdir -p "+path+" /fixture/"+volume)
	t.Cleanup(func() { s.Succeeds("while umount -l " + path + "; do :; done") })
	daemon := s.DaemonSet(rig.ToleratesTaint, rig.With(rig.HostPath(path), rig.At("/shared")), rig.With(rig.HostPath("/fixture"), rig.At("/fixture")), func(p *corev1.Pod) {
		p.Spec.Containers = []corev1.Container{servesOn(volume)}
	}).AwaitWorking(nil)[0]
	rig.Eventually(t, "the mount", func() bool { return s.Succeeds("mountpoint " + path) })
	user := s.Deployment(1, rig.Using(rig.HostPath(path), corev1.VolumeMount{})).AwaitWorking(nil, volume)[0]
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, daemon.UID, "FuseMountCleared", path)
	awaitRepaired(s, user, volume)
	wantDeletes(t, s, 0)
}
