//go:build rig

package node

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	// unsteadySeries matches the series whose values depend on the clock or the machine.
	unsteadySeries = regexp.MustCompile(`^fusewatch_(process_|last_scan_|lost_events_|time_to_notice_|\w+_(sum|bucket)\b)`)
	versionLabel   = regexp.MustCompile(`version="[^"]*"`)
)

// addMetrics adds each family's type, and each series with all its labels.
func (f *facts) addMetrics(page string) {
	for _, line := range strings.Split(versionLabel.ReplaceAllString(strings.TrimSpace(page), `version="VERSION"`), "\n") {
		switch {
		case strings.HasPrefix(line, "# HELP"):
		case unsteadySeries.MatchString(line):
			f.add("%s", line[:strings.LastIndexByte(line, ' ')])
		default:
			f.add("%s", line)
		}
	}
}

// addEvents finds them as the docs tell users to.
func (f *facts) addEvents(s *scene) {
	for _, e := range rig.Get[corev1.EventList](s.t, api, rig.In(s.Namespace, "events?fieldSelector=source=fusewatch")).Items {
		f.add("Event %s %s on %s %s", e.Type, e.Reason, e.InvolvedObject.Kind, e.InvolvedObject.Name)
	}
}

// One pod is healed, one is spared, and one stays healthy.
func TestReleasedAgent(t *testing.T) {
	s := newScene(t)
	owner := rig.OwnedBy("apps/v1", "ReplicaSet", "web")
	healed, spared := s.Pod(named("healed"), owner), s.Pod(named("spared"), rig.Unowned)
	s.Serve(s.Pod(named("healthy")))
	first, second := s.serveData(healed), s.Serve(spared)
	agent := s.start(neverScan, "--triggers=fanotify", s.configFlag(s.releasedConfig("kube-system")))
	agent.AwaitConnections(3, "healthy")
	first.Kill()
	second.Kill()
	s.AwaitDeleted(healed)
	grace := *rig.Get[corev1.Pod](t, api, rig.PathOf(healed)).DeletionGracePeriodSeconds
	evicted := s.proxy.Count(http.MethodPost, rig.PathOf(healed)+"/eviction") > 0
	s.finish(healed, first.Path)
	s.serveData(s.Pod(named("replacement"), owner))
	s.AwaitEvent(t, s.Namespace, ownerOf(healed), "FuseHealed")

	awaitAsReleased(t, "agent.txt", func() (today facts) {
		today.add("Pod healed is evicted: %t, with a grace period of %d s", evicted, grace)
		for _, route := range []string{"/healthz", "/readyz"} {
			status, body := agent.Get(route)
			today.add("GET %s gives %d %q", route, status, body)
		}
		_, page := agent.Get("/metrics")
		today.addMetrics(page)
		today.addEvents(s)
		return today
	})
}

// Some of these take minutes to provoke. A test in pkg/cli keeps the page's list equal to the agent's.
func TestReleasedEventReasons(t *testing.T) {
	t.Parallel()
	wantAsReleased(t, "events.txt", matches("(?m)^\\| `(Fuse[A-Z]\\w+)`", rig.Read(t, rig.Source("docs/monitoring.md"))))
}
