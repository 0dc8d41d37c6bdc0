package detect

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// layout is one reading of the mount table, in kubelet's terms. It is never changed once shared.
type layout struct {
	version  uint64
	sites    map[fault.Device]*site
	uses     map[string]fault.Use        // pods' FUSE mounts, by path
	targets  map[string]mounts.Mount     // whatever is mounted at pods' CSI paths
	stagings map[string]stagingMount     // by staging folder
	bareUses []fault.Use                 // binds of a staging directory that had nothing mounted on it
	plugs    []fault.Leftover            // on the targets of stopped pods
	overlays map[mounts.Bind][]fault.Use // pods' FUSE mounts that cover a bind with peers
	// incomplete is set if a record was unreadable, perhaps because kubelet was writing it.
	incomplete bool
}

type stagingMount struct {
	mounts.Mount
	volume fault.Volume // zero unless it is FUSE and its record was readable
}

// site is where one connection is mounted.
type site struct {
	mounts      []mounts.Mount // pods' own mounts come first
	uses        []fault.Use
	staged      []fault.Volume
	stagingPath string           // of one of those
	strays      []fault.Leftover // elsewhere in pods' folders, as in an emptyDir
}

// newLayout reads a record only once, since kubelet empties it for a moment when it writes it again.
func newLayout(table *mounts.Table, dir kubelet.Dir, everything bool, previous *layout) *layout {
	l := &layout{
		sites:    map[fault.Device]*site{},
		uses:     make(map[string]fault.Use, len(previous.uses)),
		targets:  make(map[string]mounts.Mount, len(previous.targets)),
		stagings: map[string]stagingMount{},
		overlays: map[mounts.Bind][]fault.Use{},
	}
	wanted := func(fuse bool, path string) bool { return fuse && everything || dir.Contains(path) }
	for m := range table.Visible(wanted) {
		switch place, known := dir.Locate(m.Path); {
		case !known:
			l.addOther(dir, m, everything)
		case place.Pod == "":
			l.addStaging(m, place, previous)
		default:
			l.addUse(dir, m, place, previous)
		}
	}
	return l
}

func (l *layout) add(m mounts.Mount) *site {
	if l.sites[m.Device] == nil {
		l.sites[m.Device] = &site{}
	}
	s := l.sites[m.Device]
	s.mounts = append(s.mounts, m)
	return s
}

func (l *layout) addOther(dir kubelet.Dir, m mounts.Mount, everything bool) {
	pod, inPod := dir.PodOf(m.Path)
	if !m.IsFUSE() || !inPod && !everything {
		return
	}
	if s := l.add(m); inPod {
		s.strays = append(s.strays, fault.Leftover{Kind: fault.DeadMount, Pod: pod, Path: m.Path, Device: m.Device})
	}
}

func (l *layout) addStaging(m mounts.Mount, place kubelet.Place, previous *layout) {
	staging := stagingMount{Mount: m}
	if m.IsFUSE() {
		s := l.add(m)
		s.stagingPath = m.Path
		if staging.volume = previous.stagings[place.Record].volume; staging.volume.Driver == "" {
			staging.volume, _ = kubelet.ReadVolume(place.Record)
		}
		if staging.volume.Driver == "" {
			l.incomplete = true
		} else if !slices.Contains(s.staged, staging.volume) {
			s.staged = append(s.staged, staging.volume)
		}
	}
	if _, taken := l.stagings[place.Record]; !taken || !place.Nested {
		l.stagings[place.Record] = staging
	}
}

func (l *layout) addUse(dir kubelet.Dir, m mounts.Mount, place kubelet.Place, previous *layout) {
	isTarget := place.Kind == fault.CSI && !place.Nested
	if isTarget {
		l.targets[m.Path] = m
	}
	switch {
	case m.IsFUSE():
		l.addFUSEUse(dir, m, place, previous)
	case isTarget && m.Plug:
		l.plugs = append(l.plugs, fault.Leftover{Kind: fault.TargetPlug, Pod: place.Pod, Path: m.Path, Device: m.Device, Volume: dir.Use(place, m.Path).Volume})
	case place.Kind == fault.CSI && kubelet.IsBareBind(m):
		l.bareUses = append(l.bareUses, dir.Use(place, m.Path))
	}
}

func (l *layout) addFUSEUse(dir kubelet.Dir, m mounts.Mount, place kubelet.Place, previous *layout) {
	use := previous.uses[m.Path]
	if use.Volume.Driver == "" {
		use = dir.Use(place, m.Path)
	}
	if use.Volume.Driver == "" && use.Kind != fault.HostPath {
		l.incomplete = true
	}
	l.uses[m.Path] = use
	if m.Beneath.PeerGroup != 0 && !m.Plug {
		l.overlays[m.Beneath] = append(l.overlays[m.Beneath], use)
	}
	s := l.add(m)
	if last := len(s.mounts) - 1; len(s.uses) == 0 {
		s.mounts[0], s.mounts[last] = s.mounts[last], s.mounts[0]
	}
	s.uses = append(s.uses, use)
}

// occupied reports whether a path is a pod's CSI target with something mounted on it.
func (l *layout) occupied(path string) bool {
	_, mounted := l.targets[path]
	return mounted
}

// onSeveralDevices returns a test of whether pods have a volume on more than one connection.
func (l *layout) onSeveralDevices() func(fault.Volume) bool {
	first, several := map[fault.Volume]fault.Device{}, map[fault.Volume]bool{}
	for path, use := range l.uses {
		target, mounted := l.targets[path]
		if device, seen := first[use.Volume]; mounted && !seen {
			first[use.Volume] = target.Device
		} else if mounted && device != target.Device {
			several[use.Volume] = true
		}
	}
	return func(volume fault.Volume) bool { return several[volume] }
}
