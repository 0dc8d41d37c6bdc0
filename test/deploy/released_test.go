//go:build rig

package deploy

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/fusewatch/fusewatch/test/rig"
)

// facts has one line for each value in a chart's manifests, such as "DaemonSet/fusewatch.spec.template.spec.hostPID = true".
type facts map[string]bool

func (f facts) without(other facts) facts {
	rest := maps.Clone(f)
	maps.DeleteFunc(rest, func(fact string, _ bool) bool { return other[fact] })
	return rest
}

// add names the items of a list by their content, so that a later chart may add items anywhere.
func (f facts) add(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		for field, inner := range value {
			f.add(path+"."+field, inner)
		}
	case []any:
		for _, item := range value {
			if name, named := nameOf(item); named {
				f.add(path+"["+name+"]", item)
			} else {
				f[fmt.Sprintf("%s has %v", path, item)] = true
			}
		}
	default:
		f[fmt.Sprintf("%s = %v", path, value)] = true
	}
}

func nameOf(item any) (name string, named bool) {
	object, _ := item.(map[string]any)
	if name, named = object["name"].(string); !named {
		name, named = object["alert"].(string)
	}
	return name, named
}

// addRights lists each right by itself, however the rules group them.
func (f facts) addRights(role string, rules []rbacv1.PolicyRule) {
	for _, rule := range rules {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				f[fmt.Sprintf("%s may %s %s of %q", role, verb, resource, rule.APIGroups)] = true
			}
		}
	}
}

func factsOf(t *testing.T, chart string, flags ...string) facts {
	t.Helper()
	// The first chart installs its admission policy only if the cluster lists this API.
	const policies = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"
	found := facts{}
	for manifest := range strings.SplitSeq(rig.Run(t, append([]string{"helm", "template", "fusewatch", chart, policies}, flags...)...), "\n---\n") {
		var object map[string]any
		var role rbacv1.ClusterRole // every kind has its first fields
		rig.Check(t, yaml.Unmarshal([]byte(manifest), &object))
		rig.Check(t, yaml.Unmarshal([]byte(manifest), &role))
		delete(object, "rules")
		found.add(role.Kind+"/"+role.Name, object)
		found.addRights(role.Kind+"/"+role.Name, role.Rules)
	}
	return found
}

var (
	// mayGo matches what the first chart rendered and a later one need not.
	mayGo = regexp.MustCompile(strings.Join([]string{
		// The logic of policies and alerts, and words for people. Other tests show what those do.
		`^ValidatingAdmissionPolicy/\S+\.spec\.(validations|variables|matchConstraints)`,
		`^PrometheusRule/\S+\.(expr|annotations\.\w+) = `,
		// The default tag is the chart's version.
		`\.image = fusewatch:`,
		// TestTheUninstallJobToleratesNoDeadNode forbids this one.
		`^Job/\S+\.tolerations has map\[operator:Exists\]`,
	}, "|"))
	// mayStay matches what a value took out of the first chart, and is there for another reason now: the readiness gate.
	mayStay = regexp.MustCompile(`^ClusterRole/fusewatch may patch pods/status`)
)

// The first release's chart is the oracle: what it renders is still rendered, and what a value takes out is still taken out.
func TestReleasedValuesKeepTheirEffect(t *testing.T) {
	released, today := rig.Source("test/kind/testdata/first-chart"), rig.Source("deploy/chart")
	// "helm upgrade --reuse-values" gives today's templates the old chart's defaults, and none of the new ones.
	reused := rig.TempDir(t)
	rig.Check(t, os.CopyFS(reused, os.DirFS(today)))
	rig.Write(t, reused+"/values.yaml", rig.Read(t, released+"/values.yaml"))

	defaults := factsOf(t, released)
	for name, flags := range map[string][]string{
		"defaults":    nil,
		"every value": {"--values", "testdata/released-values.yaml"},
		"evict a Job": {"--set", "config.method=evict,config.ownerKinds={Job.batch}"},
		"empty":       {"--set-json", `{"triggers":[],"tolerations":[],"nodeSelector":null,"resources":null,"priorityClassName":""}`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := factsOf(t, released, flags...)
			for how, chart := range map[string]string{"an install": today, "an upgrade with --reuse-values": reused} {
				got := factsOf(t, chart, flags...)
				for _, fact := range slices.Sorted(maps.Keys(want.without(got))) {
					if !mayGo.MatchString(fact) {
						t.Errorf("%s lacks: %s", how, fact)
					}
				}
				for fact := range defaults.without(want) {
					if got[fact] && !mayStay.MatchString(fact) {
						t.Errorf("%s still has: %s", how, fact)
					}
				}
			}
		})
	}
}
