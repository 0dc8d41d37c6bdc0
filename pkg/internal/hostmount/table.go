package hostmount

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// ownTable is the mount table of this thread, which may be in another namespace than the process.
const ownTable = "/proc/thread-self/mountinfo"

// followHost's result lasts as long as the helper, whose thread must have entered the host's namespace.
var followHost = sync.OnceValues(func() (*mounts.Watch, error) { return mounts.NewWatch(ownTable) })

// hostTable is cheap while nothing changes.
// The kernel signals each mount, unmount and change of options, but no change of propagation.
func hostTable() (*mounts.Table, error) {
	watch, err := followHost()
	if err != nil {
		return nil, err
	}
	return watch.Table()
}

func topAt(path string) (top mounts.Mount, mounted bool) {
	table, err := hostTable()
	if err != nil {
		return mounts.Mount{}, false
	}
	return table.Top(path)
}

// isBare reports whether a path is known to have no mount. It reads no table, and asks no daemon.
func isBare(path string) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return errors.Is(err, unix.ENOENT) || err == nil && stat.Attributes_mask&^stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
