//go:build rig

package kind

import "testing"

func TestAFullNodeCostsFewRequests(t *testing.T) {
	t.Cleanup(func() { reinstall(t) })
	s := wholeNode(t, cluster.Nodes[1])
	tenants := s.FillNode()
	for _, c := range []struct {
		repair string
		most   int
	}{{"first", 300}, {"never", 500}} {
		cluster.Install(t, "config.repair="+c.repair, "podAnnotations.repair="+c.repair)
		awaitOnlyNewAgents(t)
		total, kinds := s.CountRequests(func() { s.KillAndAwait(tenants, c.repair == "first") })
		if t.Logf("with repair: %s, %d requests: %s", c.repair, total, kinds); total > c.most {
			t.Errorf("want at most %d", c.most)
		}
	}
}
