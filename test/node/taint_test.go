//go:build rig

package node

import (
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

const (
	// longSilence outlasts the agent's time-out for a request.
	longSilence = 15 * time.Second
	// afterAnOutage allows for a request to time out, and for the pause before the next one.
	afterAnOutage = 30 * time.Second
)

func anyRequest(rig.Request) bool { return true }

func deadlineIn(d time.Duration) string { return fmt.Sprint(time.Now().Add(d).Unix()) }

func TestTheTaintCarriesTheHoldsDeadline(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	const grace, teardown, slack = 50, 30, 3
	v.user(rig.Grace(grace))
	s.start(neverScan)
	earliest := time.Now().Unix() + grace + teardown + slack
	v.beginHold()
	latest := time.Now().Unix() + grace + teardown + slack
	if deadline := s.TaintDeadline(t, s.Name).Unix(); deadline < earliest || deadline > latest {
		t.Errorf("the taint's deadline is %d, want %d to %d", deadline, earliest, latest)
	}
}

func TestTheTaintIsWrittenOnceIfTheNodeWasBeingReadWhenTheWorkBegan(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	begun := make(chan struct{})
	answer := sync.OnceFunc(func() { close(begun) })
	defer answer()
	s.proxy.Observe(func(r rig.Request) {
		if r.Path == s.nodePath() {
			<-begun
		}
	})
	agent := s.start(neverScan)
	// Until then the first value's deadline has slack left, and no second one is called for.
	slackUntil := time.Now().Add(2 * time.Second)
	v.daemon.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "Restaging")
	answer()
	v.awaitHold()
	if writes := s.proxy.Requests.Where(s.writesNode); len(writes) > 1 && writes[1].Time.Before(slackUntil) {
		t.Errorf("the taint was written again at once: %v", writes)
	}
}

// After a reboot, the agent can start before the node's route to the API server works.
func TestATaintFromBeforeARebootGoesOnceTheAPIServerAnswers(t *testing.T) {
	t.Parallel()
	silence := func(s *scene) {
		s.proxy.Fail(anyRequest, rig.NoAnswer())
		s.LaunchAgent(s.proxy.Kubeconfig, neverScan)
		rig.Throughout(s.t, longSilence, "the agent cannot reach its node", s.held)
	}
	failure := func(s *scene) {
		s.proxy.Fail(anyRequest, rig.Refusal(http.StatusServiceUnavailable))
		s.LaunchAgent(s.proxy.Kubeconfig, neverScan)
		rig.Eventually(s.t, "a second try to read the node", func() bool { return s.proxy.Count(http.MethodGet, s.nodePath()) >= 2 })
	}
	for name, outage := range map[string]func(*scene){"requests get no answer": silence, "requests fail": failure} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.taint(deadlineIn(-time.Hour))
			outage(s)
			s.proxy.Restore()
			rig.Within(t, afterAnOutage, "the taint to go", s.released)
		})
	}
}

func TestTheTaintGoesAfterTheAPIServerWasSilentDuringAHold(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	s.start(neverScan)
	v.beginHold()
	s.proxy.Fail(anyRequest, rig.NoAnswer())
	v.unstage()
	rig.Throughout(t, longSilence, "the agent cannot reach its node", s.held)
	s.proxy.Restore()
	rig.Within(t, afterAnOutage, "the taint to go", s.released)
}

func TestNoUserIsDeletedUntilTheTaintIsReallyOn(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]rig.Fault{
		"the write gets no answer":           rig.NoAnswer(),
		"the write says OK and does nothing": rig.EmptyOK(),
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(2)
			s.forbidRemovalsWithoutTaint()
			s.proxy.Fail(s.writesNode, fault)
			s.start(neverScan)
			v.daemon.Kill()
			rig.Eventually(t, "a second write, or a deletion", func() bool {
				return s.proxy.Count(http.MethodPatch, s.nodePath()) >= 2 || s.Deleted(v.pods[0])
			})
			s.untouched(v.pods...)

			s.proxy.Restore()
			v.awaitHold()
			v.unstage()
			s.awaitRelease()
		})
	}
}

func TestARestageSucceedsOverAPoorConnection(t *testing.T) {
	t.Parallel()
	for name, disturb := range map[string]func(*scene){
		"every request is slow":                     func(s *scene) { s.proxy.Fail(anyRequest, rig.Latency(time.Second)) },
		"the answers to the node's writes are lost": func(s *scene) { s.proxy.Fail(s.writesNode, rig.LostAnswer()) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v, wantHolds := s.stage(2), s.countHolds()
			s.forbidRemovalsWithoutTaint()
			s.start(neverScan)
			disturb(s)
			v.beginHold()
			v.unstage()
			rig.Within(t, afterAnOutage, "the taint to go", s.released)
			s.proxy.Restore()
			s.catchUp()
			wantHolds(1)
			for _, pod := range v.pods {
				s.wantDeletes(pod, 1)
			}
		})
	}
}

