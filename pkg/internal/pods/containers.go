package pods

import (
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// addMounts fills in how a pod's containers have one of its volumes.
func addMounts(volume *policy.PodVolume, pod *corev1.Pod, name string) {
	add := func(container *corev1.Container, statuses []corev1.ContainerStatus, duringInit bool) {
		status, before := statusOfContainer(container.Name, statuses), len(volume.Mounts)
		for _, mount := range container.VolumeMounts {
			if mount.Name == name {
				volume.Mounts = append(volume.Mounts, trimMount(mount, container, status, duringInit))
			}
		}
		if len(volume.Mounts) == before && !duringInit {
			volume.HasBystander, volume.BystanderEnded = true, policy.Latest(volume.BystanderEnded, lastEnded(status))
		}
	}
	for i := range pod.Spec.InitContainers {
		container := &pod.Spec.InitContainers[i]
		isSidecar := container.RestartPolicy != nil && *container.RestartPolicy == corev1.ContainerRestartPolicyAlways
		add(container, pod.Status.InitContainerStatuses, !isSidecar)
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i], pod.Status.ContainerStatuses, false)
	}
}

func trimMount(mount corev1.VolumeMount, container *corev1.Container, status corev1.ContainerStatus, duringInit bool) policy.VolumeMount {
	m := policy.VolumeMount{Path: path.Join("/", mount.MountPath), SubPath: mount.SubPath, Propagation: propagationOf(mount), DuringInit: duringInit, Running: status.State.Running != nil}
	if m.Propagation != policy.NoPropagation {
		m.Container = containerID(status.ContainerID)
	}
	if !duringInit {
		m.Hides = mountInside(m.Path, container)
	}
	return m
}

func allContainers(pod *corev1.Pod) []corev1.Container {
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, ephemeral := range pod.Spec.EphemeralContainers {
		containers = append(containers, corev1.Container(ephemeral.EphemeralContainerCommon))
	}
	return containers
}

func followsHost(pod *corev1.Pod) bool {
	propagates := func(mount corev1.VolumeMount) bool { return propagationOf(mount) != policy.NoPropagation }
	return slices.ContainsFunc(allContainers(pod), func(c corev1.Container) bool { return slices.ContainsFunc(c.VolumeMounts, propagates) })
}

func trimContainers(pod *corev1.Pod) (all []fault.Container) {
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
	for i, container := range allContainers(pod) {
		status := statusOfContainer(container.Name, statuses)
		isRegular := i >= len(pod.Spec.InitContainers) && i < len(pod.Spec.InitContainers)+len(pod.Spec.Containers)
		restarts := isRegular && pod.Spec.RestartPolicy == corev1.RestartPolicyAlways
		if own := container.RestartPolicy; own != nil {
			restarts = *own == corev1.ContainerRestartPolicyAlways
		}
		all = append(all, fault.Container{
			Name: container.Name, ID: containerID(status.ContainerID), MountPaths: mountPaths(&container), Running: status.State.Running != nil, Restarts: restarts,
		})
	}
	return all
}

func oomKilled(pod *corev1.Pod) (ids []string) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		for _, ended := range []*corev1.ContainerStateTerminated{status.State.Terminated, status.LastTerminationState.Terminated} {
			if ended != nil && ended.Reason == "OOMKilled" && containerID(ended.ContainerID) != "" {
				ids = append(ids, containerID(ended.ContainerID))
			}
		}
	}
	return ids
}

func containerID(url string) string {
	_, id, _ := strings.Cut(url, "://")
	return id
}

// mountPaths lists where kubelet has something mounted in a container.
func mountPaths(container *corev1.Container) []string {
	paths := []string{container.TerminationMessagePath, "/etc/hosts"}
	for _, mount := range container.VolumeMounts {
		paths = append(paths, mount.MountPath)
	}
	for _, device := range container.VolumeDevices {
		paths = append(paths, device.DevicePath)
	}
	return paths
}

// mountInside returns one of the mounts that a container has below a path, or nothing.
func mountInside(folder string, container *corev1.Container) string {
	for _, other := range mountPaths(container) {
		for _, inner := range policy.Spellings(path.Join("/", other)) {
			encloses := func(outer string) bool { return inner != outer && fault.Within(inner, outer) }
			if slices.ContainsFunc(policy.Spellings(folder), encloses) {
				return other
			}
		}
	}
	return ""
}

func statusOfContainer(name string, statuses []corev1.ContainerStatus) corev1.ContainerStatus {
	if i := slices.IndexFunc(statuses, func(status corev1.ContainerStatus) bool { return status.Name == name }); i >= 0 {
		return statuses[i]
	}
	return corev1.ContainerStatus{}
}

func lastEnded(status corev1.ContainerStatus) time.Time {
	for _, state := range []corev1.ContainerState{status.State, status.LastTerminationState} {
		if state.Terminated != nil {
			return state.Terminated.FinishedAt.Time
		}
	}
	return time.Time{}
}
