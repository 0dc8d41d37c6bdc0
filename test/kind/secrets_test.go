//go:build rig

package kind

import (
	"net/http"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestSecretsWithoutAList(t *testing.T) {
	s, gone := cluster.NewScene(t, cluster.Nodes[0]), cluster.Namespace(t)
	upgrade := func(values string) string {
		return cluster.Helm(t, "upgrade", "fusewatch", rig.Source("deploy/chart"), "--reuse-values", "--set", values)
	}
	t.Cleanup(func() { reinstall(t) })
	reinstall(t, "config.repair=fallback", "repairSecrets[0].namespace="+gone, "repairSecrets[0].name=listed")
	secret := createSecret(s, "own")
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil, rig.PublishedWith(secret.Namespace, secret.Name))
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]

	t.Log("on a cluster without constrained impersonation, the chart's rules for that grant nothing")
	for _, node := range cluster.Nodes {
		if status := agentsClient(s).GetAsNode(t, node, rig.In(s.Namespace, "secrets/own")); status != http.StatusForbidden {
			t.Errorf("as node %s, the agent gets %d", node, status)
		}
	}

	t.Log("a listed namespace that is going, or has gone, fails no upgrade")
	s.Do(t, http.MethodDelete, "/api/v1/namespaces/"+gone, nil)
	contains(t, upgrade("logLevel=info"), "there is no namespace "+gone)
	rig.Eventually(t, "the namespace to go", func() bool { return !strings.Contains(s.Kubectl(t, "get", "namespaces"), gone+" ") })

	t.Log("one value serves every namespace, and says what it exposes")
	contains(t, upgrade("readAllSecrets=true"), "there is no namespace "+gone, "can read every Secret")
	s.Kill(t, s.Node, volume)
	awaitRepaired(s, pod, volume)
	wantConfinement(t, agentsClient(s), http.MethodGet, rig.In(s.Namespace, "secrets"), "", false)
}
