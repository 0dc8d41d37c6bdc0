package pods

import (
	"bytes"
	"encoding/json"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Trim keeps just what deciding needs of a pod.
func Trim(pod *corev1.Pod, kubeletDir string) *policy.Pod {
	p := &policy.Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID), ResourceVersion: pod.ResourceVersion,
		Key:              fault.PodUID(pod.UID),
		Labels:           pod.Labels,
		Account:          pod.Spec.ServiceAccountName,
		OOMKilled:        oomKilled(pod),
		Annotation:       pod.Annotations[policy.Annotation],
		Protection:       protection(pod),
		HasRuntimeClass:  pod.Spec.RuntimeClassName != nil,
		Arrived:          pod.CreationTimestamp.Time,
		Pending:          pod.Status.Phase == corev1.PodPending,
		Started:          started(pod),
		Stalled:          slices.ContainsFunc(pod.Status.ContainerStatuses, isStalled),
		Ready:            slices.ContainsFunc(pod.Status.Conditions, isReady),
		Finished:         finished(pod),
		Readiness:        readinessOf(pod),
		RunsToCompletion: pod.Spec.RestartPolicy != corev1.RestartPolicyAlways,
		PassesTaint:      slices.ContainsFunc(pod.Spec.Tolerations, toleratesHold) || namesItsNode(pod),
		MayMount:         slices.ContainsFunc(pod.Spec.Containers, mayMount) || slices.ContainsFunc(pod.Spec.InitContainers, mayMount),
		Grace:            corev1.DefaultTerminationGracePeriodSeconds * time.Second,
	}
	if hash, ok := pod.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		// Anyone can write that annotation. kubelet reports a status only for the mirror of a static pod that it runs.
		if p.Static = true; pod.Status.StartTime != nil || pod.Status.Phase == corev1.PodRunning {
			p.Key = fault.PodUID(hash)
		}
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		p.Owner = policy.Owner{APIVersion: owner.APIVersion, Kind: owner.Kind, Name: owner.Name, UID: string(owner.UID)}
	}
	if seconds := pod.Spec.TerminationGracePeriodSeconds; seconds != nil {
		p.Grace = time.Duration(min(*seconds, 1<<32)) * time.Second
	}
	if pod.DeletionTimestamp != nil {
		p.Deadline = pod.DeletionTimestamp.Time
	}
	for _, v := range pod.Spec.Volumes {
		switch {
		case v.EmptyDir == nil && v.Ephemeral == nil:
		case isExpendable(pod, v.Name), v.EmptyDir != nil && v.EmptyDir.Medium != corev1.StorageMediumDefault:
			p.HasExpendable = true
		case v.EmptyDir != nil:
			p.EmptyDirs = append(p.EmptyDirs, v.Name)
		default:
			p.Ephemeral = v.Name
		}
		if volume, mayBeFUSE := trimVolume(pod, v, kubeletDir+fault.EmptyDirs(p.Key)); mayBeFUSE {
			p.Volumes = append(p.Volumes, volume)
		}
	}
	if len(p.Volumes) > 0 {
		p.Containers = trimContainers(pod)
	}
	// A pod with a claim is an application, which a restage may have to replace.
	p.Mounter = p.Owner.Kind == "DaemonSet" && len(p.Claims()) == 0 && slices.ContainsFunc(pod.Spec.Containers, mountsForHost)
	return p
}

func trimVolume(pod *corev1.Pod, v corev1.Volume, emptyDirs string) (volume policy.PodVolume, mayBeFUSE bool) {
	volume.Source.Name = v.Name
	switch {
	case v.PersistentVolumeClaim != nil:
		volume.Claim = v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		volume.Claim, volume.Ephemeral = pod.Name+"-"+v.Name, true
	case v.CSI != nil:
		volume.Source.Kind, volume.Source.Volume.Driver = fault.CSI, v.CSI.Driver
	case v.FlexVolume != nil:
		volume.Source.Kind, volume.Source.Volume.Driver = fault.Flex, v.FlexVolume.Driver
	case v.CephFS != nil:
		volume.Source.Kind, volume.Source.Volume.Driver = fault.Flex, builtInCephFS
	case v.Glusterfs != nil:
		volume.Source.Kind, volume.Source.Volume.Driver = fault.Flex, builtInGlusterFS
	case v.HostPath != nil:
		volume.Source.Kind, volume.Source.HostPath = fault.HostPath, path.Clean(v.HostPath.Path)
	case v.EmptyDir != nil:
		volume.Source.Kind, volume.Source.HostPath = fault.HostPath, emptyDirs+"/"+v.Name
	default:
		return volume, false
	}
	addMounts(&volume, pod, v.Name)
	// An emptyDir has FUSE only if one container mounts there for the others.
	return volume, v.EmptyDir == nil || slices.ContainsFunc(volume.Mounts, func(m policy.VolumeMount) bool { return m.Propagation == policy.ToHost })
}

