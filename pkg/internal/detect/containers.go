package detect

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// sighting is a connection's mount in a container's own mount table.
type sighting struct {
	pod     fault.PodUID
	path    string
	placing fault.Placing
	hides   mounts.Folder
	// ours is false for the pod of another kubelet, such as one that runs in a container here.
	ours bool
	// starting is as in kubelet.View. Such a sighting is no use of the mount, but a reason to look again.
	starting bool
	// kept is set if the container no longer has the mount, and a process does.
	kept fault.Kept
}

// census is what containers have of the connections that are followed though they are up. It lasts until the next reading.
type census struct {
	read    time.Time
	holders map[uint64][]sighting // by the connection's ID; each one that was looked for has an entry
	// bare has the containers' mounts of a folder that a host mount should hide.
	bare        []fault.Fault
	mountPoints map[fault.PodUID][]string
	anyStarting bool
}

func (w *viewer) readContainers(v *view, l *layout, in interest) {
	v.containersRead, v.running, v.receipts = time.Now(), map[fault.PodUID]bool{}, map[kubelet.Receipt]bool{}
	w.census = census{read: v.containersRead, holders: map[uint64][]sighting{}, mountPoints: map[fault.PodUID][]string{}}
	found := map[fault.Device][]sighting{}
	targets := w.fuseTargets(l)
	w.dir.Views(func(container kubelet.View) {
		pod, ours := container.Pod, w.dir.HasPod(container.Pod)
		v.running[pod] = true
		w.census.anyStarting = w.census.anyStarting || ours && container.Starting
		image, _ := container.Table.Containing("/")
		wanted := func(fuse bool, _ string) bool { return fuse || len(targets[pod])+len(in.points) > 0 }
		for m := range container.Table.Visible(wanted) {
			// A pod that mounts kubelet's directory sees every volume, and so does one that is starting. None of them is its own.
			kubelets := w.dir.Contains(m.Path)
			if container.Starting && kubelets {
				continue
			}
			if in.looksFor(m.Device) && !kubelets {
				found[m.Device] = append(found[m.Device], sighting{
					pod: pod, path: m.Path, placing: placingOf(m, image), hides: m.On, ours: ours, starting: container.Starting,
				})
				v.receipts[container.Receipt] = true
			}
			// The kernel may take a repair off the dead mount that it covers, and announces that to nobody.
			if m.Covers && in.looksFor(m.Beneath.Device) && !kubelets {
				v.receipts[container.Receipt] = true
			}
			if p, ok := w.plainDirectory(targets[pod], m); ok && !kubelets && !slices.Contains(v.plain, p) {
				v.plain = append(v.plain, p)
			}
			if point, ok := bareMountPoint(m, in.points); ok && ours && !container.Starting {
				w.census.bare = append(w.census.bare, fault.Fault{
					Use: fault.Use{Pod: pod, Path: m.Path}, Condition: fault.Condition{State: fault.Missing},
					Where: fault.InContainer, HostPoints: []string{point},
				})
				v.receipts[container.Receipt] = true
			}
		}
		if !container.Starting {
			w.census.mountPoints[pod] = append(w.census.mountPoints[pod], container.Table.Paths()...)
		}
	})
	sighted := map[fault.PodUID]bool{}
	attribute := func(to map[uint64][]sighting, conns map[fault.Device]listed) {
		for device, l := range conns {
			if to[l.id] = found[device]; l.handle.Status() == probe.Gone {
				to[l.id] = nil // they may be of its number's next owner
			}
			for _, seen := range to[l.id] {
				sighted[seen.pod] = true
			}
		}
	}
	attribute(v.sightings, in.ended)
	attribute(w.census.holders, in.followed)
	maps.DeleteFunc(w.census.mountPoints, func(pod fault.PodUID, _ []string) bool { return !sighted[pod] })
}

func placingOf(m, image mounts.Mount) fault.Placing {
	switch {
	case m.Covers:
		return fault.OnTop
	case m.On.Device == image.Device:
		return fault.OnImage
	default:
		return fault.InAnother
	}
}

// bareMountPoint returns the host's mount point if a container's mount is of the plain folder beneath that.
func bareMountPoint(m mounts.Mount, points map[mounts.Folder]string) (string, bool) {
	// A container whose mounts reach the host is the one that runs the daemon.
	if m.IsFUSE() || m.PeerGroup != 0 {
		return "", false
	}
	for hidden, point := range points {
		if m.Origin().Within(hidden) {
			return point, true
		}
	}
	return "", false
}

// censusDue reports whether to read the containers for the sake of connections that are up. A runtime
// mounts a container's image on the host shortly before it starts it, so an idle node needs no reading.
func (s *surveyor) censusDue(in interest) bool {
	if len(in.followed)+len(in.points) == 0 {
		return false
	}
	last := s.viewer.census.read
	if in.first || in.urgent {
		return true
	}
	// Nothing announces that a slow container has got its own root.
	unfinished := s.viewer.census.anyStarting && in.why == onScan
	if last.After(s.mountsChanged.Add(containerStartTime)) && in.why != onRequest && !unfinished {
		return false
	}
	pause := censusPause - time.Since(last)
	if pause > 0 {
		s.censusSoon.Reset(pause)
		return false
	}
	s.censusSoon.Reset(censusPause)
	return true
}
