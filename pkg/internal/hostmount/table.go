package hostmount

import (
	"sync"

	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// ownTable is the mount table of this thread, which may be in another namespace than the process.
const ownTable = "/proc/thread-self/mountinfo"

// followHost's result lasts as long as the helper, whose thread must have entered the host's namespace.
var followHost = sync.OnceValues(func() (*mounts.Watch, error) { return mounts.NewWatch(ownTable) })

// hostTable is cheap while nothing changes. A remount asks for it a dozen times for each pod.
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
