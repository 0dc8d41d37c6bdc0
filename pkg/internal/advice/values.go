package advice

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// value returns what a placeholder stands for, or nothing. All but the daemon and the detail, which no command has, are words for a shell.
func (a *Advisor) value(s Subject, name string) string {
	var first fault.Fault
	if len(s.Faults) > 0 {
		first = s.Faults[0]
	}
	pod, cfg, self := orZero(s.Pod), a.Config(), orZero(a.Pods.Get(a.Self))
	agents, daemon := InstallationOf(self.Namespace, self.Labels), orZero(first.Daemon)
	switch name {
	case "detail":
		return s.Verdict.Detail
	case "node":
		return word(a.Node)
	case "namespace":
		return word(pod.Namespace)
	case "pod":
		return word(pod.Name)
	case "saved":
		return word(fmt.Sprintf("%.200s-%.8s", pod.Name, pod.UID))

	case "agents":
		return word(agents.Namespace)
	case "release":
		return word(agents.Release)
	case "account":
		return word(agents.Namespace + ":" + cmp.Or(self.Account, usualName))
	case "secret":
		return word(s.Ungranted.Name)
	case "secret-namespace":
		return word(s.Ungranted.Namespace)
	case "grant":
		return word(agents.Release + ":" + s.Ungranted.Name)

	case "daemon":
		return cmp.Or(a.NameDaemon(first.Daemon), "on node "+a.Node)
	case "daemon-name":
		return word(daemon.Name)
	case "daemon-pid":
		return word(daemon.PID)
	case "daemon-namespace":
		return word(orZero(a.Pods.Get(daemon.Pod)).Namespace)
	case "daemon-pod":
		return word(orZero(a.Pods.Get(daemon.Pod)).Name)
	case "driver-namespace":
		return word(a.driverPod(first.Volume.Driver).Namespace)
	case "driver-pod":
		return word(a.driverPod(first.Volume.Driver).Name)

	case "drivers":
		return including(cfg.Drivers, first.Volume.Driver)
	case "namespaces":
		return including(cfg.Namespaces, pod.Namespace)
	case "host-paths":
		return asJSON(append(slices.Clone(cfg.HostPaths), hostFolder(s.Faults)))
	case "owner-kinds":
		var kinds []string
		for _, kind := range append(slices.Clone(cfg.OwnerKinds), pod.Owner.GroupKind()) {
			kinds = append(kinds, kind.String())
		}
		return asJSON(kinds)

	default:
		return words(a.paths(s, first, name))
	}
}

func (a *Advisor) paths(s Subject, first fault.Fault, name string) (paths []string) {
	teardown := orZero(s.Teardown)
	switch name {
	case "origin":
		return []string{first.Origin}
	case "host-point":
		return []string{first.HostPoint}
	case "empty-dirs":
		if len(s.Pod.EmptyDirs) > 0 {
			return []string{a.KubeletDir + fault.EmptyDirs(s.Pod.Key)}
		}
	case "directory":
		if i := slices.IndexFunc(s.Faults, func(f fault.Fault) bool { return f.Directory != "" }); i >= 0 {
			return []string{s.Faults[i].Directory}
		}
	case "blocking-mount":
		if i := slices.IndexFunc(s.Faults, fault.Fault.BlocksDaemon); i >= 0 {
			return []string{s.Faults[i].Path}
		}
	case "stagings":
		for _, staging := range s.Stagings {
			paths = append(paths, staging.Path)
		}
	case "dead-mounts":
		for _, leftover := range teardown.Of(fault.DeadMount) {
			paths = append(paths, leftover.Path)
		}
	case "empty-target":
		if empty := teardown.Of(fault.EmptyTarget); len(empty) > 0 {
			return []string{empty[0].Path}
		}
	}
	return paths
}

func orZero[T any](pointer *T) *T { return cmp.Or(pointer, new(T)) }

// NameDaemon gives the process and its pod. It is empty for nil.
func (a *Advisor) NameDaemon(daemon *fault.Daemon) string {
	if daemon == nil {
		return ""
	}
	if pod := a.Pods.Get(daemon.Pod); pod != nil {
		return daemon.String() + " in pod " + pod.String()
	}
	return daemon.String()
}

// driverPod is the DaemonSet's pod that has a driver's dead mount, or else its plugin. It is zero if there is none.
func (a *Advisor) driverPod(driver string) *policy.Pod {
	snapshot := a.Snapshot()
	var candidates []fault.PodUID
	for _, f := range snapshot.Faults {
		if f.Where == fault.InDriver && f.Volume.Driver == driver {
			candidates = append(candidates, f.Pod)
		}
	}
	for _, key := range append(candidates, snapshot.Drivers[driver].Pod) {
		if pod := a.Pods.Get(key); pod != nil && pod.Mounter {
			return pod
		}
	}
	return &policy.Pod{}
}

// hostFolder is what hostPaths has to list for a pod to be replaced.
func hostFolder(faults []fault.Fault) string {
	for _, f := range faults {
		if f.Kind == fault.HostPath {
			return f.ListedAs()[0]
		}
	}
	return ""
}

// including returns a filter of the configuration that passes one more name.
func including(filter fault.Filter, name string) string {
	changed := struct {
		Include []string `json:"include"`
		Exclude []string `json:"exclude"`
	}{append([]string{}, filter.Include...), slices.DeleteFunc(append([]string{}, filter.Exclude...), func(other string) bool { return other == name })}
	if len(changed.Include) > 0 {
		changed.Include = addOnce(changed.Include, name)
	}
	return asJSON(changed)
}

func asJSON[Value any](value Value) string {
	text, _ := json.Marshal(value) // it has only strings
	return word(string(text))
}
