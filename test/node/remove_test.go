//go:build rig

package node

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestDeletionIsAlwaysGraceful(t *testing.T) {
	s := newScene(t)
	s.start(neverScan, s.configFlag("maxGracePeriod: 1m"))
	for own, want := range map[int64]int64{0: 1, 45: 45, 600: 60} {
		pod := s.Pod(rig.Grace(own))
		s.Serve(pod).Kill()
		s.AwaitDeleted(pod)
		if got := *rig.Get[corev1.Pod](t, api, rig.PathOf(pod)).DeletionGracePeriodSeconds; got != want {
			t.Errorf("a pod with a grace period of %d s got %d s, want %d", own, got, want)
		}
	}
}

func TestHealingOutlastsAnAbsentAPIServer(t *testing.T) {
	s := newScene(t)
	known := s.Pod()
	daemon := s.Serve(known)
	agent := s.start(neverScan)
	s.proxy.Down()
	unknown := s.Pod()
	s.Serve(unknown).Kill()
	daemon.Kill()
	rig.Eventually(t, "retries", func() bool { return agent.Metric("fusewatch_api_errors_total") >= 3 })
	if status, _ := agent.Get("/healthz"); status != http.StatusOK {
		t.Errorf("/healthz answered %d", status)
	}
	s.proxy.Up()
	s.AwaitEvent(t, s.Namespace, known.UID, "FusePodDeleted")
	s.AwaitEvent(t, s.Namespace, unknown.UID, "FusePodDeleted")
}

func TestAnAgentThatStartsInAnOutageIsAliveButNotReady(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	s.Serve(pod).Kill()
	s.proxy.Down()
	agent := s.LaunchAgent(s.proxy.Kubeconfig, neverScan)
	rig.Eventually(t, "the reason for not being ready", func() bool {
		status, body := agent.Get("/readyz")
		return status == http.StatusServiceUnavailable && body == "the node's pods have not been listed yet: check the API server's address and the agent's RBAC\n"
	})
	if status, _ := agent.Get("/healthz"); status != http.StatusOK {
		t.Errorf("/healthz answered %d", status)
	}
	s.proxy.Up()
	s.AwaitDeleted(pod)
}

func TestRefusedDeletionsAreRetriedWithBackoff(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusTooManyRequests, http.StatusInternalServerError} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			s := newScene(t)
			s.start(neverScan)
			var attempts atomic.Int32
			s.proxy.Refuse(func(r rig.Request) int {
				if r.Method == http.MethodDelete && attempts.Add(1) <= 5 {
					return status
				}
				return 0
			})
			pod := s.Pod()
			s.Serve(pod).Kill()
			s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodDeleted")
			sent := s.proxy.Requests.Where(func(r rig.Request) bool { return r.Method == http.MethodDelete })
			if took := sent[len(sent)-1].Time.Sub(sent[0].Time); len(sent) != 6 || took.Seconds() < 3 {
				t.Errorf("%d attempts within %v, want 6 with doubling pauses", len(sent), took)
			}
			s.wantEvents(pod, 1)
		})
	}
}

func TestAPodThatStaysTerminatingGetsOneDeleteAndAnEvent(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.Grace(1))
	agent := s.start(scanOften)
	s.Serve(pod).Kill()
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodStuck")
	s.wantDeletes(pod, 1)
	agent.AwaitMetric(1, "fusewatch_pods_needing_person")
	s.Remove(pod)
	agent.AwaitMetric(0, "fusewatch_pods_needing_person")
}

// budget makes a disruption budget over the namespace, and returns what sets its allowance.
func (s *scene) budget() (allow func(int)) {
	path := "/apis/policy/v1/namespaces/" + s.Namespace + "/poddisruptionbudgets"
	s.Do(s.t, http.MethodPost, path, `{"metadata":{"name":"all"},"spec":{"minAvailable":1,"selector":{}}}`)
	allow = func(count int) {
		s.Do(s.t, http.MethodPatch, path+"/all/status", fmt.Sprintf(
			`{"status":{"observedGeneration":1,"disruptionsAllowed":%d,"currentHealthy":%d,"desiredHealthy":1,"expectedPods":1}}`, count, count+1))
	}
	allow(0)
	return allow
}

func TestADisruptionBudgetIsNeverBypassed(t *testing.T) {
	s := newScene(t)
	allow, holds := s.budget(), rig.WatchHolds(t, api, s.Name)
	s.start(neverScan, s.configFlag("method: evict"))
	direct, staged := s.Pod(), s.stage(1)
	s.Serve(direct).Kill()
	staged.daemon.Kill()
	for _, pod := range []*corev1.Pod{direct, staged.pods[0]} {
		s.spared(pod, "EvictionRefused", "disruption budget")
		rig.Eventually(t, "retries", func() bool { return s.attempts(pod) >= 3 })
		if s.Deleted(pod) || len(holds.All()) > 0 {
			t.Fatal("a pod was removed, or the node held, against the budget")
		}
	}
	allow(2)
	for _, pod := range []*corev1.Pod{direct, staged.pods[0]} {
		s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodEvicted")
		s.wantDeletes(pod, 0)
	}
}

func TestAContainerThatKeepsADeadMountIsFound(t *testing.T) {
	s := newScene(t)
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil)
	pod := s.Pod(rig.With(rig.Claim(volume), rig.At("/data/")))
	daemon := rig.Serve(t, nil, s.VolumePath(pod, rig.Direct, volume))
	rig.StartContainer(t, pod, daemon.Path, "/data")
	daemon.Kill()
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	rig.Serve(t, nil, daemon.Path)

	agent := s.start(neverScan)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodDeleted", volume)
	agent.AwaitMetric(1, "fusewatch_sees_containers")
}

func TestWithoutHostPIDTheAgentSaysSoAndCarriesOn(t *testing.T) {
	s := newScene(t)
	address := rig.FreeAddress()
	agent := rig.LaunchAgent(t, address, "unshare", "--pid", "--kill-child", "--mount-proc", "--propagation", "slave",
		rig.Binary, "run", "--node-name", s.Name, "--kubelet-dir", s.Dir, "--kubeconfig", api.Kubeconfig, "--listen-address", address, "--scan-interval=200ms")
	defer agent.Kill()
	agent.AwaitReady()
	agent.Await("without hostPID the agent cannot see containers' own mounts")
	s.catchUp()
	agent.AwaitMetric(0, "fusewatch_sees_containers")
}