// kubelet's built-in volume types that run a FUSE daemon, by the names of their folders.
const builtInCephFS, builtInGlusterFS = "kubernetes.io/cephfs", "kubernetes.io/glusterfs"

func mountsForHost(container corev1.Container) bool {
	return slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
		return propagationOf(mount) == policy.ToHost
	})
}

func isReady(condition corev1.PodCondition) bool {
	return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
}

// isStalled can hold in a pod whose phase is Running: a container that has failed to start counts for that.
func isStalled(status corev1.ContainerStatus) bool {
	return status.State.Waiting != nil || status.State.Terminated != nil && status.State.Terminated.ExitCode != 0
}

func started(pod *corev1.Pod) bool {
	hasRun := func(status corev1.ContainerStatus) bool {
		return status.State.Running != nil || status.State.Terminated != nil || status.RestartCount > 0
	}
	return pod.Status.Phase != corev1.PodPending ||
		slices.ContainsFunc(pod.Status.InitContainerStatuses, hasRun) || slices.ContainsFunc(pod.Status.ContainerStatuses, hasRun)
}

func propagationOf(mount corev1.VolumeMount) policy.Propagation {
	switch {
	case mount.MountPropagation == nil:
		return policy.NoPropagation
	case *mount.MountPropagation == corev1.MountPropagationBidirectional:
		return policy.ToHost
	case *mount.MountPropagation == corev1.MountPropagationHostToContainer:
		return policy.FromHost
	default:
		return policy.NoPropagation
	}
}

func mayMount(container corev1.Container) bool {
	security := container.SecurityContext
	if security == nil {
		return false
	}
	allowsMounts := func(c corev1.Capability) bool {
		name := strings.TrimPrefix(strings.ToUpper(string(c)), "CAP_")
		return name == "SYS_ADMIN" || name == "ALL"
	}
	return security.Privileged != nil && *security.Privileged || security.Capabilities != nil && slices.ContainsFunc(security.Capabilities.Add, allowsMounts)
}

// finished does not wait for the phase, which changes only once the sidecars have stopped too.
func finished(pod *corev1.Pod) bool {
	if pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return true
	}
	mayRun := func(status corev1.ContainerStatus) bool {
		ended := status.State.Terminated
		return ended == nil || ended.ExitCode != 0 && pod.Spec.RestartPolicy == corev1.RestartPolicyOnFailure
	}
	statuses := pod.Status.ContainerStatuses
	return pod.Spec.RestartPolicy != corev1.RestartPolicyAlways && len(statuses) > 0 && !slices.ContainsFunc(statuses, mayRun)
}

// toleratesHold allows for the taint's value, which is different each time.
func toleratesHold(t corev1.Toleration) bool {
	return t.Operator == corev1.TolerationOpExists && t.ToleratesTaint(&corev1.Taint{Key: policy.Taint, Effect: corev1.TaintEffectNoSchedule})
}

// namesItsNode reports whether the pod bypassed the scheduler. Every bound pod
// has a nodeName, but only one that was created with it has a manager for that field.
func namesItsNode(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		if entry.FieldsV1 == nil || entry.Subresource != "" || !bytes.Contains(entry.FieldsV1.Raw, []byte(`"f:nodeName"`)) {
			return false
		}
		var managed struct {
			Spec map[string]json.RawMessage `json:"f:spec"`
		}
		return json.Unmarshal(entry.FieldsV1.Raw, &managed) == nil && managed.Spec["f:nodeName"] != nil
	})
}
