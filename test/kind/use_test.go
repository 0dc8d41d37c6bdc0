//go:build rig

package kind

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestAnAgentsTokenIsConfinedToItsNode(t *testing.T) {
	s := cluster.NewScene(t, cluster.Nodes[0])
	home, away := "/api/v1/nodes/"+s.Node, "/api/v1/nodes/"+cluster.Nodes[1]
	near, far := rig.PathOf(s.Deployment(1).AwaitWorking(nil)[0].Pod), rig.PathOf(s.Deployment(1, rig.On(cluster.Nodes[1])).AwaitWorking(nil)[0].Pod)
	agent := agentsClient(s)
	taint := func(key, effect string) string {
		return fmt.Sprintf(`{"spec":{"taints":[{"key":%q,"effect":%q}]}}`, key, effect)
	}
	const mark = `{"status":{"message":"marked"}}`
	for _, c := range []struct {
		method, path, body string
		allowed            bool
	}{
		{http.MethodDelete, near, "", true},
		{http.MethodDelete, far, "", false},
		{http.MethodDelete, rig.In(s.Namespace, "pods"), "", false},
		{http.MethodPatch, near + "/status", mark, true},
		{http.MethodPatch, far + "/status", mark, false},
		{http.MethodPatch, near + "/status", `{"metadata":{"labels":{"app":"other"}}}`, false},
		{http.MethodPatch, near + "/status", `{"metadata":{"annotations":{"fusewatch.io/republish":"now"}}}`, true},
		{http.MethodPatch, far + "/status", `{"metadata":{"annotations":{"fusewatch.io/republish":"now"}}}`, false},
		{http.MethodPatch, near + "/status", `{"metadata":{"annotations":{"fusewatch.io/action":"delete"}}}`, false},
		{http.MethodPatch, home, `{"metadata":{"annotations":{"fusewatch.io/republish":"now"}}}`, false},
		{http.MethodPatch, home, `{"metadata":{"annotations":null}}`, false},
		{http.MethodPatch, near, `{"metadata":{"labels":{"app":"other"}}}`, false},
		{http.MethodPost, near + "/eviction", `{"apiVersion":"policy/v1","kind":"Eviction"}`, false},
		{http.MethodPatch, home, taint(rig.Taint, "NoSchedule"), true},
		{http.MethodPatch, away, taint(rig.Taint, "NoSchedule"), false},
		{http.MethodPatch, home, taint(rig.Taint, "NoExecute"), false},
		{http.MethodPatch, home, taint("other", "NoSchedule"), false},
		{http.MethodPatch, home, `{"spec":{"unschedulable":true}}`, false},
		{http.MethodPatch, home, `{"metadata":{"labels":{"role":"other"}}}`, false},
		{http.MethodGet, rig.In(s.Namespace, "secrets"), "", false},
	} {
		wantConfinement(t, agent, c.method, c.path, c.body, c.allowed)
	}
}

// agentsClient has the token of the scene's agent.
func agentsClient(s *rig.Scene) *rig.API {
	s.T.Helper()
	token := s.Exec(s.T, s.Node, fmt.Sprintf("cat /var/lib/kubelet/pods/%s/volumes/kubernetes.io~projected/*/token", s.Agent(s.T, s.Node).UID))
	return rig.Connect(s.T, rig.WriteKubeconfig(s.T, s.Host, token))
}

// wantConfinement sends a request as a trial.
func wantConfinement[Body any](t *testing.T, agent *rig.API, method, path string, body Body, allowed bool) {
	t.Helper()
	status, answer, err := agent.Request(method, path+"?dryRun=All", body)
	rig.Check(t, err)
	if refused := status == http.StatusForbidden || strings.Contains(string(answer), "a fusewatch agent may"); refused == allowed || allowed && status/100 != 2 {
		t.Errorf("%s %s %v: %d %.300s", method, path, body, status, answer)
	}
}

// setDryRun works the pause switch.
func setDryRun(t *testing.T, on bool) {
	t.Helper()
	cluster.Helm(t, "upgrade", "fusewatch", rig.Source("deploy/chart"), "--reuse-values", "--set", fmt.Sprint("config.dryRun=", on))
	awaitDryRun(t, on)
}

// awaitDryRun has kubelet fetch the ConfigMap at once, by annotating the agents' pods.
func awaitDryRun(t *testing.T, on bool) {
	t.Helper()
	var prompted time.Time
	for _, node := range cluster.Nodes {
		rig.Eventually(t, "the reload", func() bool {
			// kubelet may get to the annotation before it has the new ConfigMap.
			if time.Since(prompted) > 3*time.Second {
				cluster.Kubectl(t, "-n", "fusewatch", "annotate", "pods", "--all", "--overwrite", rig.Unique("reload=now"))
				prompted = time.Now()
			}
			value, found := rig.FindMetric(cluster.Metrics(t, node), "fusewatch_dry_run")
			return found && (value == 1) == on
		})
	}
}

