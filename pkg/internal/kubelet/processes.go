package kubelet

import (
	"os"
	"slices"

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
