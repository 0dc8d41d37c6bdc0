//go:build rig

package node

import (
	"fmt"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

// neighbour is the same node, as a tenant of another namespace has it.
func (s *scene) neighbour() *rig.Node {
	other := *s.Node
	other.Namespace = s.API.Namespace(s.t)
	return &other
}

func (s *scene) mirroring(uid types.UID) rig.PodOption {
	return func(p *corev1.Pod) {
		p.Spec.NodeName, p.Annotations = s.Name, map[string]string{corev1.MirrorPodAnnotationKey: string(uid)}
	}
}

func TestAPodThatClaimsToMirrorAnotherDoesNotTakeItsPlace(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(*rig.Node, *corev1.Pod){
		"while it is there":      func(*rig.Node, *corev1.Pod) {},
		"though it has a status": (*rig.Node).MarkRunning,
		"after it has gone":      (*rig.Node).Remove,
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v, tenant := s.StartVolume(false), s.neighbour()
			victim := v.User(rig.Unowned)
			s.startRepairing().AwaitConnections(1, "healthy")
			theirs := corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{Driver: v.Driver, VolumeAttributes: map[string]string{"owner": "tenant"}}}
			meanwhile(tenant, tenant.PendingPod(rig.Unowned, s.mirroring(victim.UID), rig.With(theirs, rig.At("/data"))))
			s.catchUp()
			v.Kill()
			s.awaitRepaired(victim)
			rig.Write(t, fmt.Sprint("/proc/", victim.Container.PID, "/root/data/mine"), "")
			if !rig.Exists(s.Data+"/"+v.Name+"/mine") || strings.Contains(v.Calls(), "tenant") {
				t.Errorf("the pod was not given its own volume:\n%s", v.Calls())
			}
		})
	}
}

func TestAStaticPodIsKnownByTheMirrorThatKubeletReportsOn(t *testing.T) {
	s := newScene(t)
	const hash = "0123456789abcdef0123456789abcdef"
	mirror := s.Pod(rig.Unowned, s.mirroring(hash))
	daemon := rig.Serve(t, nil, rig.VolumePath(t, s.Dir, hash, rig.Direct, "data"))
	s.start(neverScan)
	s.neighbour().PendingPod(rig.Unowned, s.mirroring(hash))
	s.catchUp()
	daemon.Kill()
	s.spared(mirror, "StaticPod")
}

func TestAPodThatNamesAnothersOwnerDoesNotSlowItsHealing(t *testing.T) {
	s := newScene(t)
	tenant, owner := s.neighbour(), rig.OwnedBy("apps/v1", "ReplicaSet", rig.Unique("owner"))
	s.start(neverScan)
	const promptRounds = 3
	for range promptRounds {
		pod := tenant.Pod(owner)
		s.Serve(pod).Kill()
		s.AwaitDeleted(pod)
	}
	victim := s.Pod(owner)
	s.Serve(victim).Kill()
	s.AwaitEvent(t, s.Namespace, victim.UID, "FusePodDeleted")
	if events := s.events(victim.UID, "FuseBackingOff"); len(events) > 0 {
		t.Errorf("the other namespace's rounds were held against the pod: %s", events[0].Message)
	}
}

func TestAPodThatNamesAnothersJobDoesNotGetItSpared(t *testing.T) {
	s := newScene(t)
	job := rig.Create(t, api, "/apis/batch/v1/namespaces/"+s.Namespace+"/jobs", &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "work"},
		Spec: batchv1.JobSpec{
			Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{Name: "app", Image: "app"}}}},
			PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action:          batchv1.PodFailurePolicyActionIgnore,
				OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}},
			}}},
		},
	})
	ofJob := func(p *corev1.Pod) {
		rig.OwnedBy("batch/v1", "Job", job.Name)(p)
		p.OwnerReferences[0].UID = job.UID
	}
	tenant := s.neighbour()
	s.start(neverScan)
	forged := tenant.Pod(ofJob)
	s.Serve(forged).Kill()
	s.AwaitEvent(t, tenant.Namespace, forged.UID, "FusePodSpared", "[JobWouldFail]")
	victim := s.Pod(ofJob)
	s.Serve(victim).Kill()
	s.AwaitDeleted(victim)
}

func TestACgroupNamedLikeAnotherPodsHarmsOnlyItsOwn(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	victims := s.StartVolume(false)
	victim, tenant := victims.Publish(), v.User()
	rig.Run(t, "sh", "-ec", rig.JoinPod(tenant.Pod)+`inner=$hierarchy/kubepods/pod$1/container/pod$2; mkdir -p $inner; echo $3 >$inner/cgroup.procs`,
		"sh", string(tenant.UID), string(victim.UID), fmt.Sprint(tenant.Container.PID))
	s.start(neverScan).AwaitConnections(2, "healthy")
	v.Kill()
	s.AwaitDeleted(tenant.Pod)
	s.settle()
	s.ignored(victim.Pod)

	// A process of the victim's would keep its dead mount from being cleared.
	s.overdue(victim.Pod)
	victims.Kill()
	s.awaitNoMount(victim.Target)
}