// The README's path from dry run to uninstall, with its commands.
func TestAnOperatorsJourney(t *testing.T) {
	t.Cleanup(func() { cluster.Install(t, values...) })
	s := cluster.NewScene(t, cluster.Nodes[0])
	direct, staged, hanging := s.Volume(rig.Direct), s.Volume(rig.Staged), s.Volume(rig.Direct)
	w, held := s.Deployment(1, rig.UsingClaim(direct)), s.Deployment(1, rig.UsingClaim(staged), rig.Grace(90))
	s.Deployment(1, rig.UsingClaim(hanging)).AwaitWorking(nil, hanging)
	old := w.AwaitWorking(nil, direct)
	held.AwaitWorking(nil, staged)
	metric := func(name string, labels ...string) float64 {
		return rig.SumMetric(s.Metrics(t, s.Node), name, labels...)
	}

	t.Log("in dry run, a death is explained and the alert fires")
	s.Install(t, "config.dryRun=true", "scanInterval=1s")
	s.Kill(t, s.Node, direct)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FuseDryRun")
	agent := s.Agent(t, s.Node)
	table := check(s)
	contains(t, table, "dead", old[0].Name+": spare, as this is a dry run", "self-test: passed", "fanotify:  live")
	contains(t, s.Kubectl(t, "get", "events", "-A", "--field-selector", "source=fusewatch"), "FuseDryRun")
	rig.Scope(t, func(t rig.T) {
		rig.StartPrometheus(t, rig.Relay(t, func() string { return rig.MetricsOf(agent) })).AwaitAlert("FusewatchNeedsPerson")
	})
	wantDeletes(t, s, 0)

	t.Log("switched on, the same agent heals")
	setDryRun(t, false)
	w.AwaitWorking(old, direct)
	if s.Agent(t, s.Node).UID != agent.UID {
		t.Error("the agent was restarted")
	}

	t.Log("with a probe stuck, the agent exits in time and an upgrade gets a new one running")
	s.Touch(hanging+"/.fault", "hang")
	defer s.Touch(hanging+"/.fault", "")
	rig.Eventually(t, "the hang", func() bool { return metric("fusewatch_connections", "hung") == 1 })
	// The old pod stays terminating until the daemon answers, and the DaemonSet's status counts it.
	s.Helm(t, "upgrade", "fusewatch", rig.Source("deploy/chart"), "--reuse-values", "--set", "scanInterval=2s")
	rig.Eventually(t, "a new agent on each node", func() bool {
		return !slices.ContainsFunc(s.Nodes, func(node string) bool {
			return !slices.Contains(s.Agent(t, node).Spec.Containers[0].Args, "--scan-interval=2s")
		})
	})
	rig.Eventually(t, "the new agent's own stuck probe", func() bool { return metric("fusewatch_connections", "hung") == 1 })
	process := s.Exec(t, s.Node, "pgrep -f '^/usr/local/bin/fusewatch run.*interval=2s'")
	s.Signal(t, s.Node, syscall.SIGTERM, process)
	rig.Within(t, 5*time.Second, "the agent to exit", func() bool { return s.Exec(t, s.Node, "ps -o stat= "+process+" | grep -cv Z || true") == "0" })
	s.Touch(hanging+"/.fault", "")
	awaitAgent(s)

	t.Log("an uninstall in the middle of a hold leaves no taint")
	stalledHold(s, held, staged)
	// A stopped agent cannot release its node itself.
	stopped := agentProcess(s)
	s.Signal(t, s.Node, syscall.SIGSTOP, stopped)
	s.Helm(t, "uninstall", "fusewatch")
	if s.Tainted(t, s.Node) {
		t.Error("the taint is still there")
	}
	s.Exec(t, s.Node, "kill -KILL "+stopped+" || true")
	// The next agent would hold the node in order to clear the staging mount.
	remove(held)
	s.RemoveStagings()
	rig.Eventually(t, "nothing to be left", func() bool {
		return !strings.Contains(s.Kubectl(t, "get", "pods,clusterroles,clusterrolebindings,validatingadmissionpolicies", "-n", "fusewatch", "-o", "name"), "fusewatch")
	})

	t.Log("the plain manifests heal too")
	s.Kubectl(t, "apply", "-k", rig.Source("deploy"))
	defer s.Kubectl(t, "delete", "-k", rig.Source("deploy"))
	s.AwaitRollout(t, "fusewatch", "fusewatch")
	killAndHeal(w, direct)
}

func TestTheQuobyteChartWorksWithOnlyTheImageSwapped(t *testing.T) {
	// With fusewatch's own agents paused, only the monitor can heal.
	setDryRun(t, true)
	t.Cleanup(func() { setDryRun(t, false) })
	s := cluster.NewScene(t, cluster.Nodes[1])
	manifests := strings.NewReplacer("NODE", s.Node, "IMAGE", s.Agent(t, s.Node).Spec.Containers[0].Image, "NAMESPACE", s.Namespace).Replace(rig.Read(t, "testdata/quobyte.yaml"))
	_, stderr, err := rig.Try(manifests, "kubectl", "--kubeconfig", s.Kubeconfig, "-n", s.Namespace, "apply", "-f", "-")
	if err != nil {
		t.Fatal(err, stderr)
	}
	ours, other := s.Volume(rig.Direct), s.Volume(rig.Repairing)
	w := s.Deployment(2, rig.UsingClaim(ours))
	foreign := s.Deployment(1, rig.UsingClaim(other)).AwaitWorking(nil, other)[0]
	spared := s.Deployment(1, rig.UsingClaim(ours), rig.Annotated("report")).AwaitWorking(nil, ours)[0]
	s.AwaitRollout(t, s.Namespace, "monitor")

	s.Kill(t, s.Node, other)
	old := killAndHeal(w, ours)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodDeleted")
	if slices.ContainsFunc([]*corev1.Pod{foreign.Pod, spared.Pod}, func(p *corev1.Pod) bool { return !s.Pods.Get(p.UID).Deleted.IsZero() }) {
		t.Error("another driver's pod, or one that opted out, was deleted")
	}
	if log := s.Kubectl(t, "-n", s.Namespace, "logs", "daemonset/monitor"); strings.Contains(log, "forbidden") {
		t.Errorf("the monitor went beyond its RBAC:\n%s", log)
	}
}
