//go:build rig

// Package node tests the real binary against real FUSE daemons and a real API
// server. The tests themselves do kubelet's work.
package node

import (
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

var api *rig.API

func TestMain(m *testing.M) {
	rig.Main(func(t rig.T) {
		api = rig.StartAPIServer(t)
		if m.Run() != 0 {
			t.Errorf("tests failed")
		}
	})
}

// scene is one node, whose agent talks through a proxy.
type scene struct {
	*rig.Node
	t     *testing.T
	proxy *rig.Proxy
}

// alone is for tests that nothing else may run beside.
func alone(t *testing.T) *scene {
	t.Helper()
	return &scene{rig.NewNode(t, api), t, rig.StartProxy(t, api)}
}

func newScene(t *testing.T) *scene {
	t.Helper()
	t.Parallel()
	return alone(t)
}

var (
	neverScan = "--scan-interval=1h"
	quickly   = []string{"--scan-interval=100ms", "--probe-timeout=1s"}
)

func (s *scene) start(flags ...string) *rig.Agent {
	s.t.Helper()
	return s.StartAgent(s.proxy.Kubeconfig, flags...)
}

// configFlag writes the node's configuration file, and returns the flag for it.
func (s *scene) configFlag(text string) string {
	s.t.Helper()
	rig.Write(s.t, s.Dir+"/config.yaml", text)
	return "--config=" + s.Dir + "/config.yaml"
}

// settle heals a pod of its own, which shows that the agent works and has seen all that came before.
func (s *scene) settle() {
	s.t.Helper()
	pod := s.Pod()
	s.Serve(pod).Kill()
	s.AwaitDeleted(pod)
	rig.Eventually(s.t, "its Event", func() bool { return len(s.Events(s.t, s.Namespace, pod.UID)) > 0 })
}

// untouched checks that the agent has sent no request that names one of the pods.
func (s *scene) untouched(pods ...*corev1.Pod) {
	s.t.Helper()
	for _, pod := range pods {
		sent := s.proxy.Requests.Where(func(r rig.Request) bool { return strings.HasPrefix(r.Path+"/", rig.PathOf(pod)+"/") })
		if len(sent) > 0 {
			s.t.Errorf("the agent sent %v for pod %s", sent, pod.Name)
		}
	}
}

// ignored is untouched, and with no Event either.
func (s *scene) ignored(pods ...*corev1.Pod) {
	s.t.Helper()
	s.untouched(pods...)
	for _, pod := range pods {
		s.wantEvents(pod, 0)
	}
}

func (s *scene) wantEvents(pod *corev1.Pod, count int) {
	s.t.Helper()
	if events := s.Events(s.t, s.Namespace, pod.UID); len(events) != count {
		s.t.Errorf("pod %s has %d Events, want %d: %v", pod.Name, len(events), count, events)
	}
}

func (s *scene) wantDeletes(pod *corev1.Pod, count int) {
	s.t.Helper()
	if got := s.proxy.Count(http.MethodDelete, rig.PathOf(pod)); got != count {
		s.t.Errorf("pod %s got %d DELETEs, want %d", pod.Name, got, count)
	}
}

// spared waits for the Event that gives a reason for leaving a pod alone.
func (s *scene) spared(pod *corev1.Pod, reason string, texts ...string) {
	s.t.Helper()
	s.AwaitEvent(s.t, s.Namespace, pod.UID, "FusePodSpared", append(texts, "["+reason+"]")...)
}

func contains(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}
