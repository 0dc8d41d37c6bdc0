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

// Process is one of a pod's.
type Process struct {
	PID       string
	Cgroups   string // as /proc has them
	Namespace string // of its mounts
}

// ProcessesByPod leaves out those that have entered the host's mount namespace.
func ProcessesByPod() map[fault.PodUID][]Process {
	byPod, host := map[fault.PodUID][]Process{}, mountNamespace("1")
	for _, pid := range Processes() {
		cgroups, _ := os.ReadFile("/proc/" + pid + "/cgroup")
		if pod, ok := podOf(string(cgroups)); ok {
			if namespace := mountNamespace(pid); namespace != "" && namespace != host {
				byPod[pod] = append(byPod[pod], Process{pid, string(cgroups), namespace})
			}
		}
	}
	return byPod
}