func TestATaintThatIsCommittedLate(t *testing.T) {
	t.Parallel()
	giveUpOnAWrite := func(s *scene) *staged {
		v := s.stage(1)
		s.forbidRemovalsWithoutTaint()
		s.proxy.Fail(s.writesNode, rig.LateCommit())
		s.start(neverScan)
		v.daemon.Kill()
		rig.Eventually(s.t, "the agent to give up on a write", func() bool { return s.proxy.LateWrites() > 0 })
		return v
	}
	t.Run("serves the hold that it was meant for", func(t *testing.T) {
		s := newScene(t)
		v := giveUpOnAWrite(s)
		if statuses := s.proxy.CommitLateWrites(); statuses[0] != http.StatusOK {
			t.Fatalf("the late writes got %v", statuses)
		}
		s.proxy.Restore()
		v.awaitHold()
		v.unstage()
		s.awaitRelease()
	})
	t.Run("goes if its hold is over", func(t *testing.T) {
		s := newScene(t)
		giveUpOnAWrite(s).unstage()
		s.catchUp()
		s.proxy.Restore()
		s.settle()
		t.Logf("the late writes got %v", s.proxy.CommitLateWrites())
		rig.Within(t, afterAnOutage, "the taint to go", s.released)
	})
}

func TestTheTaintIsTakenOffUntilItIsReallyOff(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]rig.Fault{
		"the write gets no answer":           rig.NoAnswer(),
		"the write says OK and does nothing": rig.EmptyOK(),
		"the write fails":                    rig.Refusal(http.StatusInternalServerError),
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(1)
			agent := s.start(neverScan)
			v.beginHold()
			writes := s.proxy.Count(http.MethodPatch, s.nodePath())
			s.proxy.Fail(s.writesNode, fault)
			v.unstage()
			rig.Within(t, afterAnOutage, "a second write", func() bool { return s.proxy.Count(http.MethodPatch, s.nodePath()) >= writes+2 })
			if since := agent.Metric("fusewatch_hold_start_timestamp_seconds"); !(since > 0) {
				t.Errorf("the node has the taint, but the hold's start is %v", since)
			}
			s.proxy.Restore()
			rig.Within(t, afterAnOutage, "the taint to go", s.released)
			agent.AwaitMetric(0, "fusewatch_hold_start_timestamp_seconds")
		})
	}
}

// A deletion that went through after the taint had gone would put the replacement on the dead mount.
func TestTheTaintOutlastsADeletionThatMayStillArrive(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	s.start(neverScan, s.configFlag(""))
	deletion := func(r rig.Request) bool { return r.Removes() && !r.Trial }
	s.proxy.Fail(deletion, rig.NoAnswer())
	v.daemon.Kill()
	rig.Eventually(t, "the deletion to be sent", func() bool { return len(s.proxy.Requests.Where(deletion)) > 0 })
	s.configFlag("dryRun: true")
	rig.Throughout(t, 8*time.Second, "the taint stays", s.held)
	rig.Eventually(t, "the taint to go", s.released)
}

func TestATaintThatIsRemovedDuringAHoldIsPutBack(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	s.start(neverScan)
	v.beginHold()
	s.untaint()
	rig.Within(t, 10*time.Second, "the taint to be back", s.held)
	v.unstage()
	s.awaitRelease()
}

// It would not notice a taint that is committed late.
func TestAnAgentThatMayNotWatchItsNodeSaysSoAndDoesNotTaintIt(t *testing.T) {
	s := newScene(t)
	const rbac = "/apis/rbac.authorization.k8s.io/v1/"
	s.Do(t, http.MethodPost, rig.In(s.Namespace, "serviceaccounts"), `{"metadata":{"name":"agent"}}`)
	s.Do(t, http.MethodPost, rbac+"clusterroles", fmt.Sprintf(`{"metadata":{"name":%q},"rules":[
		{"apiGroups":[""],"resources":["pods"],"verbs":["list","watch","delete"]},
		{"apiGroups":[""],"resources":["persistentvolumeclaims","persistentvolumes"],"verbs":["get"]},
		{"apiGroups":[""],"resources":["events"],"verbs":["create"]},
		{"apiGroups":["batch"],"resources":["jobs"],"verbs":["get"]},
		{"apiGroups":[""],"resources":["pods/status"],"verbs":["patch"]},
		{"apiGroups":[""],"resources":["nodes"],"verbs":["get","patch"]}]}`, s.Name))
	s.Do(t, http.MethodPost, rbac+"clusterrolebindings", fmt.Sprintf(`{"metadata":{"name":%q},"roleRef":{"kind":"ClusterRole","name":%[1]q},
		"subjects":[{"kind":"ServiceAccount","name":"agent","namespace":%q}]}`, s.Name, s.Namespace))
	token := rig.Create(t, api, rig.In(s.Namespace, "serviceaccounts/agent/token"), &authenticationv1.TokenRequest{}).Status.Token

	v, wantHolds := s.stage(1), s.countHolds()
	s.StartAgent(rig.WriteKubeconfig(t, api.Host, token), neverScan)
	v.daemon.Kill()
	s.spared(v.pods[0], "APIRefused", "watch")
	wantHolds(0)

	s.Kubectl(t, "patch", "clusterrole", s.Name, "--type=json", "-p", `[{"op":"add","path":"/rules/5/verbs/-","value":"watch"}]`)
	v.awaitHold()
}
