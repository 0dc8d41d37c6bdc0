package probe

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// findHolder looks for a process, other than a probe helper, that keeps a file system alive: by
// a mount in its namespace, or by a file that has outlived a lazy unmount. In doubt, it has found one.
func findHolder(device fault.Device) (pid string, found bool) {
	tables := map[string]bool{}
	processes := kubelet.Processes()
	for _, pid := range processes {
		proc := "/proc/" + pid
		// A process that has changed its root sees only a part of its namespace.
		namespace, _ := os.Readlink(proc + "/ns/mnt")
		root, _ := os.Readlink(proc + "/root")
		if !tables[namespace+root] {
			table, err := mounts.ReadUntrusted(proc + "/mountinfo")
			if err == nil && table.Has(device) || unreadable(err) {
				return pid, true
			}
			tables[namespace+root] = err == nil
		}
		if hasFileOn(proc, device) && !isHelper(proc) {
			return pid, true
		}
	}
	return "", len(processes) == 0
}

// unreadable leaves out what a process that is ending gives.
func unreadable(err error) bool {
	return err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.EINVAL)
}

func hasFileOn(proc string, device fault.Device) bool {
	descriptors, err := os.ReadDir(proc + "/fd")
	if unreadable(err) {
		return true
	}
	links := []string{"cwd", "root"}
	for _, descriptor := range descriptors {
		links = append(links, "fd/"+descriptor.Name())
	}
	for _, link := range links {
		var stat unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, proc+"/"+link, unix.AT_STATX_DONT_SYNC, 0, &stat) == nil && fault.NewDevice(stat.Dev_major, stat.Dev_minor) == device {
			return true
		}
	}
	return mayHaveMapped(proc, device)
}

// mayHaveMapped reads in pieces, since a pod chooses how long the list of its mappings is. A line's first piece has the device.
func mayHaveMapped(proc string, device fault.Device) bool {
	mappings, err := os.Open(proc + "/maps")
	if err != nil {
		return unreadable(err)
	}
	defer mappings.Close()
	major, minor := device.Numbers()
	wanted := fmt.Appendf(nil, " %02x:%02x ", major, minor)
	for lines := bufio.NewReader(mappings); ; {
		piece, _, err := lines.ReadLine()
		if err != nil {
			return !errors.Is(err, io.EOF) && unreadable(err)
		}
		if bytes.Contains(piece, wanted) {
			return true
		}
	}
}

func isHelper(proc string) bool {
	command, _ := os.ReadFile(proc + "/cmdline")
	return string(command) == "fusewatch\x00"+HelperCommand+"\x00"
}
