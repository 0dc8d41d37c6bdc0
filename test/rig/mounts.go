package rig

import "github.com/moby/sys/mountinfo"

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
