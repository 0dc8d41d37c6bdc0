//go:build rig

package node

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func wantOutlook(t *testing.T, forecast *rig.Status, pod *corev1.Pod, remedy, loses string, needsAttention bool) rig.Outlook {
	t.Helper()
	got := forecast.Outlook(pod.Name)
	if got.Remedy != remedy || !strings.Contains(got.Loses, loses) || got.NeedsAttention != needsAttention {
		t.Errorf("pod %s has %+v, want %s, %q and %v", pod.Name, got, remedy, loses, needsAttention)
	}
	return got
}

func TestWhatIfGivesEachPodTheRemedyThatItThenGets(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	_, ofDeployment := s.ofADeployment()
	plain, expendable := []*rig.User{v.User(ofDeployment), v.User(ofDeployment)}, s.withFile(v.User(scratch, rig.Annotated("delete")))
	keeping, holding, notebook := s.withFile(v.User(scratch)), s.startKeeper(v), s.startKeeper(v, rig.Unowned)
	m := s.startIn(rig.NewFleet(t, api, 1))
	m.agent.AwaitConnections(6, "healthy")

	forecast := m.status("--what-if")
	if both := wantOutlook(t, forecast, plain[0].Pod, "replace", "memory", false); both.Kind != "Deployment" || len(both.Pods) != 2 {
		t.Errorf("the Deployment's row is %+v", both)
	}
	wantOutlook(t, forecast, expendable.Pod, "replace", "local volumes", false)
	if got := wantOutlook(t, forecast, keeping.Pod, "repair", "open files", false); got.IfRepairFails != "none" {
		t.Errorf("if its repair fails, a pod with a file gets %q", got.IfRepairFails)
	}
	wantOutlook(t, forecast, holding.Pod, "restart", "a container's memory", false)
	wantOutlook(t, forecast, notebook.Pod, "repair", "a process that has to be restarted", false)
	if got := fmt.Sprint(forecast.Drivers); got != "[{"+v.Driver+" 6 0 0 false}]" || forecast.ExitCode != 0 || v.Calls() != "" {
		t.Errorf("the drivers are %s, the exit code is %d, and the driver has had %q", got, forecast.ExitCode, v.Calls())
	}

	v.Kill()
	s.AwaitDeleted(plain[0].Pod, plain[1].Pod, expendable.Pod)
	s.awaitRepaired(keeping)
	s.AwaitEvent(t, s.Namespace, holding.UID, "FuseContainerStopped")
	s.spared(notebook.Pod, "StaleProcess")
	if tried := m.status("--what-if").Drivers; len(tried) != 1 || tried[0].Incidents != 1 {
		t.Errorf("afterwards the drivers are %+v", tried)
	}
}

func TestWhatIfPutsALossForAMissingSecretAndBrokenPodsFirst(t *testing.T) {
	s := newScene(t)
	v, secret := s.withSecret()
	stateful, well, broken := v.User(rig.OwnedBy("apps/v1", "StatefulSet", "notebook")), s.Pod(), s.Pod(rig.Annotated("report"))
	s.Serve(well)
	s.Serve(broken).Kill()
	m := s.startIn(rig.NewFleet(t, api, 1))
	s.spared(broken, "Annotated")
	m.agent.AwaitConnections(2, "healthy")
	wantOutlook(t, m.status("--what-if"), stateful.Pod, "repair", "open files", false)

	for status, advice := range map[int]string{http.StatusForbidden: "create rolebinding", http.StatusNotFound: "fusewatch.io/action=repair"} {
		s.proxy.Fail(func(r rig.Request) bool { return r.Path == secret }, rig.Refusal(status))
		forecast := m.status("--what-if")
		got := wantOutlook(t, forecast, stateful.Pod, "replace", "memory", true)
		contains(t, fmt.Sprint(got.NextSteps[0]), advice)
		if first := forecast.Workloads[0]; !first.AlreadyBroken || first.Pods[0].Name != broken.Name || forecast.Workloads[1].Name != "notebook" || forecast.ExitCode != 1 {
			t.Errorf("the forecast is %+v", forecast)
		}
	}
	table, _, _ := rig.StatusText(t, api.Kubeconfig, append(m.flags, "--what-if")...)
	t.Log("\n" + table)
	contains(t, table, "These need attention", "BROKEN NOW: stays broken", "StatefulSet/notebook", "1 pod could not be healed. 2 would be replaced")
}

