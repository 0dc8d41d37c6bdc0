package hostmount

import (
	"bufio"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// maxHolders is how many are worth naming.
const maxHolders = 3

// fileID tells a file from all others.
type fileID struct {
	device fault.Device
	inode  uint64
}

func deviceIn(stat unix.Statx_t) fault.Device { return fault.NewDevice(stat.Dev_major, stat.Dev_minor) }

// identify never asks a FUSE daemon.
func identify(dir int, path string) (fileID, error) {
	var stat unix.Statx_t
	err := unix.Statx(dir, path, unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return fileID{deviceIn(stat), stat.Ino}, err
}

// lost is what a process is left with after a swap: any file on a dead connection, or a bare directory.
type lost struct {
	devices     []fault.Device
	directories []fileID
}

// holdersAmong names up to maxHolders. It can block: a process that waits for a hung daemon may have its mappings locked.
func (l lost) holdersAmong(processes []kubelet.Process) (holders []fault.Holder) {
	for _, process := range processes {
		if how := l.heldBy("/proc/" + process.PID); how != "" {
			if holders = append(holders, holder(process, how)); len(holders) == maxHolders {
				break
			}
		}
	}
	return holders
}

func holder(process kubelet.Process, how fault.Holding) fault.Holder {
	pid, _ := strconv.Atoi(process.PID)
	name, _ := os.ReadFile("/proc/" + process.PID + "/comm")
	return fault.Holder{PID: pid, Name: strings.TrimSuffix(string(name), "\n"), How: how}
}

func (l lost) heldBy(proc string) fault.Holding {
	switch {
	case l.includes(proc + "/cwd"):
		return fault.WorkingDirectory
	case l.includes(proc + "/root"):
		return fault.RootDirectory
	case l.isOpenIn(proc):
		return fault.OpenFile
	case l.isMappedIn(proc):
		return fault.Mapping
	default:
		return ""
	}
}

func (l lost) includes(link string) bool {
	file, err := identify(unix.AT_FDCWD, link)
	return err == nil && (slices.Contains(l.devices, file.device) || slices.Contains(l.directories, file))
}

func (l lost) isOpenIn(proc string) bool {
	dir, err := os.Open(proc + "/fd")
	if err != nil {
		return false
	}
	defer dir.Close()
	const batch = 1024 // a process can have a million
	for {
		names, err := dir.Readdirnames(batch)
		if err != nil {
			return false
		}
		if slices.ContainsFunc(names, func(name string) bool { return l.includes(proc + "/fd/" + name) }) {
			return true
		}
	}
}

func (l lost) isMappedIn(proc string) bool {
	if len(l.devices) == 0 {
		return false
	}
	mappings, err := os.Open(proc + "/maps")
	if err != nil {
		return false
	}
	defer mappings.Close()
	// A line ends in a path of any length, which the pod chooses. Only the line's first piece is kept.
	lines := bufio.NewReader(mappings)
	for isFirst := true; ; {
		piece, continues, err := lines.ReadLine()
		if err != nil {
			return false
		}
		if isFirst && l.isMappedBy(string(piece)) {
			return true
		}
		isFirst = !continues
	}
}

func (l lost) isMappedBy(line string) bool {
	var skipped string
	var major, minor uint32
	_, err := fmt.Sscanf(line, "%s %s %s %x:%x", &skipped, &skipped, &skipped, &major, &minor)
	return err == nil && slices.Contains(l.devices, fault.NewDevice(major, minor))
}
