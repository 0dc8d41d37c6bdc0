package rig

import (
	"fmt"
	"os"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The types of the FUSE mounts that tests meet.
const (
	FixtureType = "fuse.fixture"
	PlugType    = "fuse.fusewatch"
)

// TypeAt returns the type of the topmost mount at a path, or "" if there is
// none. It does not look at the path, whose daemon may be dead or hung.
func TypeAt(t T, path string) string {
	t.Helper()
	found, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })
	Check(t, err)
	if len(found) == 0 {
		return ""
	}
	return found[len(found)-1].FSType
}

// Crowd makes some mounts below a path, as other pods' volumes would be.
func Crowd(t T, path string, count int) {
	t.Helper()
	Mountpoint(t, path)
	Check(t, unix.Mount("crowd", path, "tmpfs", 0, ""))
	for i := range count {
		folder := fmt.Sprintf("%s/%036d/volumes/kubernetes.io~projected/kube-api-access", path, i)
		Check(t, os.MkdirAll(folder, 0o755))
		Check(t, unix.Mount("tmpfs", folder, "tmpfs", 0, ""))
	}
}
