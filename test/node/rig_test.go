//go:build rig

package node

import (
	"math"
	"net/http"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// If a fault did less than it says, the tests that use it would pass for nothing.
func TestTheProxysFaultsAreWhatTheySay(t *testing.T) {
	t.Parallel()
	const noAnswer = 0
	for name, c := range map[string]struct {
		fault               rig.Fault
		status              int
		deleted, afterwards bool
	}{
		"latency":       {rig.Latency(100 * time.Millisecond), http.StatusOK, true, true},
		"a 400":         {rig.Refusal(http.StatusBadRequest), http.StatusBadRequest, false, false},
		"a 500":         {rig.Refusal(http.StatusInternalServerError), http.StatusInternalServerError, false, false},
		"no answer":     {rig.NoAnswer(), noAnswer, false, false},
		"a lost answer": {rig.LostAnswer(), noAnswer, true, true},
		"a late commit": {rig.LateCommit(), noAnswer, false, true},
		"an empty OK":   {rig.EmptyOK(), http.StatusOK, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod, client := s.Pod(), rig.API{Host: "http://" + s.proxy.Address, HTTP: &http.Client{Timeout: 3 * time.Second}}
			s.proxy.Fail(anyRequest, c.fault)
			status, answer, _ := client.Request(http.MethodDelete, rig.PathOf(pod), `{"gracePeriodSeconds":30}`)
			if status != c.status || s.Deleted(pod) != c.deleted {
				t.Errorf("the answer was %d, and the pod is deleted: %t", status, s.Deleted(pod))
			}
			if status >= http.StatusBadRequest {
				if body := rig.Decode[metav1.Status](t, answer); body.Kind != "Status" || int(body.Code) != status {
					t.Errorf("the body was %s", answer)
				}
			}
			if c.afterwards != c.deleted {
				rig.Eventually(t, "the proxy to keep the write", func() bool { return s.proxy.LateWrites() == 1 })
			}
			if s.proxy.CommitLateWrites(); s.Deleted(pod) != c.afterwards {
				t.Errorf("after the late writes, the pod is deleted: %t", s.Deleted(pod))
			}
		})
	}
}

func TestATrialIsNotCountedAsADeletion(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	rig.Connect(t, s.proxy.Kubeconfig).Do(t, http.MethodDelete, rig.PathOf(pod)+"?dryRun=All", nil)
	s.untouched(pod)
	s.wantDeletes(pod, 0)
	if s.attempts(pod) != 1 || s.Deleted(pod) {
		t.Error("the trial was not seen, or it deleted the pod")
	}
}

func TestAMissingMetricIsNotZero(t *testing.T) {
	s := newScene(t)
	agent := s.start(neverScan)
	agent.AwaitMetric(0, "fusewatch_holds_total")
	misspelt, mislabelled := agent.Metric("fusewatch_hold_total"), agent.Metric("fusewatch_pods_affected", "NoSuchReason")
	agent.Stop()
	if stopped := agent.Metric("fusewatch_holds_total"); !math.IsNaN(misspelt) || !math.IsNaN(mislabelled) || !math.IsNaN(stopped) {
		t.Errorf("a wrong name gave %v, a wrong label %v, and a stopped agent %v", misspelt, mislabelled, stopped)
	}
}

// Parallel tests share options. Nothing orders these goroutines, so the race detector sees any write to an option itself.
func TestAPodOptionCanBeShared(t *testing.T) {
	with, using := rig.With(rig.Claim("a"), rig.At("/a")), rig.UsingClaim("b")
	var applying sync.WaitGroup
	for range 8 {
		applying.Go(func() {
			pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: make([]corev1.Container, 1)}}
			with(pod)
			using(pod)
			if mounts := pod.Spec.Containers[0].VolumeMounts; mounts[0].Name != "v0" || mounts[1].Name != "v1" || mounts[1].MountPath != "/data1" {
				t.Errorf("the pod's mounts are %v", mounts)
			}
		})
	}
	applying.Wait()
}
