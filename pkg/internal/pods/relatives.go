package pods

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

const (
	// An answer is kept for long enough that the Events of one incident share it.
	answerMemory = 5 * time.Minute
	// Events are written in order. So a look-up gets little time, and one that has failed is not repeated at once.
	relativeTime, failureMemory = 2 * time.Second, 10 * time.Second
)

// Relatives finds the objects that a person would look at for a pod. A result is zero if there is none, or the agent may not read it.
type Relatives struct {
	client rest.Interface

	mu    sync.Mutex
	known map[string]relative // by the path that was read
}

type relative struct {
	corev1.ObjectReference
	err     error
	expires time.Time
}

// NewRelatives returns a finder, whose methods may be called at the same time.
func NewRelatives(client rest.Interface) *Relatives {
	return &Relatives{client: client, known: map[string]relative{}}
}

func (r *Relatives) find(ctx context.Context, path string, read func(context.Context) (corev1.ObjectReference, error)) (corev1.ObjectReference, error) {
	r.mu.Lock()
	maps.DeleteFunc(r.known, func(_ string, old relative) bool { return time.Now().After(old.expires) })
	found, known := r.known[path]
	r.mu.Unlock()
	if known || ctx.Err() != nil {
		return found.ObjectReference, cmp.Or(found.err, ctx.Err())
	}
	ctx, cancel := context.WithTimeout(ctx, relativeTime)
	defer cancel()
	reference, err := read(ctx)
	found = relative{ObjectReference: reference, expires: time.Now().Add(answerMemory)}
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		found = relative{err: fmt.Errorf("read %s: %w", path, err), expires: time.Now().Add(failureMemory)}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.known[path] = found
	return found.ObjectReference, found.err
}

// MayHaveClaim reports whether the volume that kubelet knows by a name could be one of a pod's claims.
func MayHaveClaim(pod *policy.Pod, volume string) bool {
	inline := func(v policy.PodVolume) bool { return v.Claim == "" && v.Source.Name == volume }
	return len(pod.Claims()) > 0 && volume != "" && len(rest.IsValidPathSegmentName(volume)) == 0 && !slices.ContainsFunc(pod.Volumes, inline)
}

// Claim returns the claim through which a pod has a PersistentVolume.
func (r *Relatives) Claim(ctx context.Context, pod *policy.Pod, volume string) (corev1.ObjectReference, error) {
	if !MayHaveClaim(pod, volume) {
		return corev1.ObjectReference{}, nil
	}
	path := "/api/v1/persistentvolumes/" + volume
	claim, err := r.find(ctx, path, func(ctx context.Context) (corev1.ObjectReference, error) {
		var pv corev1.PersistentVolume
		if err := r.client.Get().AbsPath(path).Do(ctx).Into(&pv); err != nil || pv.Spec.ClaimRef == nil {
			return corev1.ObjectReference{}, err
		}
		ref := pv.Spec.ClaimRef
		return corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID}, nil
	})
	if !slices.Contains(pod.Claims(), policy.Claim{Namespace: claim.Namespace, Name: claim.Name}) {
		return corev1.ObjectReference{}, err
	}
	return claim, nil
}

// MayHaveDeployment reports whether Deployment is worth a request.
func MayHaveDeployment(pod *policy.Pod) bool {
	return pod.Controller().Kind == "Deployment" && len(rest.IsValidPathSegmentName(pod.Owner.Name)) == 0
}

// Deployment returns the controller of a pod's ReplicaSet. It asks only for the metadata.
func (r *Relatives) Deployment(ctx context.Context, pod *policy.Pod) (corev1.ObjectReference, error) {
	path := "/apis/apps/v1/namespaces/" + pod.Namespace + "/replicasets/" + pod.Owner.Name
	return r.find(ctx, path, func(ctx context.Context) (corev1.ObjectReference, error) {
		var set metav1.PartialObjectMetadata
		body, err := r.client.Get().AbsPath(path).SetHeader("Accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1").DoRaw(ctx)
		if err == nil {
			err = json.Unmarshal(body, &set)
		}
		owner := metav1.GetControllerOfNoCopy(&set)
		if err != nil || owner == nil {
			return corev1.ObjectReference{}, err
		}
		return corev1.ObjectReference{APIVersion: owner.APIVersion, Kind: owner.Kind, Namespace: pod.Namespace, Name: owner.Name, UID: owner.UID}, nil
	})
}
