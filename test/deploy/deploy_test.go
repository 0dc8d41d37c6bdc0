//go:build rig

// Package deploy tests the chart's templates and the alert rules, with no cluster.
package deploy

import (
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func render(flags string) (manifests, problem string) {
	manifests, problem, _ = rig.Try("", append([]string{"helm", "template", "fusewatch", rig.Source("deploy/chart"), "--no-hooks"}, strings.Fields(flags)...)...)
	return manifests, problem
}

func TestValuesShapeTheManifests(t *testing.T) {
	const admission = "--api-versions admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"
	const secrets = `--set-json repairSecrets=[{"namespace":"a","name":"one"},{"namespace":"b","name":"three"},{"namespace":"a","name":"2"}]`
	for flags, c := range map[string]struct{ with, without []string }{
		"":                                        {[]string{"verbs: [delete]", "pods/status", "[jobs]", "[nodes]"}, []string{"csidrivers", "secrets", "eviction", "ValidatingAdmissionPolicy", "PodMonitor"}},
		"--set config.method=evict":               {[]string{"pods/eviction"}, []string{"verbs: [delete]", "pods/status"}},
		"--set config.restage=false":              {nil, []string{"[nodes]"}},
		"--set config.ownerKinds={ReplicaSet}":    {nil, []string{"[jobs]", "pods/status"}},
		"--set-json config.ownerKinds=[]":         {nil, []string{"[jobs]"}},
		"--set config.repair=first":               {[]string{"csidrivers"}, []string{"secrets"}},
		secrets:                                   {nil, []string{"secrets"}},
		secrets + " --set config.repair=fallback": {[]string{`namespace: "a"`, `[secrets], resourceNames: ["one","2"], verbs: [get]`, `resourceNames: ["three"]`}, nil},
		// An upgrade from the first release with --reuse-values has no such key.
		"--set config.repair=first --set-json repairSecrets=null": {nil, []string{"secrets"}},
		admission: {[]string{"ValidatingAdmissionPolicyBinding"}, nil},
		admission + " --set admissionPolicy.enabled=false":       {nil, []string{"ValidatingAdmissionPolicy"}},
		"--set kubeletDir=/var/lib/k0s/kubelet":                  {[]string{`mountPath: "/var/lib/k0s/kubelet"`}, []string{"/var/lib/kubelet"}},
		"--set-json tolerations=[] --set-json triggers=[]":       {[]string{"key: " + rig.Taint, "--triggers=none"}, []string{"- operator: Exists"}},
		"--set podMonitor.enabled=true,podMonitor.labels.team=a": {[]string{"kind: PodMonitor", "\n    team: a\n"}, nil},
		"--set prometheusRule.enabled=true":                      {[]string{"alert: FusewatchBlind", "{{ $labels.instance }}"}, nil},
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

func TestBadValuesAreRefused(t *testing.T) {
	for value, want := range map[string]string{
		"dryRun=true": "dryRun", "config.dryrun=true": "dryrun", "config.method=kill": "method",
		"config.maxGracePeriod=30": "maxGracePeriod", "kubeletDir=relative": "kubeletDir",
		"config.repair=true": "repair", "repairSecrets[0].namespace=a": "name", "repairSecrets[0].namespace=a,repairSecrets[0].name=": "name",
	} {
		if manifests, problem := render("--set " + value); manifests != "" || !strings.Contains(problem, want) {
			t.Errorf("%s gave %q", value, problem)
		}
	}
}

func TestAlerts(t *testing.T) {
	rig.Run(t, "promtool", "test", "rules", "testdata/alerts.yaml")
	runbook, tests := rig.Read(t, rig.Source("docs/monitoring.md")), rig.Read(t, "testdata/alerts.yaml")
	for line := range strings.Lines(rig.Read(t, rig.Source("deploy/chart/alerts.yaml"))) {
		if _, name, ok := strings.Cut(strings.TrimSpace(line), "alert: "); ok && (!strings.Contains(runbook, "### "+name+"\n") || !strings.Contains(tests, name)) {
			t.Errorf("%s has no runbook entry, or no test", name)
		}
	}
}
