//go:build rig

package kind

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestRepairInPlace(t *testing.T) {
	// The chart can grant only the Secrets of a namespace that exists.
	informed := cluster.NewScene(t, cluster.Nodes[0])
	t.Cleanup(func() { reinstall(t) })
	reinstall(t, "config.repair=first", endlessWait(rig.Repairing), `config.driverSettings.repairing\.fixture\.test.remount=false`,
		"repairSecrets[0].namespace="+informed.Namespace, "repairSecrets[0].name="+grantedSecret)

	t.Run("any pod", func(t *testing.T) {
		together(t, scenarios{
			"on a direct volume, after SIGKILL":  anyPod(rig.Direct, false, syscall.SIGKILL),
			"on a direct volume, after SIGTERM":  anyPod(rig.Direct, false, syscall.SIGTERM),
			"on a staged volume, after SIGKILL":  anyPod(rig.Staged, false, syscall.SIGKILL),
			"on a staged volume, after SIGTERM":  anyPod(rig.Staged, false, syscall.SIGTERM),
			"on an inline volume, after SIGKILL": anyPod(rig.Staged, true, syscall.SIGKILL),
			"on an inline volume, after SIGTERM": anyPod(rig.Staged, true, syscall.SIGTERM),
		})
	})
	t.Run("in the container", func(t *testing.T) {
		together(t, scenarios{
			"each mount is as it was":                 mountsAsTheyWere,
			"a nested mount is never hidden":          nestedMount,
			"a driver's repair is reattached":         driversRepairReattached,
			"fifty deaths of a host mount":            fiftyDeaths,
			"a local volume survives a restart":       localVolumeReattached,
			"a process that keeps the mount is named": keptMount,
		})
	})
	t.Run("through the driver", func(t *testing.T) {
		together(t, scenarios{
			"a driver that hangs":                    failingDriver(rig.Direct, ".hang-calls", "not answered in time"),
			"a driver that fails":                    failingDriver(rig.Direct, ".refuse-publish", "told not to publish"),
			"a driver that publishes nothing":        failingDriver(rig.Direct, ".mount-nothing", "NodePublishVolume said OK"),
			"the requests are kubelet's":             func(t *testing.T, _ *rig.Scene) { sameRequests(t, informed) },
			"no Secret's value is revealed":          func(t *testing.T, s *rig.Scene) { secretStaysSecret(t, s, informed.Namespace) },
			"a Secret that is not granted":           secretNotGranted,
			"a driver that wants tokens":             driverWantsTokens,
			"a daemon in a sidecar":                  sidecarDaemon,
			"a daemon that keeps dying is let alone": remountsBackOff,
		})
	})
	t.Run("on a node of its own", func(t *testing.T) {
		all := scenarios{
			"a driver that stages nothing":          failingDriver(rig.Staged, ".mount-nothing", "NodeStageVolume said OK"),
			"pods come and go":                      podsComeAndGo(""),
			"pods come and go, as with SeaweedFS":   podsComeAndGo("unstage-fails-on-dead,remembers,removes-staging"),
			"an unstage that leaves the dead mount": leftDeadByUnstage,
		}
		for _, call := range []string{"NodeUnstageVolume", "NodeStageVolume", "NodePublishVolume"} {
			all["the agent is killed before "+call], all["the agent is killed after "+call] = killedAt("before-"+call), killedAt("after-"+call)
		}
		oneANode(t, all)
	})
	t.Run("the agents are paused during NodeUnstageVolume", func(t *testing.T) { pausedInAnUnstage(t, wholeNode(t, cluster.Nodes[1])) })
}

// reinstall gives the cluster new agents, which have read their configuration at once.
func reinstall(t *testing.T, more ...string) {
	t.Helper()
	cluster.Install(t, slices.Concat(values, more, []string{"podAnnotations.release=" + rig.Unique("next")})...)
	awaitOnlyNewAgents(t)
}

func awaitOnlyNewAgents(t *testing.T) {
	t.Helper()
	cluster.AwaitRollout(t, "fusewatch", "fusewatch")
	rig.Eventually(t, "the old agents to go", func() bool {
		return len(rig.Get[corev1.PodList](t, cluster.API, rig.In("fusewatch", "pods")).Items) == len(cluster.Nodes)
	})
}

