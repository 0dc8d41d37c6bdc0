//go:build rig

// Package deploy tests the chart's templates and the alert rules, with no cluster.
package deploy

import (
	"slices"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/fusewatch/fusewatch/test/rig"
)

func render(flags string) (manifests, problem string) {
	manifests, problem, _ = rig.Try("", append([]string{"helm", "template", "fusewatch", rig.Source("deploy/chart"), "--no-hooks"}, strings.Fields(flags)...)...)
	return manifests, problem
}

func TestValuesShapeTheManifests(t *testing.T) {
	const noGate = "--set readinessGate.enabled=false "
	// An upgrade with --reuse-values has none of the values that were added since.
	const reused = `--set-json {"readinessGate":null,"resourceQuota":null,"openShift":null,"affinity":null}`
	const readsSecrets = "[secrets], verbs: [get]"
	const secrets = `--set-json repairSecrets=[{"namespace":"a","name":"one"},{"namespace":"b","name":"three"},{"namespace":"a","name":"2"}]`
	for flags, c := range map[string]struct{ with, without []string }{
		"": {
			[]string{"verbs: [delete]", "pods/status", "[jobs]", "[nodes], verbs: [get", "[leases]", "ValidatingAdmissionPolicyBinding", "kind: ResourceQuota", "fargate", "csidrivers", "impersonate-on:associated-node:get"},
			[]string{readsSecrets, "verbs: [impersonate]", "eviction", "PodMonitor", "openshift"},
		},
		reused + " --set config.method=evict":           {[]string{"[pods/status]", "kind: ResourceQuota"}, []string{"affinity"}},
		noGate + "--set config.method=evict":            {[]string{"pods/eviction"}, []string{"verbs: [delete]", "[pods/status]"}},
		"--set config.restage=false":                    {nil, []string{"[nodes], verbs: [get", "kind: Role\n"}},
		noGate + "--set config.ownerKinds={ReplicaSet}": {nil, []string{"[jobs]", "[pods/status]"}},
		"--namespace kube-system":                       {[]string{"verbs: [get, list, create"}, []string{"ResourceQuota"}},
		"--namespace kube-system --kube-version 1.29.0": {nil, []string{"leases", "FUSEWATCH_DAEMONSET"}},
		"--set priorityClassName=high":                  {nil, []string{"ResourceQuota"}},
		"--api-versions security.openshift.io/v1":       {[]string{"resourceNames: [privileged], verbs: [use]"}, nil},
		"--set openShift=true,config.restage=false":     {[]string{"resourceNames: [privileged], verbs: [use]"}, []string{"verbs: [get, list, create"}},
		"--set-json config.ownerKinds=[]":               {nil, []string{"[jobs]"}},
		"--set config.repair=first":                     {[]string{"csidrivers"}, []string{readsSecrets}},
		secrets + " --set config.repair=never":          {nil, []string{"csidrivers", "secrets"}},
		secrets:                                         {[]string{`namespace: "a"`, `[secrets], resourceNames: ["one","2"], verbs: [get]`, `resourceNames: ["three"]`}, nil},
		"--set readAllSecrets=true":                     {[]string{readsSecrets}, nil},
		"--set readAllSecrets=true,config.repair=never": {nil, []string{"secrets"}},
		// An upgrade with --reuse-values may have no such key.
		"--set config.repair=first --set-json repairSecrets=null": {nil, []string{readsSecrets, "[secrets], resourceNames"}},
		"--kube-version 1.29.5-gke.1":                             {nil, []string{"ValidatingAdmissionPolicy"}},
		"--set admissionPolicy.enabled=false":                     {nil, []string{"ValidatingAdmissionPolicy"}},
		"--set kubeletDir=/var/lib/k0s/kubelet":                   {[]string{`mountPath: "/var/lib/k0s/kubelet"`}, []string{"/var/lib/kubelet"}},
		"--set-json tolerations=[] --set-json triggers=[]":        {[]string{"key: " + rig.Taint, "--triggers=none"}, []string{"- operator: Exists"}},
		"--set podMonitor.enabled=true,podMonitor.labels.team=a":  {[]string{"kind: PodMonitor", "\n    team: a\n"}, nil},
		"--set prometheusRule.enabled=true":                       {[]string{"alert: FusewatchBlind", "{{ $labels.instance }}"}, nil},
	} {
		manifests, problem := render(flags)
		for _, text := range append(c.with, "kind: DaemonSet") {
			if !strings.Contains(manifests, text) {
				t.Errorf("with %q, %q is missing %s", flags, text, problem)
			}
		}
		for _, text := range c.without {
			if strings.Contains(manifests, text) {
				t.Errorf("with %q, %q is there", flags, text)
			}
		}
	}
}

func TestTheUninstallJobsTolerateNoDeadNode(t *testing.T) {
	for _, name := range []string{"fusewatch-stop", "fusewatch-release"} {
		t.Run(name, func(t *testing.T) { wantNoDeadNodeTolerated(t, name) })
	}
}

func wantNoDeadNodeTolerated(t *testing.T, name string) {
	t.Helper()
	job := func(flags ...string) corev1.PodSpec {
		manifests := rig.Run(t, append([]string{"helm", "template", "fusewatch", rig.Source("deploy/chart"), "--show-only", "templates/release-hook.yaml"}, flags...)...)
		var job batchv1.Job
		rig.Check(t, yaml.Unmarshal([]byte(manifests[strings.Index(manifests, "apiVersion: batch/v1\nkind: Job\nmetadata:\n  name: "+name):]), &job))
		return job.Spec.Template.Spec
	}
	spec := job("--set-json", `tolerations=[{"operator":"Exists"},{"operator":"Exists","effect":"NoSchedule"},{"key":"node.kubernetes.io/unreachable","operator":"Exists"},{"key":"gpu","operator":"Exists"}]`)
	for key, want := range map[string]bool{rig.Taint: true, "gpu": true, corev1.TaintNodeUnreachable: false, corev1.TaintNodeNotReady: false} {
		tolerates := func(t corev1.Toleration) bool {
			return t.ToleratesTaint(&corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
		}
		if slices.ContainsFunc(spec.Tolerations, tolerates) != want {
			t.Errorf("that the Job tolerates %s is %t", key, !want)
		}
	}
	if spec.Containers[0].SecurityContext.RunAsUser == nil || job("--set", "openShift=true").Containers[0].SecurityContext.RunAsUser != nil {
		t.Error("the Job needs a user ID, except on OpenShift, which chooses one")
	}
}

func TestAlerts(t *testing.T) {
	rig.Run(t, "promtool", "test", "rules", "testdata/alerts.yaml")
	runbook, tests := rig.Read(t, rig.Source("docs/runbook.md")), rig.Read(t, "testdata/alerts.yaml")
	for line := range strings.Lines(rig.Read(t, rig.Source("deploy/chart/alerts.yaml"))) {
		if _, name, ok := strings.Cut(strings.TrimSpace(line), "alert: "); ok && (!strings.Contains(runbook, "## "+name+"\n") || !strings.Contains(tests, name)) {
			t.Errorf("%s has no runbook entry, or no test", name)
		}
	}
}
