//go:build rig

package node

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// tenant is a Deployment with a volume of its own.
type tenant struct {
	*rig.Volume
	owned rig.PodOption
	users []*rig.User
}

// fillNode has 100 pods of 9 Deployments, as the benchmark has. Eight of their volumes are staged.
func (s *scene) fillNode() (all []*tenant) {
	for i, pods := range []int{1, 1, 14, 14, 14, 14, 14, 14, 14} {
		w := &tenant{Volume: s.StartVolume(i > 0)}
		claim := rig.Get[corev1.PersistentVolumeClaim](s.t, api, rig.In(s.Namespace, "persistentvolumeclaims/"+w.Name))
		s.Do(s.t, http.MethodPatch, "/api/v1/persistentvolumes/"+w.Name, `{"spec":{"claimRef":{"uid":"`+string(claim.UID)+`"}}}`)
		_, w.owned = s.ofADeployment()
		for range pods {
			w.users = append(w.users, w.User(w.owned))
		}
		all = append(all, w)
	}
	return all
}

// wantFewRequests counts from the kill until each pod has an outcome, and the agent is silent.
func (s *scene) wantFewRequests(most int, config, outcome string, tenants []*tenant, asKubelet func()) {
	fleet := rig.NewFleet(s.t, api, 2)
	agent := s.start(fleet.Flag(), s.configFlag(config))
	agent.AwaitConnections(len(tenants), "healthy")
	before := len(s.proxy.Requests.All())
	for _, w := range tenants {
		w.Kill()
	}
	asKubelet()
	agent.AwaitMetric(100, incidents, outcome)
	rig.Eventually(s.t, "the agent's last request", func() bool { return time.Since(slices.MaxFunc(s.proxy.Requests.All(), byTime).Time) > 3*time.Second })
	sent, methods := s.proxy.Requests.All()[before:], map[string]int{}
	for _, r := range sent {
		methods[fmt.Sprint(r.Method, map[bool]string{true: " as a trial"}[r.Trial])]++
	}
	if s.t.Logf("%d requests: %v", len(sent), methods); len(sent) > most {
		s.t.Errorf("want at most %d", most)
	}
}

func byTime(a, b rig.Request) int { return a.Time.Compare(b.Time) }

// These two run alone, since each keeps both cores busy.
func TestRepairingAFullNodeTakesFewRequests(t *testing.T) {
	s := alone(t)
	s.wantFewRequests(300, "repair: first", `"repaired_in_place"`, s.fillNode(), func() {})
}

func TestReplacingAFullNodeTakesFewRequests(t *testing.T) {
	s := alone(t)
	tenants := s.fillNode()
	s.wantFewRequests(500, "repair: never", `"healed"`, tenants, func() {
		for _, w := range tenants {
			for _, user := range w.users {
				s.AwaitDeleted(user.Pod)
				user.Container.Kill()
				s.finish(user.Pod, user.Target)
			}
			if w.Staging != "" {
				rig.TearDown(t, w.Staging)
			}
		}
		s.awaitRelease()
		for _, w := range tenants {
			if w.Staging != "" {
				rig.Serve(t, nil, s.StagingPath(w.Driver, w.Name))
			}
			for range w.users {
				w.User(w.owned)
			}
		}
	})
}
