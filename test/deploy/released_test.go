//go:build rig

package deploy

import (
	"os"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestStoredValuesKeepTheirEffect(t *testing.T) {
	// "helm upgrade --reuse-values" gives today's templates an earlier chart's defaults, and none of the later ones.
	reused := rig.TempDir(t)
	rig.Check(t, os.CopyFS(reused, os.DirFS(rig.Source("deploy/chart"))))
	rig.Write(t, reused+"/values.yaml", rig.Read(t, "testdata/released-defaults.yaml"))

	for how, chart := range map[string]string{"an install": rig.Source("deploy/chart"), "an upgrade with --reuse-values": reused} {
		if defaults := rig.Run(t, "helm", "template", "fusewatch", chart); !strings.Contains(defaults, "verbs: [get, watch, patch]") {
			t.Errorf("with no values, %s cannot restage", how)
		}
		manifests := strings.Join(strings.Fields(rig.Run(t, "helm", "template", "fusewatch", chart, "--values", "testdata/released-values.yaml")), " ")
		for _, want := range []string{
			`image: "registry.example/fusewatch:custom" imagePullPolicy: Always`, "imagePullSecrets: - name: registry", `mountPath: "/var/lib/k0s/kubelet"`,
			"dryRun: true", "method: evict", "pods/eviction", "maxGracePeriod: 1m30s", "restage: false", "spareLocalData: true",
			"drivers: exclude: - Other.example.com include: - csi.example.com - vendor/flex", "namespaces: exclude: - kube-system include: - web",
			"podSelector: tier in (web, api),!batch", "ownerKinds: - ReplicaSet - CloneSet.apps.kruise.io",
			"driverSettings: csi.example.com: hold: false wait: 20s csi.juicefs.com: wait: 0",
			"--triggers=fanotify", "--scan-interval=1m", "--log-level=debug", "limits: memory: 512Mi requests: cpu: 20m memory: 64Mi",
			"- key: gpu operator: Exists", "pool: storage", `priorityClassName: "high"`, "annotations: team: storage",
			"release: monitors", "interval: 1m", "release: rules",
		} {
			if !strings.Contains(manifests, want) {
				t.Errorf("%s lacks %q", how, want)
			}
		}
		const uninstallsRight = "resources: [daemonsets], resourceNames: [fusewatch], verbs: [delete]"
		manifests = strings.Replace(manifests, uninstallsRight, "", 1)
		for _, unwanted := range []string{"ValidatingAdmissionPolicy", "[jobs]", "verbs: [delete]", "verbs: [get, watch, patch]"} {
			if strings.Contains(manifests, unwanted) {
				t.Errorf("%s has %q", how, unwanted)
			}
		}
	}
}
