//go:build rig

package kind

import (
	"regexp"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestAnUninstallDuringAnOutageSaysWhatItLeaves(t *testing.T) {
	t.Cleanup(func() { cluster.Install(t, values...) })
	s := cluster.NewScene(t, cluster.Nodes[1])
	volume := s.Volume(rig.Direct)
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	target := hostPath(pod, volume)
	t.Cleanup(func() { s.Exec(t, s.Node, "rm -rf "+stranded) })
	s.Exec(t, s.Node, "unshare -m sh -ec 'umount -l "+target+"; touch "+target+"/precious'; umount -l "+target)
	s.Kill(t, s.Node, volume)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseFilesSetAside")
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountPlugged")

	said := s.Paste(t, rig.TempDir(t), "helm -n fusewatch uninstall fusewatch 2>&1")
	t.Log(said)
	contains(t, said, "Left on node "+s.Node, "A plug", pod.Name, stranded)
	fetch := regexp.MustCompile(`\(set -C; tar [^)]*\)`).FindString(said)
	contains(t, s.Exec(t, s.Node, "cd /tmp && "+fetch+" && tar -tf stranded-*.tar"), "precious")
}
