package detect

import (
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// layout is one reading of the mount table, in kubelet's terms.
type layout struct {
	version  uint64
	sites    map[fault.Device]*site
	uses     map[string]fault.Use    // pods' FUSE mounts, by path
	occupied map[string]bool         // pods' CSI paths that hold a mount of any type
	stagings map[string]fault.Device // by record folder
	bareUses []fault.Use             // binds of a staging directory that had nothing mounted on it
	// incomplete is set if a record was unreadable, perhaps because kubelet was writing it.
	incomplete bool
}

// site is where one connection is mounted.
type site struct {
	mounts []mounts.Mount // pods' own mounts come first
	uses   []fault.Use
	staged []fault.Volume
}

func readLayout(dir kubelet.Dir, everything bool, previous *layout) (*layout, error) {
	table, err := mounts.Read(mounts.Self)
	if err != nil {
		return nil, err
	}
	l := &layout{
		sites:    map[fault.Device]*site{},
		uses:     make(map[string]fault.Use, len(previous.uses)),
		occupied: make(map[string]bool, len(previous.occupied)),
		stagings: map[string]fault.Device{},
	}
	wanted := func(fuse bool, path string) bool { return fuse && everything || dir.Contains(path) }
	for m := range table.Visible(wanted) {
		place, known := dir.Locate(m.Path)
		switch {
		case !known:
			if everything && m.IsFUSE() {
				l.site(m.Device).add(m, false)
			}
		case place.Pod == "":
			l.addStaging(m, place)
		default:
			l.addUse(dir, m, place, previous)
		}
	}
	return l, nil
}

func (l *layout) site(device fault.Device) *site {
	if l.sites[device] == nil {
		l.sites[device] = &site{}
	}
	return l.sites[device]
}

func (s *site) add(m mounts.Mount, first bool) {
	s.mounts = append(s.mounts, m)
	if last := len(s.mounts) - 1; first {
		s.mounts[0], s.mounts[last] = s.mounts[last], s.mounts[0]
	}
}

func (l *layout) addStaging(m mounts.Mount, place kubelet.Place) {
	if _, taken := l.stagings[place.Record]; !taken || !place.Nested {
		l.stagings[place.Record] = m.Device
	}
	if !m.IsFUSE() {
		return
	}
	s := l.site(m.Device)
	s.add(m, false)
	volume, err := kubelet.ReadVolume(place.Record)
	if err != nil {
		l.incomplete = true
	} else if !slices.Contains(s.staged, volume) {
		s.staged = append(s.staged, volume)
	}
}

func (l *layout) addUse(dir kubelet.Dir, m mounts.Mount, place kubelet.Place, previous *layout) {
	if place.Kind == fault.CSI && !place.Nested {
		l.occupied[m.Path] = true
	}
	if !m.IsFUSE() {
		if place.Kind == fault.CSI && strings.HasSuffix(m.Root, "/globalmount") {
			l.bareUses = append(l.bareUses, dir.Use(place, m.Path))
		}
		return
	}
	use := previous.uses[m.Path]
	if use.Volume.Driver == "" {
		use = dir.Use(place, m.Path)
	}
	l.incomplete = l.incomplete || use.Volume.Driver == "" && use.Kind != fault.HostPath
	l.uses[m.Path] = use
	s := l.site(m.Device)
	s.add(m, len(s.uses) == 0)
	s.uses = append(s.uses, use)
}
