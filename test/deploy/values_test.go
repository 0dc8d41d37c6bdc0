//go:build rig

package deploy

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestBadValuesAreRefused(t *testing.T) {
	for value, want := range map[string]string{
		"dryRun=true": "dryRun", "config.dryrun=true": "dryrun", "config.method=kill": "method",
		"config.maxGracePeriod=30": "maxGracePeriod", "kubeletDir=relative": "kubeletDir",
		"config.repair=true": "repair", "repairSecrets[0].namespace=a": "name", "repairSecrets[0].namespace=a,repairSecrets[0].name=": "name",
		"scanInterval=0s": "scanInterval", "scanInterval=9999999h": "scanInterval", "triggers={none,ebpf}": "triggers", "logLevel=loud": "logLevel",
		"logLevel=info --kube-version 1.23.0": "kubeVersion",
	} {
		if manifests, problem := render("--set " + value); manifests != "" || !strings.Contains(problem, want) {
			t.Errorf("%s gave %q", value, problem)
		}
	}
}

// Each configuration goes to the agent as it is, and to the chart. What the chart makes of it goes to the agent too.
func TestTheChartAndTheAgentRefuseTheSameConfigurations(t *testing.T) {
	long := func(n int) string { return strings.Repeat("a", n) }
	names := []string{`a`, `"1"`, `"y"`, `A.b`, `a/b`, `a..b`, `a-`, `a.-b`, `a/`, `"a*"`, `""`, `"a\n"`, long(63), long(64), long(253), long(254)}
	durations := []string{`0`, `0s`, `1s`, `0.5s`, `999ms`, `500ms500ms`, `0.1m`, `1h30m`, `30`, `-1s`, `1d`, `9999999h`}
	for form, values := range map[string][]string{
		`version: X`:                          {`1`, `2`},
		`dryRun: X`:                           {`true`, `maybe`, `1`},
		`restage: X`:                          {`false`, `null`},
		`method: X`:                           {`evict`, `EVICT`, `Delete`, `evicts`, `1`},
		`repair: X`:                           {`Never`, `FIRST`, `always`},
		`driverSettings: {a: {holdUntil: X}}`: {`lastUser`, `lastuser`, `last`},
		`maxGracePeriod: X`:                   durations,
		`abortHungAfter: X`:                   {`1s`, `10ms`},
		`driverSettings: {a: {wait: X}}`:      durations,
		`driverSettings: {X: {}}`:             names,
		`drivers: {include: [X]}`:             names,
		`namespaces: {exclude: [X]}`:          names,
		`maxHeldNodes: X`:                     {`1`, `"2"`, `999999`, `1%`, `100%`, `0`, `0%`, `101%`, `-1`, `1.5`, `1000000`, `all`},
		`ownerKinds: [X]`:                     {`Job`, `Job.batch`, `CloneSet.apps.kruise.io`, `Deployment`, `replicaset`, `A.B`, `apps/ReplicaSet`, `A.` + long(253), `A.` + long(254)},
		`hostPaths: [X]`:                      {`/`, `/a b`, `a`, `/a*`, `"/a\0"`},
		`podSelector: X`:                      {`""`, `"a=b,!c"`, `"x.io/a in (b, c)"`, `"a b"`, `"a in b"`, `"a=b,"`, `"a=` + long(64) + `"`, long(253) + `/a`, long(254) + `/a`},
	} {
		t.Run(form, func(t *testing.T) {
			t.Parallel()
			for _, value := range values {
				wantSameVerdict(t, strings.Replace(form, "X", value, 1))
			}
		})
	}
}

func TestAWordInCapitalsGetsTheSameRights(t *testing.T) {
	const rbac = " --show-only templates/rbac.yaml"
	want, _ := render("--set config.method=evict,config.repair=never" + rbac)
	if got, problem := render("--set config.method=EVICT,config.repair=Never" + rbac); got != want || !strings.Contains(got, "pods/eviction") {
		t.Errorf("got %s%s", problem, got)
	}
}

func wantSameVerdict(t *testing.T, config string) {
	t.Helper()
	_, agentSays, refusedByAgent := rig.Try(config, "fusewatch", "validate", "-")
	manifests, chartSays, refusedByChart := rig.Try("config: {"+config+"}", "helm", "template", "fusewatch", rig.Source("deploy/chart"), "--values", "-", "--show-only", "templates/daemonset.yaml")
	if key, _, _ := strings.Cut(config, ":"); refusedByChart != nil {
		if refusedByAgent == nil || !strings.Contains(chartSays, key) {
			t.Errorf("%.80s: the agent says %q, and the chart %q", config, agentSays, chartSays)
		}
		return
	}
	var written corev1.ConfigMap
	rig.Check(t, yaml.Unmarshal([]byte(manifests[strings.Index(manifests, "apiVersion: v1"):]), &written))
	if _, says, err := rig.Try(written.Data["config.yaml"], "fusewatch", "validate", "-"); err != nil || written.Data["config.yaml"] == "" {
		t.Errorf("%.80s: the chart lets it reach the agent, which says %q", config, says)
	}
}

func TestTheChartTakesOnlySelectorsThatParse(t *testing.T) {
	chart := rig.TempDir(t)
	rig.Write(t, chart+"/Chart.yaml", "{apiVersion: v2, name: pattern, version: 1.0.0}")
	rig.Write(t, chart+"/templates/_checks.tpl", rig.Read(t, rig.Source("deploy/chart/templates/_checks.tpl")))
	rig.Write(t, chart+"/templates/pattern.yaml", `pattern: {{ include "fusewatch.selectorPattern" . | toJson }}`)
	var rendered struct{ Pattern string }
	rig.Check(t, yaml.Unmarshal([]byte(rig.Run(t, "helm", "template", chart)), &rendered))
	pattern, random, taken := regexp.MustCompile(rendered.Pattern), rand.New(rand.NewPCG(1, 1)), 0
	pieces := []string{"a", "a", "a", "B", "1", "in", "notin", " in (", " notin(", "(", ")", ")", ",", ",", " ", " ", "=", "!", "!=", "<", ">", "/", ".", "-", "_", "\n"}
	for range 100_000 {
		var selector string
		for range random.IntN(9) {
			selector += pieces[random.IntN(len(pieces))]
		}
		if !pattern.MatchString(selector) {
			continue
		}
		taken++
		if _, err := labels.Parse(selector); err != nil {
			t.Fatalf("the chart takes %q: %v", selector, err)
		}
	}
	if taken < 10_000 {
		t.Errorf("the chart took only %d selectors", taken)
	}
}
