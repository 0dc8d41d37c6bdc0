//go:build rig

package node

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// releasedConfig returns a file that uses every key of the first release.
func (s *scene) releasedConfig(excludedNamespace string) string {
	s.t.Helper()
	return strings.NewReplacer("$INCLUDED", s.Namespace, "$EXCLUDED", excludedNamespace).Replace(rig.Read(s.t, "testdata/released/config.yaml"))
}

// Each pod's verdict depends on one key or annotation. TestReleasedAgent has method and maxGracePeriod, which no verdict shows.
// It runs alone, since check probes every FUSE mount of the machine.
func TestReleasedConfiguration(t *testing.T) {
	s := alone(t)
	var paths []string
	use := func(driver string, pod *corev1.Pod) { paths = append(paths, s.VolumePath(pod, driver, pod.Name)) }
	for name, option := range map[string]rig.PodOption{
		"replica-set":      rig.OwnedBy("apps/v1", "ReplicaSet", "a"),
		"stateful-set":     rig.OwnedBy("apps/v1", "StatefulSet", "b"),
		"clone-set":        rig.OwnedBy("apps.kruise.io/v1alpha1", "CloneSet", "c"),
		"local-data":       rig.With(corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}, rig.At("/scratch")),
		"labelled":         func(p *corev1.Pod) { p.Labels = map[string]string{"batch": "yes"} },
		"annotated-report": rig.Annotated("report"),
		"annotated-wrong":  rig.Annotated("nonsense"),
	} {
		use(rig.Direct, s.Pod(named(name), option))
	}
	use(rig.Direct, s.Pod(named("annotated-delete"), rig.Unowned, rig.Annotated("delete")))
	for _, driver := range []string{"excluded", "unlisted", "slow"} {
		use(driver+".fixture.test", s.Pod(named(driver+"-driver")))
	}
	excluded, unlisted := *s.Node, *s.Node
	excluded.Namespace, unlisted.Namespace = api.Namespace(t), api.Namespace(t)
	use(rig.Direct, excluded.Pod(named("excluded-namespace")))
	use(rig.Direct, unlisted.Pod(named("unlisted-namespace")))
	rig.Serve(t, nil, paths...).Kill()

	for _, name := range []string{"staged", "unheld"} {
		driver := name + ".fixture.test"
		s.StartPlugin(driver, "-stage=true")
		volume := s.NewVolume(t, s.Namespace, driver, nil)
		pod := s.Pod(named(name+"-driver"), rig.With(rig.Claim(volume), rig.At("/data")))
		daemon := rig.Serve(t, nil, s.StagingPath(driver, volume))
		rig.Bind(t, daemon.Path, s.VolumePath(pod, driver, volume))
		daemon.Kill()
	}

	var today facts
	for name, text := range map[string]string{"empty": "", "every key": s.releasedConfig(excluded.Namespace), "dry run": "dryRun: true"} {
		file := rig.TempDir(t) + "/config.yaml"
		rig.Write(t, file, text)
		out, code := runToEnd(t, "FUSEWATCH_CONFIG="+file, rig.Binary, "check", "-o", "json", "--triggers=none",
			"--kubelet-dir", s.Dir, "--node-name", s.Name, "--kubeconfig", s.proxy.Kubeconfig)
		today.add("%s: exits with %d", name, code)
		for _, connection := range rig.Decode[checkOutput](t, []byte(out)).Connections {
			for _, pod := range connection.Pods {
				today.add("%s: %s: %s, %s", name, pod.Name, pod.Action, pod.Reason)
			}
		}
	}
	wantAsReleased(t, "verdicts.txt", today)
}
