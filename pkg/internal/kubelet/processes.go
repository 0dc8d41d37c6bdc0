package kubelet

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Processes lists the IDs of the running processes.
func Processes() []string {
	return slices.DeleteFunc(names("/proc"), func(name string) bool { return name[0] < '0' || name[0] > '9' })
}

// liveThread returns an ID by which /proc shows a process, and its mount namespace.
// The process's own ID shows nothing once its first thread has ended, though others may run.
func liveThread(pid string) (id, namespace string) {
	if namespace = mountNamespace(pid); namespace != "" {
		return pid, namespace
	}
	for _, thread := range names("/proc/" + pid + "/task") {
		if namespace = mountNamespace(thread); namespace != "" {
			return thread, namespace
		}
	}
	return pid, ""
}

// Process is one of a pod's.
type Process struct {
	PID       string
	Cgroups   string // as /proc has them
	Namespace string // of its mounts
}

// Credentials are what the kernel checks a process's access to files by.
type Credentials struct {
	User   uint32
	Groups []uint32
}

// Credentials are root's for a process that has ended.
func (p Process) Credentials() (c Credentials) {
	status, _ := os.ReadFile("/proc/" + p.PID + "/status")
	for line := range strings.Lines(string(status)) {
		name, values, _ := strings.Cut(line, ":")
		for value := range strings.FieldsSeq(values) {
			id, _ := strconv.ParseUint(value, 10, 32)
			switch name {
			case "Uid":
				c.User = uint32(id) // the last of the four counts for files
			case "Gid", "Groups":
				c.Groups = append(c.Groups, uint32(id))
			}
		}
	}
	return c
}

// ProcessesByPod leaves out those that have entered the host's mount namespace.
func (d Dir) ProcessesByPod() map[fault.PodUID][]Process {
	byPod, host := map[fault.PodUID][]Process{}, mountNamespace("1")
	for _, pid := range Processes() {
		pid, namespace := liveThread(pid)
		if namespace == "" || namespace == host {
			continue
		}
		cgroups, _ := os.ReadFile("/proc/" + pid + "/cgroup")
		if pod, ok := podOf(string(cgroups), d.HasPod); ok {
			byPod[pod] = append(byPod[pod], Process{pid, string(cgroups), namespace})
		}
	}
	return byPod
}
