package kubelet

import (
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// FUSEDevice is the device number of /dev/fuse, which a daemon has open for as long as its connection lives.
var FUSEDevice = unix.Mkdev(10, 229)

func isFUSEDevice(link string) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, 0, &stat)
	return err == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR && unix.Mkdev(stat.Rdev_major, stat.Rdev_minor) == FUSEDevice
}

// findDaemon names one of a pod's processes that serves any connection.
func (d Dir) findDaemon(pod fault.PodUID) string {
	for _, process := range d.processesOutside()[pod] {
		if anyDescriptor("/proc/"+process.PID, isFUSEDevice) {
			return process.String()
		}
	}
	return ""
}

// FindDaemons returns those that it finds. It looks at the highest IDs first, since a new connection mostly has a new daemon,
// and a daemon is younger than a supervisor that keeps its descriptor. It can block, as KeptBy can.
func (d Dir) FindDaemons(connections []fault.Device) map[fault.Device]*fault.Daemon {
	found := map[fault.Device]*fault.Daemon{}
	for _, pid := range slices.Backward(Processes()) {
		process := Process{PID: pid}
		for _, device := range process.serves() {
			if found[device] == nil && slices.Contains(connections, device) {
				found[device] = d.asDaemon(process)
			}
		}
		if len(found) == len(connections) {
			break
		}
	}
	return found
}

func (d Dir) asDaemon(p Process) *fault.Daemon {
	pod, cgroups := d.PodOfProcess(p.PID)
	return &fault.Daemon{Name: p.name(), PID: p.PID, Pod: pod, Cgroups: cgroups}
}

// searchedDescriptors bounds the cost of a process that has very many.
const searchedDescriptors = 4096

func (p Process) serves() (connections []fault.Device) {
	proc, left := "/proc/"+p.PID, searchedDescriptors
	for link := range descriptors(proc) {
		if left--; left < 0 {
			break
		}
		if !isFUSEDevice(link) {
			continue
		}
		info, _ := os.ReadFile(proc + "/fdinfo/" + path.Base(link))
		_, rest, named := strings.Cut(string(info), "fuse_connection:")
		if !named {
			return append(connections, p.mountedByArguments()...)
		}
		digits, _, _ := strings.Cut(strings.TrimSpace(rest), "\n")
		number, _ := strconv.ParseUint(digits, 10, 32)
		connections = append(connections, fault.Device(number))
	}
	return connections
}

// mountedByArguments is for kernels that do not name a descriptor's connection. Most daemons have their mount point as an argument.
func (p Process) mountedByArguments() (connections []fault.Device) {
	command, _ := os.ReadFile("/proc/" + p.PID + "/cmdline")
	table, err := p.Mounts()
	if err != nil {
		return nil
	}
	for word := range strings.FieldsFuncSeq(string(command), func(r rune) bool { return r == 0 || r == '=' }) {
		if m, mounted := table.Top(path.Clean(word)); mounted && m.IsFUSE() {
			connections = append(connections, m.Device)
		}
	}
	// A daemon's source may be another daemon's mount, and comes before the mount point.
	return connections[max(0, len(connections)-1):]
}
