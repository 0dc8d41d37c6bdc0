package kubelet

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// Processes lists the IDs of the running processes.
func Processes() []string {
	return slices.DeleteFunc(names("/proc"), func(name string) bool { return name[0] < '0' || name[0] > '9' })
}

// liveThread returns an ID by which /proc shows a process, and its mount namespace.
// The process's own ID shows nothing once its first thread has ended, though others may run.
func liveThread(pid string) (id, namespace string) {
	if namespace = mounts.NamespaceOf(pid); namespace != "" {
		return pid, namespace
	}
	for _, thread := range names("/proc/" + pid + "/task") {
		if namespace = mounts.NamespaceOf(thread); namespace != "" {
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

// IsIn reports whether the process belongs to a container.
func (p Process) IsIn(container fault.Container) bool {
	return container.ID != "" && strings.Contains(p.Cgroups, container.ID)
}

// Started returns how long after boot the process started. It is not known for one that has ended.
func (p Process) Started() (afterBoot time.Duration, known bool) {
	stat, _ := os.ReadFile("/proc/" + p.PID + "/stat")
	return startTime(stat)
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

// PodOfProcess is empty for a process of the host, or of another kubelet's pod.
func (d Dir) PodOfProcess(pid string) (_ fault.PodUID, cgroups string) {
	text, _ := os.ReadFile("/proc/" + pid + "/cgroup")
	if pod, inPod := podOf(string(text), d.HasPod); inPod && d.HasPod(pod) {
		return pod, string(text)
	}
	return "", string(text)
}

// ProcessesByPod leaves out those that have entered the host's mount namespace.
func (d Dir) ProcessesByPod() map[fault.PodUID][]Process {
	return d.processesOutside(mounts.NamespaceOf("1"), mounts.NamespaceOf(mounts.HostProcess()))
}

func (d Dir) processesOutside(namespaces ...string) map[fault.PodUID][]Process {
	byPod := map[fault.PodUID][]Process{}
	for _, pid := range Processes() {
		pid, namespace := liveThread(pid)
		if namespace == "" || slices.Contains(namespaces, namespace) {
			continue
		}
		cgroups, _ := os.ReadFile("/proc/" + pid + "/cgroup")
		if pod, ok := podOf(string(cgroups), d.HasPod); ok {
			byPod[pod] = append(byPod[pod], Process{pid, string(cgroups), namespace})
		}
	}
	return byPod
}
