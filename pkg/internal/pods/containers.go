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
	m := policy.VolumeMount{Path: path.Join("/", mount.MountPath), SubPath: mount.SubPath, Propagation: propagationOf(mount), DuringInit: duringInit}
	if m.Propagation != policy.NoPropagation {
		_, m.Container, _ = strings.Cut(status.ContainerID, "://")
	}
	if !duringInit {
		m.Hides = mountInside(m.Path, container)
	}
	return m
}

// mountInside returns one of the mounts that a container has below a path, or nothing.
func mountInside(folder string, container *corev1.Container) string {
	others := []string{container.TerminationMessagePath, "/etc/hosts"}
	for _, mount := range container.VolumeMounts {
		others = append(others, mount.MountPath)
	}
	for _, device := range container.VolumeDevices {
		others = append(others, device.DevicePath)
	}
	for _, other := range others {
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
