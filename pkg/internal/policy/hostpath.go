package policy

import (
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// usesHostMount reports whether a mount at or below a hostPath or local volume counts as the pod's.
func (p *planner) usesHostMount(pod *Pod, at declaration, f fault.Fault) bool {
	_, mountedThere := p.Snapshot.HostMounts[f.HostPath]
	hostsOwn := len(f.HostPoints) > 0 || mountedThere || f.Plug
	switch {
	case at.mount.Propagation == ToHost:
		return false // the pod runs the daemon, or is a driver
	case f.State == fault.Missing:
		return (at.below == "" || at.isFolderAbove(f)) && pointAbove(f.HostPath, f.HostPoints) != ""
	case at.below == "" && f.Placing != fault.OnTop:
		return true
	case at.below == "":
		return hostsOwn || f.KubeletMade
	default:
		// Many pods see all that the host has mounted, and use none of it. One that has opted in means it.
		return hostsOwn && !f.KubeletMade && (at.isFolderAbove(f) || p.listed(pod, strings.TrimSuffix(f.HostPath, at.below)))
	}
}

// systemFolders are what monitoring agents mount, whatever is in them.
var systemFolders = []string{"/", "/dev", "/etc", "/proc", "/run", "/sys", "/tmp", "/usr", "/var", "/var/lib", "/var/log", "/var/run"}

// isFolderAbove reports whether a volume is the folder in which a mount point lies.
func (at declaration) isFolderAbove(f fault.Fault) bool {
	return strings.Count(at.below, "/") == 1 && !slices.Contains(systemFolders, path.Dir(f.HostPath))
}

func (p *planner) isListed(pod *Pod, f fault.Fault) bool { return p.listed(pod, f.ListedAs()...) }

// listed reports whether a pod may be deleted for the sake of one of some paths on the host.
func (p *planner) listed(pod *Pod, paths ...string) bool {
	isOwn := fault.InEmptyDir(pod.Key, paths[0])
	return isOwn || pod.Annotation == AnnotationDelete || slices.ContainsFunc(p.Config.HostPaths, func(folder string) bool {
		return slices.ContainsFunc(paths, func(path string) bool { return fault.Within(path, folder) })
	})
}

// findHostSupply works out what a new pod would get for a hostPath or local volume.
func (p *planner) findHostSupply(pod *Pod, f *fault.Fault) {
	if f.HostPath == "" {
		if volume := p.volumeNamed(pod, f.Name); len(volume.Mounts) > 0 && volume.Source.HostPath != "" {
			f.HostPath = path.Join(volume.Source.HostPath, volume.Mounts[0].SubPath)
		}
	}
	f.HostPoint = p.hostPointOf(*f)
	if f.State != fault.Dead && f.State != fault.Missing {
		return
	}
	state, mounted := p.Snapshot.HostMounts[f.HostPoint]
	switch {
	case !mounted:
		f.Supply = fault.Bare
		return
	case state == fault.Healthy:
		f.Supply = fault.Fresh
	case state == fault.Unprobed:
		f.Supply = fault.SupplyUnknown
	default:
		f.Supply = fault.DeadShared
	}
	p.plan.HostMounts[f.HostPoint] = true
}

// hostPointOf returns the mount point on the host that a volume's path depends on.
func (p *planner) hostPointOf(f fault.Fault) string {
	// The connection's own come first: above one of those there may be another FUSE mount.
	if len(f.HostPoints) == 0 {
		return pointAbove(f.HostPath, slices.Collect(maps.Keys(p.Snapshot.HostMounts)))
	}
	if point := pointAbove(f.HostPath, f.HostPoints); point != "" {
		return point
	}
	// The path leads through a link, to any of them.
	broken := func(point string) bool { return p.Snapshot.HostMounts[point] != fault.Healthy }
	return f.HostPoints[max(0, slices.IndexFunc(f.HostPoints, broken))]
}

// pointAbove returns the innermost of some mount points that a path lies in, or nothing.
func pointAbove(path string, points []string) (innermost string) {
	for _, point := range points {
		if len(point) > len(innermost) && fault.Within(path, point) {
			innermost = point
		}
	}
	return innermost
}

// barePointOf returns a host mount point of the pod's that has nothing mounted now, or nothing.
// The pod may still have the old mount, but its replacement would write to the node's disk.
func (p *planner) barePointOf(pod *Pod) string {
	for _, volume := range pod.Volumes {
		if point := pointAbove(volume.Source.HostPath, p.Snapshot.BarePoints); point != "" && volume.hasConsumer() && !fault.InEmptyDir(pod.Key, point) {
			return point
		}
	}
	return ""
}

// awaitHost is the verdict on a pod whose replacement would fail to start, or would write to the node's disk.
func (p *planner) awaitHost(f fault.Fault) Verdict {
	if f.Supply == fault.SupplyUnknown {
		return Verdict{Action: Wait, Reason: LookingUp}
	}
	if f.HostPoint != "" && len(p.daemonsAt(f.HostPoint)) > 0 {
		return p.afterPatience(f, HostPath, driverPatience) // kubelet starts that container again, after a back-off
	}
	return p.afterPatience(f, HostPath, hostPatience)
}

// afterPatience spares a pod once its fault has been seen to last.
func (p *planner) afterPatience(f fault.Fault, reason Reason, patience time.Duration) Verdict {
	if until := f.Noticed.Add(patience); p.Snapshot.Surveyed.Before(until) {
		return Verdict{Action: Wait, Reason: reason, Until: until}
	}
	return spare(reason)
}
