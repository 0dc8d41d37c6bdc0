package detect

import (
	"path"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// A container's table names a folder from the root of its disk, which may be mounted anywhere above kubelet's pods.
func FuzzBareTarget(f *testing.F) {
	f.Add("/lib/kubelet/pods", "data", "data")
	f.Add("", "data", "data2")
	f.Add("/volumes", "volumes", "volumes")
	f.Fuzz(func(t *testing.T, podsOnDisk, vacated, mounted string) {
		const dir, pod, other = kubelet.Dir("/var/lib/kubelet"), fault.PodUID("uid-1"), fault.PodUID("uid-2")
		if strings.Contains(podsOnDisk, string(pod)) || strings.Contains(vacated+mounted, "/") {
			t.Skip("kubelet makes no such path")
		}
		use := fault.Use{Pod: pod, Name: vacated, Path: dir.TargetPath(pod, vacated)}
		w := &viewer{dir: dir, vacated: map[string]fault.Use{use.Path: use}}
		m := mounts.Mount{Type: "ext4", Root: path.Join("/", podsOnDisk, string(pod)) + "/volumes/kubernetes.io~csi/" + mounted + "/mount"}
		if got, found := w.bareTarget(pod, m); found != (mounted == vacated) || found && got != use {
			t.Errorf("%q gave %+v, %t", m.Root, got, found)
		}
		if got, found := w.bareTarget(other, m); found {
			t.Errorf("%q gave another pod %+v", m.Root, got)
		}
	})
}
