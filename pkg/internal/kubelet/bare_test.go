package kubelet

import (
	"path"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// A container's table names a folder from the root of its disk, which may be mounted anywhere above kubelet's pods.
func FuzzPlainDirectory(f *testing.F) {
	f.Add("/lib/kubelet/pods", "data", "data")
	f.Add("", "data", "data2")
	f.Add("/volumes", "volumes", "volumes")
	f.Fuzz(func(t *testing.T, podsOnDisk, vacated, mounted string) {
		const dir, pod, other = Dir("/var/lib/kubelet"), fault.PodUID("uid-1"), fault.PodUID("uid-2")
		if strings.Contains(podsOnDisk, "uid-") || strings.Contains(podsOnDisk, strandedFolder) || strings.Contains(vacated+mounted, "/") {
			t.Skip("kubelet makes no such path")
		}
		use := dir.Target(pod, vacated)
		m := mounts.Mount{Type: "ext4", Root: path.Join("/", podsOnDisk, string(pod)) + "/volumes/kubernetes.io~csi/" + mounted + "/mount"}
		if got, found := dir.PlainDirectory(m, use); found != (mounted == vacated) || found && got != use.Path {
			t.Errorf("%q gave %q, %t", m.Root, got, found)
		}
		if got, found := dir.PlainDirectory(m, dir.Target(other, vacated)); found {
			t.Errorf("%q gave another pod %q", m.Root, got)
		}
	})
}

func TestAPlainDirectoryIsFollowedToWhereItWasSetAside(t *testing.T) {
	const dir = Dir("/var/lib/kubelet")
	use := dir.Target("uid", "data")
	use.Volume = fault.Volume{Driver: "d", Handle: "h"}
	for _, original := range []string{use.Path, dir.StagingPath(use.Volume)} {
		for _, want := range []string{original, dir.Stranded() + "/time" + strings.TrimPrefix(original, string(dir))} {
			for _, root := range []string{want, strings.TrimPrefix(want, "/var"), want + "/subPath"} {
				if got, _ := dir.PlainDirectory(mounts.Mount{Type: "ext4", Root: root}, use); got != want {
					t.Errorf("%q gave %q, want %q", root, got, want)
				}
			}
		}
	}
}
