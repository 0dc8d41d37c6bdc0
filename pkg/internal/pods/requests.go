package pods

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Requests builds what kubelet would send to stage and publish a volume for some pods.
// The result has Secrets, and is to be dropped after use. It leaves out a pod that has gone or is ending.
func Requests(ctx context.Context, client rest.Interface, node string, repair *policy.Repair) (fault.Remount, error) {
	r := &requestReader{
		client: client, node: node, volume: repair.Volume,
		pods: map[string]*corev1.Pod{}, volumes: map[string]*corev1.PersistentVolume{}, secrets: map[corev1.SecretReference]map[string]string{},
	}
	// The containers are broken meanwhile, so what does not depend on another answer is read at once.
	var reads errgroup.Group
	reads.Go(func() error { return r.readDriver(ctx) })
	reads.Go(func() error { return r.readPods(ctx, repair.Pods()) })
	if first := repair.Users[0]; MayHaveClaim(first.Pod, first.Name) {
		_, _ = r.readPersistentVolume(ctx, first.Name) // a request that needs it meets the error again
	}
	if err := reads.Wait(); err != nil {
		return fault.Remount{}, err
	}

	remount := fault.Remount{Volume: repair.Volume}
	// kubelet has staged the volume for the first of its pods.
	byAge := func(a, b policy.RepairUser) int { return a.Pod.Arrived.Compare(b.Pod.Arrived) }
	for _, user := range slices.SortedStableFunc(slices.Values(repair.Users), byAge) {
		pod := r.pods[user.Pod.UID]
		if pod == nil || pod.DeletionTimestamp != nil || finished(pod) {
			continue
		}
		var err error
		target := fault.Target{Pod: user.Pod.Key, Name: user.Name, Followed: followsHost(pod), Republish: !user.Replaced && isTrue(r.driver.RequiresRepublish)}
		if !user.Replaced && !target.Republish {
			target.Publish, err = r.toPublish(ctx, pod, target)
		}
		if err == nil && repair.Stages && remount.Stage == nil {
			remount.Stage, err = r.toStage(ctx, pod, user.Name)
		}
		if err != nil {
			return fault.Remount{}, err
		}
		remount.Targets = append(remount.Targets, target)
	}
	return remount, nil
}

// requestReader reads each object once.
type requestReader struct {
	client rest.Interface
	node   string
	volume fault.Volume

	driver     storagev1.CSIDriverSpec
	attachment *storagev1.VolumeAttachment
	pods       map[string]*corev1.Pod // by UID
	volumes    map[string]*corev1.PersistentVolume
	secrets    map[corev1.SecretReference]map[string]string
}

const storageAPI = "/apis/storage.k8s.io/v1"

func (r *requestReader) get(ctx context.Context, api, resource, name string, into runtime.Object) error {
	return explainRead(r.client.Get().AbsPath(api).Resource(resource).Name(name).Do(ctx).Into(into), resource, name)
}

func explainRead(err error, resource, name string) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err):
		return fmt.Errorf("the agent may not get %s; the chart grants that unless its config.repair is never", resource)
	case apierrors.IsNotFound(err), Refused(err):
		return fmt.Errorf("get %s %.253q: %w", resource, name, err)
	default:
		return fmt.Errorf("get %s %.253q: %s: %w", resource, name, Quote(err), fault.ErrTryAgain)
	}
}

// readPods makes one request for each namespace.
func (r *requestReader) readPods(ctx context.Context, wanted []*policy.Pod) error {
	names := map[string][]string{}
	for _, pod := range wanted {
		names[pod.Namespace] = append(names[pod.Namespace], pod.Name)
	}
	for namespace, names := range names {
		request := r.client.Get().Namespace(namespace).Resource("pods")
		if len(names) == 1 {
			request.Param("fieldSelector", "metadata.name="+names[0])
		} else {
			// The API server's cache has an index by node. etcd has none, and would be read for the whole namespace.
			request.Param("fieldSelector", "spec.nodeName="+r.node).Param("resourceVersion", "0")
		}
		var list corev1.PodList
		err := request.Do(ctx).Into(&list)
		if err != nil {
			return explainRead(err, "pods", names[0])
		}
		for i, pod := range list.Items {
			r.pods[string(pod.UID)] = &list.Items[i]
		}
	}
	return nil
}

func (r *requestReader) readDriver(ctx context.Context) error {
	var driver storagev1.CSIDriver
	if err := r.get(ctx, storageAPI, "csidrivers", r.volume.Driver, &driver); err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if r.driver = driver.Spec; len(r.driver.TokenRequests) > 0 && !isTrue(r.driver.RequiresRepublish) {
		return errors.New(`the driver wants pods' service account tokens, which only kubelet may request, and lacks requiresRepublish; set "remount: false" for it in driverSettings, and have its pods replaced`)
	}
	return nil
}

// readAttachment returns what the driver's controller has told its node plugin. A driver with no CSIDriver is attached.
func (r *requestReader) readAttachment(ctx context.Context) (map[string]string, error) {
	if required := r.driver.AttachRequired; required != nil && !*required {
		return nil, nil
	}
	if r.attachment == nil {
		name := fmt.Sprintf("csi-%x", sha256.Sum256([]byte(r.volume.Handle+r.volume.Driver+r.node)))
		r.attachment = &storagev1.VolumeAttachment{}
		if err := r.get(ctx, storageAPI, "volumeattachments", name, r.attachment); err != nil {
			return nil, err
		}
	}
	if !r.attachment.Status.Attached || r.attachment.DeletionTimestamp != nil {
		return nil, errors.New("the volume is no longer attached to the node")
	}
	return r.attachment.Status.AttachmentMetadata, nil
}

