//go:build rig

package node

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

// ofADeployment makes a ReplicaSet, and returns its Deployment's UID and the option for its pods.
func (s *scene) ofADeployment() (types.UID, rig.PodOption) {
	s.t.Helper()
	name, template := rig.Unique("deployment"), rig.Template("app")
	owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: "Deployment", Name: name, UID: types.UID(name), Controller: new(true)}
	rig.Create(s.t, api, "/apis/apps/v1/namespaces/"+s.Namespace+"/replicasets", &appsv1.ReplicaSet{
		ObjectMeta: metav1.ObjectMeta{Name: name + "-1", OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       appsv1.ReplicaSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	})
	return owner.UID, func(p *corev1.Pod) {
		rig.OwnedBy("apps/v1", "ReplicaSet", name+"-1")(p)
		p.Labels = map[string]string{"pod-template-hash": "1"}
	}
}

func TestEventsReachTheClaimTheDeploymentAndTheNode(t *testing.T) {
	s := newScene(t)
	deployment, owned := s.ofADeployment()
	v := s.stage(0)
	v.user(owned)
	v.user(owned)
	claim := rig.Get[corev1.PersistentVolumeClaim](t, api, rig.In(s.Namespace, "persistentvolumeclaims/"+v.name))
	s.Do(t, http.MethodPatch, "/api/v1/persistentvolumes/"+v.name, `{"spec":{"claimRef":{"uid":"`+string(claim.UID)+`"}}}`)
	s.start(neverScan)
	v.daemon.Kill()
	for _, pod := range v.pods {
		s.AwaitEvent(t, s.Namespace, claim.UID, "FusePodDeleted", pod.Name)
		s.AwaitEvent(t, s.Namespace, deployment, "FusePodDeleted", pod.Name)
	}
	s.AwaitEvent(t, "default", types.UID(s.Name), "FuseNodeTainted", v.name)
	v.unstage()
	s.AwaitEvent(t, "default", types.UID(s.Name), "FuseNodeUntainted")
	if reads := s.proxy.Count(http.MethodGet, "-1"); reads != 1 {
		t.Errorf("the ReplicaSet was read %d times", reads)
	}
}

func TestALookUpForAnEventHoldsUpNoOtherEvent(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]rig.Fault{"with no right": rig.Refusal(http.StatusForbidden), "with no answer": rig.NoAnswer()} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			_, owned := s.ofADeployment()
			s.proxy.Fail(func(r rig.Request) bool { return strings.Contains(r.Path, "/replicasets/") }, fault)
			daemon := rig.Serve(t, nil, rig.TempDir(t))
			var pods []*corev1.Pod
			for range 70 {
				pods = append(pods, s.Pod(owned))
				rig.Bind(t, daemon.Path, s.VolumePath(pods[len(pods)-1], rig.Direct, "data"))
			}
			s.start(neverScan)
			daemon.Kill()
			rig.Eventually(t, "each pod's Event", func() bool {
				return !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return len(s.events(pod.UID, "FusePodDeleted")) == 0 })
			})
			s.AwaitEvent(t, s.Namespace, ownerOf(pods[0]), "FusePodDeleted")
		})
	}
}

func TestAnEventSaysEachThingOnceAndKeepsTheDriversError(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	v.Name = s.NewVolume(t, s.Namespace, v.Driver, map[string]string{"padding": strings.Repeat("x", 1500)})
	rig.Write(t, s.Data+"/"+v.Name+"/file", "")
	user := v.User(rig.Unowned)
	s.start(neverScan).AwaitConnections(1, "healthy")
	rig.Write(t, s.Data+"/"+v.Name+"/.refuse-publish", "")
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "told not to publish", strings.Repeat("x", 1500))
	s.spared(user.Pod, "NoOwner")
	for _, event := range s.Events(t, s.Namespace, user.UID) {
		sentences := strings.Split(event.Message, ". ")
		if len(slices.Compact(slices.Sorted(slices.Values(sentences)))) < len(sentences) || strings.Count(event.Message, "told not to publish") > 1 {
			t.Errorf("%s repeats itself: %s", event.Reason, event.Message)
		}
	}
}
