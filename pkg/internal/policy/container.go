package policy

import (
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// nameVolume finds the volume of a dead mount in a container. It is false
// if that is none of the pod's declared volumes, or is known from the host already.
func (p *planner) nameVolume(pod *Pod, f *fault.Fault) bool {
	onHost := func(other fault.Fault) bool { return other.ID == f.ID && other.Where == fault.OnHost }
	if c := p.plan.Cases[pod.Key]; c != nil && slices.ContainsFunc(c.Faults, onHost) {
		return false
	}
	volume, exact, declared := declaredAt(pod, f.Path)
	// The pod may have made a FUSE mount by itself, in or on one of its volumes.
	podMade := !f.KubeletMade && (!exact || f.Covers)
	if !declared || podMade {
		return false
	}
	source := volume.Source
	if volume.Claim != "" {
		answer := p.claim(Claim{pod.Namespace, volume.Claim})
		if !answer.Known {
			p.unread[pod.Key], f.Name = answer.Trouble, volume.Claim
			return true
		}
		source = answer.Value
	}
	f.Kind, f.Name, f.Volume, f.Supply = source.Kind, source.Name, source.Volume, fault.Fresh
	if source.Volume.Handle != "" {
		f.Supply = p.Snapshot.Containers.Supplies[source.Volume]
	}
	// What lies below a hostPath is the host's business, not a volume of the pod's.
	return source.Kind != "" && (exact || source.Kind != fault.HostPath)
}

// declaredAt finds the volume that is mounted closest above a path in a container.
// Containers can have different volumes at one path; a hostPath then wins.
func declaredAt(pod *Pod, path string) (found PodVolume, exact, ok bool) {
	longest := 0
	for _, volume := range pod.Volumes {
		for _, at := range volume.MountPaths {
			// Runtimes resolve links in the image, and nearly every image links /var/run to /run.
			if rest, linked := strings.CutPrefix(at, "/var/run/"); linked && strings.HasPrefix(path, "/run/") {
				at = "/run/" + rest
			}
			closer := len(at) > longest || len(at) == longest && volume.Source.Kind == fault.HostPath
			if closer && (path == at || strings.HasPrefix(path, at+"/")) {
				found, exact, longest = volume, path == at, len(at)
			}
		}
	}
	return found, exact, longest > 0
}
