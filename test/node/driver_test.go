//go:build rig

package node

import (
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestNoPodIsDeletedWhileOnlyItsDriversRegistrarListens(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stage(1, "-register=false"), s.countHolds()
	plugin, direct := s.StartPlugin(rig.Direct, "-register=false"), s.Pod()
	s.StartRegistrar(rig.Staged)
	s.StartRegistrar(rig.Direct)
	daemon := s.Serve(direct)
	agent := s.start(neverScan)
	agent.AwaitConnections(2, "healthy")

	for _, process := range []*rig.Process{v.plugin, plugin, v.daemon.Process, daemon.Process} {
		process.Kill()
	}
	s.settle()
	s.untouched(v.pods[0], direct)
	wantHolds(0)
	agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverDown")
	s.spared(v.pods[0], "DriverDown")
	s.spared(direct, "DriverDown")
	s.untouched(v.pods[0], direct)

	s.StartPlugin(rig.Direct, "-register=false")
	s.AwaitDeleted(direct)
	wantHolds(0)
	s.StartPlugin(rig.Staged, "-stage", "-register=false")
	v.awaitHold()
}

func TestAHoldEndsWhenThePluginGoesAndItsRegistrarStays(t *testing.T) {
	s := newScene(t)
	v := s.stage(1, "-register=false")
	s.StartRegistrar(rig.Staged)
	s.start(neverScan)
	v.beginHold()
	v.plugin.Kill()
	rig.Within(t, 5*time.Second, "the taint to go", s.released)
}

// mountService makes a pod that mounts on a driver's behalf, as SeaweedFS has one.
func (s *scene) mountService(options ...rig.PodOption) *corev1.Pod {
	mount := corev1.VolumeMount{MountPath: s.Dir + "/plugins", MountPropagation: new(corev1.MountPropagationBidirectional)}
	privileged := func(p *corev1.Pod) {
		p.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	}
	return s.Pod(append(options, rig.OwnedBy("apps/v1", "DaemonSet", "mounter"), rig.With(rig.HostPath(mount.MountPath), mount), privileged)...)
}

func TestNoTaintKeepsAMountServiceOut(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*scene, *corev1.Pod){
		"is terminating": func(s *scene, pod *corev1.Pod) { s.Do(s.t, http.MethodDelete, rig.PathOf(pod), nil) },
		"is gone":        func(s *scene, pod *corev1.Pod) { s.Remove(pod) },
	} {
		t.Run("no hold begins while it "+name, func(t *testing.T) {
			s := newScene(t)
			v, wantHolds, service := s.stage(1), s.countHolds(), s.mountService()
			agent := s.start(neverScan)
			s.catchUp()
			leave(s, service)
			s.catchUp()
			v.daemon.Kill()
			s.settle()
			s.untouched(v.pods...)
			wantHolds(0)
			agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverDown")

			s.Remove(service)
			s.mountService()
			v.awaitHold()
		})
		t.Run("a hold ends when it "+name, func(t *testing.T) {
			s := newScene(t)
			v, service := s.stage(1), s.mountService()
			s.start(neverScan)
			v.beginHold()
			leave(s, service)
			rig.Within(t, 5*time.Second, "the taint to go", s.released)
		})
	}
}

func TestAMountServiceThatToleratesTheTaintPreventsNoHold(t *testing.T) {
	s := newScene(t)
	v, service := s.stage(1), s.mountService(toleratesAll)
	s.start(neverScan)
	s.Do(t, http.MethodDelete, rig.PathOf(service), nil)
	s.catchUp()
	v.beginHold()
}
