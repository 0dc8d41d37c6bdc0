package kubelet

import (
	"bufio"
	"fmt"
	"iter"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// FileID tells a file from all others.
type FileID struct {
	Device fault.Device
	Inode  uint64
}

// Identify never asks a FUSE daemon.
func Identify(dir int, path string) (FileID, error) {
	var stat unix.Statx_t
	err := unix.Statx(dir, path, unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return FileID{fault.NewDevice(stat.Dev_major, stat.Dev_minor), stat.Ino}, err
}

// Mounts fails if the process has ended, or with mounts.ErrTooLarge.
func (p Process) Mounts() (*mounts.Table, error) {
	return readWhole(func() (*mounts.Table, error) { return mounts.ReadUntrusted("/proc/" + p.PID + "/mountinfo") })
}

// MayHave looks at the mounts of a process's namespace. In doubt they are as feared, as when the process has ended and others live on there.
func (p Process) MayHave(shows func(*mounts.Table) bool) bool {
	table, err := p.Mounts()
	return err != nil || shows(table)
}

func (p Process) name() string {
	name, _ := os.ReadFile("/proc/" + p.PID + "/comm")
	return strings.TrimSuffix(string(name), "\n")
}

func (p Process) String() string {
	return fmt.Sprintf("process %q (PID %s on the node)", p.name(), p.PID)
}

// Lost is what a process can keep after its mount has gone: any file on a device, or one directory.
type Lost struct {
	Device    fault.Device
	Directory FileID
}

// namedKeepers is how many are worth naming.
const namedKeepers = 3

// KeptBy names the processes that keep it, or is empty. With a Device it can block:
// a process that waits for a hung daemon may have its mappings locked.
func (l Lost) KeptBy(processes []Process) string {
	var keepers []string
	for _, process := range processes {
		if what := l.keptIn("/proc/" + process.PID); what != "" {
			if keepers = append(keepers, fmt.Sprintf("%v has %s there", process, what)); len(keepers) == namedKeepers {
				break
			}
		}
	}
	return strings.Join(keepers, "; ")
}

func (l Lost) keptIn(proc string) string {
	switch {
	case l.includes(proc + "/cwd"):
		return "its working directory"
	case l.includes(proc + "/root"):
		return "its root directory"
	case anyDescriptor(proc, l.includes):
		return "an open file"
	case l.Device != 0 && l.isMappedIn(proc):
		return "a mapped file"
	default:
		return ""
	}
}

func (l Lost) includes(link string) bool {
	file, err := Identify(unix.AT_FDCWD, link)
	return err == nil && (file.Device == l.Device || file == l.Directory)
}

// descriptors yields a process's links to its open files.
func descriptors(proc string) iter.Seq[string] {
	return func(yield func(string) bool) {
		dir, err := os.Open(proc + "/fd")
		if err != nil {
			return
		}
		defer dir.Close()
		const batch = 1024 // a process can have a million
		for names, err := dir.Readdirnames(batch); err == nil; names, err = dir.Readdirnames(batch) {
			for _, name := range names {
				if !yield(proc + "/fd/" + name) {
					return
				}
			}
		}
	}
}

func anyDescriptor(proc string, matches func(link string) bool) bool {
	for link := range descriptors(proc) {
		if matches(link) {
			return true
		}
	}
	return false
}

func (l Lost) isMappedIn(proc string) bool {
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

func (l Lost) isMappedBy(line string) bool {
	var skipped string
	var major, minor uint32
	_, err := fmt.Sscanf(line, "%s %s %s %x:%x", &skipped, &skipped, &skipped, &major, &minor)
	return err == nil && fault.NewDevice(major, minor) == l.Device
}