func TestWhatIfChangesNothingAndAgreesWithTheDeath(t *testing.T) {
	s := newScene(t)
	free, blocked, direct := s.stage(1), s.stageAnother(1), s.Pod()
	tolerant, slow, bare := blocked.user(toleratesAll), blocked.user(rig.Grace(300)), s.Pod(rig.Unowned)
	s.Serve(direct)
	daemons := []*rig.Daemon{blocked.daemon, s.Serve(bare)}
	host := rig.Serve(t, nil, rig.TempDir(t))
	onHost := s.Pod(rig.With(rig.HostPath(host.Path), rig.At("/host")))
	s.StartContainer(onHost, host.Path, "/host")
	m := s.startIn(rig.NewFleet(t, api, 1), s.configFlag("{dryRun: true, repair: never}"))
	m.agent.AwaitConnections(5, "healthy")

	forecast := m.status("--what-if")
	wantRow(t, forecast, tolerant, "PassesTaint", "toleration", blocked.pods[0])
	wantRow(t, forecast, slow, "LongGrace", "maxGracePeriod", blocked.pods[0])
	wantRow(t, forecast, blocked.pods[0], "UserInTheWay", tolerant.Name)
	wantRow(t, forecast, bare, "NoOwner", "run it under a Deployment")
	contains(t, forecast.Pod(bare.Name).NextStep, "set config.repair=fallback")
	wantRow(t, forecast, onHost, "HostPathNotListed", "config.hostPaths")
	if len(forecast.Pods) != 5 || forecast.ExitCode != 1 || forecast.Pod(slow.Name).Claim != blocked.name {
		t.Errorf("the forecast is %+v", forecast)
	}
	if writes := s.proxy.Requests.Where(func(r rig.Request) bool { return r.Method != http.MethodGet && !r.Trial }); len(writes) > 0 {
		t.Errorf("the agent sent %v", writes)
	}

	for _, daemon := range append(daemons, free.daemon) {
		daemon.Kill()
	}
	s.AwaitEvent(t, s.Namespace, free.pods[0].UID, "FuseDryRun")
	s.spared(slow, "UserInTheWay")
	status := m.status()
	wantRow(t, status, free.pods[0], "DryRun", "set config.dryRun=false")
	for _, pod := range []*corev1.Pod{tolerant, slow, blocked.pods[0], bare} {
		if got, want := status.Pod(pod.Name).Reason, forecast.Pod(pod.Name).Reason; got != want {
			t.Errorf("pod %s is %s, and was forecast as %s", pod.Name, got, want)
		}
	}
}

func TestWhatIfFindsWhatTheAPIServerWouldRefuse(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	protected, beside, bare := v.User(), v.User(), s.StartVolume(false).User(rig.Unowned)
	m := s.startIn(rig.NewFleet(t, api, 1), s.noRepair())
	m.agent.AwaitConnections(2, "healthy")
	deletesProtected := func(r rig.Request) bool { return r.Removes() && r.Names(rig.PathOf(protected.Pod)) }
	s.proxy.Fail(deletesProtected, rig.Refusal(http.StatusBadRequest))
	forecast := m.status("--what-if")
	wantRow(t, forecast, protected.Pod, "APIRefused", "webhook", beside.Pod)
	contains(t, forecast.Pod(protected.Name).Explanation, "policy.test")

	s.configFlag("repair: fallback")
	m.agent.Await("configuration reloaded")
	if forecast = m.status("--what-if"); forecast.ExitCode != 0 {
		t.Errorf("with repair, the forecast is %+v", forecast)
	}
	s.proxy.Fail(func(r rig.Request) bool { return strings.Contains(r.Path, "csidrivers") }, rig.Refusal(http.StatusForbidden))
	contains(t, m.status("--what-if").Pod(bare.Name).Explanation, "no owner", "not repaired in place: the agent may not get csidrivers")
	if v.Calls() != "" {
		t.Errorf("the driver has had %s", v.Calls())
	}
}
