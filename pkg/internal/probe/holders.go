package probe

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// findHolder names something, other than a probe helper, that keeps a file system alive: a mount in any
// namespace, an overlay or a loop device made from it, or a file that has outlived a lazy unmount. In doubt, it has found one.
func findHolder(device fault.Device, mountPoints []string) string {
	// An overlay has private copies of its layers' mounts, and shows only the paths that it was given.
	isLayer := func(folder string) bool {
		return slices.ContainsFunc(mountPoints, func(point string) bool { return fault.Within(filepath.Clean(folder), point) })
	}
	tables, others := map[string]bool{}, []kubelet.Process{}
	for _, pid := range kubelet.Processes() {
		proc := "/proc/" + pid
		// A process that has changed its root sees only a part of its namespace.
		namespace, _ := os.Readlink(proc + "/ns/mnt")
		root, _ := os.Readlink(proc + "/root")
		if !tables[namespace+root] {
			table, err := mounts.ReadUntrusted(proc + "/mountinfo")
			if unreadable(err) || err == nil && (table.Has(device) || slices.ContainsFunc(table.Layers(), isLayer)) {
				return "the mount namespace of process " + pid
			}
			tables[namespace+root] = err == nil
		}
		if !isHelper(proc) {
			others = append(others, kubelet.Process{PID: pid})
		}
	}
	if len(others) == 0 {
		return "no process could be listed"
	}
	if loop := findLostLoop(); loop != "" {
		return loop
	}
	return kubelet.Lost{Device: device}.KeptBy(others)
}

// findLostLoop names a loop device whose file the host has no path to, as after a lazy unmount. Its path then begins
// at the lost mount, and may lead to another file, so the sizes must agree too. Asking the device would ask the hung daemon.
func findLostLoop() string {
	const sector = 512
	loops, _ := filepath.Glob("/sys/block/loop*/loop")
	for _, loop := range loops {
		name, _ := os.ReadFile(loop + "/backing_file")
		sectors, _ := os.ReadFile(filepath.Dir(loop) + "/size")
		var file unix.Statx_t
		err := unix.Statx(unix.AT_FDCWD, "/proc/1/root"+strings.TrimSuffix(string(name), "\n"), unix.AT_STATX_DONT_SYNC, unix.STATX_SIZE, &file)
		if err != nil || fmt.Sprintln(file.Size/sector) != string(sectors) {
			return loop
		}
	}
	return ""
}

// unreadable leaves out what a process that is ending gives.
func unreadable(err error) bool {
	return err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.EINVAL)
}

func isHelper(proc string) bool {
	command, _ := os.ReadFile(proc + "/cmdline")
	return string(command) == "fusewatch\x00"+HelperCommand+"\x00"
}
