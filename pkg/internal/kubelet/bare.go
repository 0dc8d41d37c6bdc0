package kubelet

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

const (
	ownFolder      = "fusewatch"
	strandedFolder = ownFolder + "/stranded"
)

// Own is the agent's folder in kubelet's directory.
func (d Dir) Own() string { return d.join(ownFolder) }

// Stranded is where directories are set aside.
func (d Dir) Stranded() string { return d.join(strandedFolder) }

// AreaOf returns the folder of all pods or of all stagings, whichever a path lies in. Each may be a file system of its own.
func (d Dir) AreaOf(path string) string {
	if _, inPod := d.PodOf(path); inPod {
		return d.Pods()
	}
	return d.join(stagingRoot)
}

// OnHost runs f on a thread in the host's mount namespace. What is mounted or unmounted in the agent's own would not reach kubelet.
func (d Dir) OnHost(f func() error) error {
	var here, there unix.Stat_t
	if err := unix.Stat(string(d), &here); err != nil {
		return fmt.Errorf("stat %q: %w", d, err)
	}
	return mounts.InHost(func() error {
		if unix.Stat(string(d), &there) != nil || here.Dev != there.Dev || here.Ino != there.Ino {
			return fmt.Errorf("process %s, whose mounts are taken for the host's, does not have kubelet's directory at %q", mounts.HostProcess(), d)
		}
		return f()
	})
}

// IsBindOfStaging reports whether a mount is of a volume's staging directory itself, or of a folder in that.
func IsBindOfStaging(m mounts.Mount, volume fault.VolumeID) bool {
	return volume != "" && !m.IsFUSE() && strings.Contains(m.Root, "/"+string(volume)+"/globalmount")
}

// PlainDirectory reports whether a mount is of the node's disk in place of a pod's volume, and returns the host's path of that directory.
func (d Dir) PlainDirectory(m mounts.Mount, target fault.Use) (path string, is bool) {
	for _, path := range []string{target.Path, d.StagingPath(target.Volume)} {
		below := strings.TrimPrefix(path, string(d))
		// kubelet's folder of pods may be the root of its file system.
		above, _, found := strings.Cut(m.Root+"/", strings.TrimPrefix(below, "/pods")+"/")
		if m.IsFUSE() || !found {
			continue
		}
		if _, when, moved := strings.Cut(strings.TrimSuffix(above, "/pods"), "/"+strandedFolder+"/"); moved {
			return d.Stranded() + "/" + when + below, true
		}
		return path, true
	}
	return "", false
}