// awaitRepaired waits for the agent's word, and then sees that the same container reads and writes.
func awaitRepaired(s *rig.Scene, pod rig.PodHistory, volume string) {
	s.T.Helper()
	s.AwaitEvent(s.T, s.Namespace, pod.UID, "FuseRepairedInPlace")
	s.AwaitStillWorking(pod, volume)
	if now := s.Pods.Get(pod.UID); !now.Deleted.IsZero() || restartsOf(now) != restartsOf(pod) {
		s.T.Errorf("pod %s was deleted or restarted", pod.Name)
	}
}

func restartsOf(pod rig.PodHistory) (count int32) {
	for _, status := range pod.Status.ContainerStatuses {
		count += status.RestartCount
	}
	return count
}

// processOf returns the ID on the node of the app in one of a pod's containers, or nothing.
func processOf(s *rig.Scene, pod rig.PodHistory, container string) string {
	s.T.Helper()
	for _, status := range s.Pods.Get(pod.UID).Status.ContainerStatuses {
		if _, id, started := strings.Cut(status.ContainerID, "://"); started && status.Name == container {
			return s.Exec(s.T, s.Node, "grep -ls "+id+" /proc/[0-9]*/cgroup | cut -d/ -f3 | head -n 1")
		}
	}
	return ""
}

// restartContainer kills a pod's app, and waits for the next.
func restartContainer(s *rig.Scene, pod rig.PodHistory) {
	s.T.Helper()
	before := restartsOf(s.Pods.Get(pod.UID))
	s.Signal(s.T, s.Node, syscall.SIGKILL, processOf(s, pod, "app"))
	rig.Eventually(s.T, pod.Name+" to restart", func() bool {
		now := s.Pods.Get(pod.UID)
		return restartsOf(now) > before && now.Status.ContainerStatuses[0].State.Running != nil
	})
}

// awaitNoSeal looks beneath the mounts of the scene's pods, and of a staged volume.
func awaitNoSeal(s *rig.Scene, volume string) {
	s.T.Helper()
	folders := s.Staging(volume)
	for _, pod := range s.Pods.Where(func(rig.PodHistory) bool { return true }) {
		folders += " /var/lib/kubelet/pods/" + string(pod.UID) + "/volumes/*csi/*"
	}
	script := fmt.Sprintf(`unshare -m sh -ec 'mount --bind /var/lib/kubelet /var/lib/kubelet; for folder in %s; do touch -c $folder/mount $folder/globalmount; done'`, folders)
	rig.Eventually(s.T, "no directory to be immutable", func() bool { return s.Succeeds(script) })
}

// clearAndWantNothingLeft deletes the scene's pods.
func clearAndWantNothingLeft(s *rig.Scene, volume string) {
	s.T.Helper()
	s.Clear()
	left := fmt.Sprintf(`pgrep -f '/fixture/%s ' || grep %s /proc/mounts`, strings.Replace(volume, "-", "[-]", 1), s.Staging(volume))
	for _, pod := range s.Pods.Where(func(rig.PodHistory) bool { return true }) {
		left += " || grep " + string(pod.UID) + " /proc/mounts"
	}
	rig.Eventually(s.T, "no mount and no daemon to be left", func() bool { return !s.Succeeds(left) })
}

// ownedByAnOperator gives a pod a controller of a kind that is not in ownerKinds.
func ownedByAnOperator(s *rig.Scene) rig.PodOption {
	s.T.Helper()
	owner := rig.Create(s.T, s.API, rig.In(s.Namespace, "configmaps"), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: rig.Unique("operator")}})
	return func(p *corev1.Pod) {
		p.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID, Controller: new(true)}}
	}
}

// On SIGTERM, bindfs unmounts its own mount point.
func anyPod(driver string, inline bool, signal syscall.Signal) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(driver, "daemon", "bindfs")
		use := rig.UsingClaim(volume)
		if inline {
			attributes := map[string]string{"name": volume, "daemon": "bindfs"}
			use = rig.Using(corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{Driver: driver, VolumeAttributes: attributes}}, corev1.VolumeMount{})
		}
		var pods []rig.PodHistory
		for _, w := range []*rig.Workload{s.BarePod(use), s.Job(nil, use), s.BarePod(use, ownedByAnOperator(s)), s.Deployment(1, use)} {
			pods = append(pods, w.AwaitWorking(nil, volume)...)
		}
		s.Signal(t, s.Node, signal, s.Daemons(t, s.Node, volume))
		for _, pod := range pods {
			awaitRepaired(s, pod, volume)
		}
		wantDeletes(t, s, 0)
		awaitNoSeal(s, volume)
		clearAndWantNothingLeft(s, volume)
	}
}
