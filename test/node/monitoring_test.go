//go:build rig

package node

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestTheDashboardAlertsAndReferenceFitARealAgent(t *testing.T) {
	s := newScene(t)
	agent := s.start()
	prometheus := rig.StartPrometheus(t, agent.Address)
	owner := rig.OwnedBy("apps/v1", "ReplicaSet", s.Name)
	healed, spared := s.Pod(owner), s.Pod(rig.Unowned)
	first, second := s.serveData(healed), s.Serve(spared)
	rig.Eventually(t, "a scrape", func() bool { return prometheus.Series("fusewatch_deaths_total") > 0 })
	first.Kill()
	second.Kill()
	s.AwaitDeleted(healed)
	s.serveData(s.Pod(owner))
	prometheus.AwaitAlert("FusewatchNeedsPerson")

	dashboard := rig.Decode[struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}](t, []byte(rig.Read(t, rig.Source("deploy/dashboard.json"))))
	variables := strings.NewReplacer("$node", ".*", "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rig.Eventually(t, "data in the panel "+panel.Title, func() bool { return prometheus.Series(variables.Replace(target.Expr)) > 0 })
		}
	}
	if len(dashboard.Panels) == 0 || prometheus.Series("count by (instance) (fusewatch_build_info)") != 1 {
		t.Error("the dashboard has no panel, or its list of nodes is empty")
	}

	_, page := agent.Get("/metrics")
	if _, problems, err := rig.Try(page, "promtool", "check", "metrics"); err != nil {
		t.Errorf("promtool: %s", problems)
	}
	served := slices.DeleteFunc(matches(`(?m)^# TYPE (\w+)`, page), func(name string) bool { return strings.HasPrefix(name, "fusewatch_process_") })
	if documented := matches("(?m)^\\| `(fusewatch_\\w+)`", rig.Read(t, rig.Source("docs/monitoring.md"))); !slices.Equal(served, documented) {
		t.Errorf("the agent serves\n%v\nbut docs/monitoring.md lists\n%v", served, documented)
	}
	for _, name := range matches(`(fusewatch_\w+)`, rig.Read(t, rig.Source("deploy/chart/alerts.yaml"))) {
		if !slices.Contains(served, name) {
			t.Errorf("an alert uses %s, which the agent does not serve", name)
		}
	}
}

func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return found
}