func (r *requestReader) readSecret(ctx context.Context, which *corev1.SecretReference) (map[string]string, error) {
	if which == nil {
		return nil, nil
	}
	if r.secrets[*which] == nil {
		values, err := readSecret(ctx, r.client, r.node, *which)
		if err != nil {
			return nil, err
		}
		r.secrets[*which] = values
	}
	return r.secrets[*which], nil
}

func (r *requestReader) readPersistentVolume(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	if r.volumes[name] == nil {
		volume := &corev1.PersistentVolume{}
		if err := r.get(ctx, "/api/v1", "persistentvolumes", name, volume); err != nil {
			return nil, err
		}
		r.volumes[name] = volume
	}
	return r.volumes[name], nil
}

// readVolume makes the part of a request that staging and publishing have in common.
func (r *requestReader) readVolume(ctx context.Context, pod *corev1.Pod, name string) (*fault.Request, *corev1.PersistentVolume, error) {
	volume, err := r.readPersistentVolume(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	source := volume.Spec.CSI
	if source == nil || source.Driver != r.volume.Driver || source.VolumeHandle != r.volume.Handle {
		return nil, nil, fmt.Errorf("PersistentVolume %.253q is not the CSI volume that kubelet has mounted", name)
	}
	request := &fault.Request{
		AccessMode: fault.ReadWriteOnce, FSType: source.FSType, MountOptions: volume.Spec.MountOptions,
		MountGroup: mountGroup(pod), Attributes: source.VolumeAttributes,
		Confidential: source.NodeStageSecretRef != nil || source.NodePublishSecretRef != nil,
	}
	if modes := volume.Spec.AccessModes; len(modes) > 0 {
		request.AccessMode = fault.AccessMode(modes[0])
	}
	request.Attachment, err = r.readAttachment(ctx)
	return request, volume, err
}

func (r *requestReader) toStage(ctx context.Context, pod *corev1.Pod, name string) (*fault.Request, error) {
	request, volume, err := r.readVolume(ctx, pod, name)
	if err != nil {
		return nil, err
	}
	request.Secrets, err = r.readSecret(ctx, volume.Spec.CSI.NodeStageSecretRef)
	return request, err
}

func (r *requestReader) toPublish(ctx context.Context, pod *corev1.Pod, target fault.Target) (request *fault.Request, err error) {
	// This is how kubelet names an inline volume to its driver.
	inlineHandle := fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(target.Pod)+target.Name)))
	inline := func(v corev1.Volume) bool {
		return v.Name == target.Name && v.CSI != nil && r.volume.Handle == inlineHandle
	}
	if i := slices.IndexFunc(pod.Spec.Volumes, inline); i >= 0 {
		request, err = r.toPublishInline(ctx, pod, pod.Spec.Volumes[i].CSI)
	} else {
		request, err = r.toPublishClaim(ctx, pod, target.Name)
	}
	if err != nil || !isTrue(r.driver.PodInfoOnMount) {
		return request, err
	}
	attributes := map[string]string{}
	maps.Copy(attributes, request.Attributes)
	maps.Copy(attributes, map[string]string{
		"csi.storage.k8s.io/pod.name": pod.Name, "csi.storage.k8s.io/pod.namespace": pod.Namespace, "csi.storage.k8s.io/pod.uid": string(target.Pod),
		"csi.storage.k8s.io/serviceAccount.name": pod.Spec.ServiceAccountName, "csi.storage.k8s.io/ephemeral": strconv.FormatBool(request.Inline),
	})
	request.Attributes = attributes
	return request, nil
}

func (r *requestReader) toPublishInline(ctx context.Context, pod *corev1.Pod, source *corev1.CSIVolumeSource) (request *fault.Request, err error) {
	request = &fault.Request{
		Inline: true, AccessMode: fault.ReadWriteOnce, MountGroup: mountGroup(pod), ReadOnly: isTrue(source.ReadOnly), Attributes: source.VolumeAttributes,
		Confidential: source.NodePublishSecretRef != nil,
	}
	if source.FSType != nil {
		request.FSType = *source.FSType
	}
	if secret := source.NodePublishSecretRef; secret != nil {
		request.Secrets, err = r.readSecret(ctx, &corev1.SecretReference{Namespace: pod.Namespace, Name: secret.Name})
	}
	return request, err
}

func (r *requestReader) toPublishClaim(ctx context.Context, pod *corev1.Pod, name string) (*fault.Request, error) {
	request, volume, err := r.readVolume(ctx, pod, name)
	if err != nil {
		return nil, err
	}
	claim, found := volume.Spec.ClaimRef, false
	for _, v := range pod.Spec.Volumes {
		switch {
		case claim == nil || claim.Namespace != pod.Namespace:
		case v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name:
			request.ReadOnly, found = v.PersistentVolumeClaim.ReadOnly, true // of two volumes with one claim, kubelet takes the last
		case v.Ephemeral != nil && pod.Name+"-"+v.Name == claim.Name:
			request.ReadOnly, found = false, true
		}
	}
	if !found {
		return nil, fmt.Errorf("PersistentVolume %.253q is not bound to a claim of pod %s", name, pod.Name)
	}
	request.Secrets, err = r.readSecret(ctx, volume.Spec.CSI.NodePublishSecretRef)
	return request, err
}

func mountGroup(pod *corev1.Pod) string {
	if security := pod.Spec.SecurityContext; security != nil && security.FSGroup != nil {
		return strconv.FormatInt(*security.FSGroup, 10)
	}
	return ""
}

func isTrue(flag *bool) bool { return flag != nil && *flag }
