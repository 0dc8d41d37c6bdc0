package detect

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// view is what a survey has found beyond the agent's own mount table. It is never changed once shared.
type view struct {
	started        time.Time // of the survey
	containersRead time.Time // zero if there was no need
	running        map[fault.PodUID]bool
	// These two are by the ID of an ended connection. Each one that was looked for has an entry in sightings.
	sightings map[uint64][]sighting
	origins   map[uint64]string

	records       map[fault.PodUID][]fault.Use // kubelet's, of pods' CSI volumes; read only while something is broken
	vacated       []fault.Use                  // FUSE volumes that are on record but not mounted
	plain         []fault.Use                  // those of them whose bare directory a container has
	emptyStagings []fault.Volume
}

// sighting is a mount of an ended connection in a container's own mount table.
type sighting struct {
	pod    fault.PodUID
	path   string
	covers bool
}

// interest says what a survey should look for.
type interest struct {
	why      occasion
	first    bool
	restaged func(fault.Volume) bool // by another agent; nil unless those are to be looked for
	ended    map[fault.Device]listed
	// gone has the ended connections that are neither on the host nor in a container. No container can come by one.
	gone     []uint64
	stagings map[fault.Volume]bool
	anyPlain bool
}

func (r *records) interest() interest {
	in := interest{ended: map[fault.Device]listed{}, stagings: map[fault.Volume]bool{}, anyPlain: len(r.view.plain) > 0}
	for _, c := range r.conns {
		sightings, lookedFor := r.view.sightings[c.id]
		switch {
		case c.end == nil:
		case lookedFor && len(sightings) == 0 && c.site == nil:
			in.gone = append(in.gone, c.id)
		default:
			in.ended[c.device] = c.listed
		}
	}
	for volume := range r.stagings.broken {
		in.stagings[volume] = true
	}
	return in
}

// viewer reads containers' mount tables and kubelet's records, but only while something is broken.
type viewer struct {
	dir            kubelet.Dir
	tracker        *drivers.Tracker
	seesContainers bool
	vacated        map[string]fault.Use // by path
}

func (w *viewer) noteVacated(before, after *layout) {
	for path, use := range before.uses {
		if before.occupied(path) && !after.occupied(path) {
			w.vacated[path] = use
		}
	}
	for _, plug := range before.plugs {
		w.vacated[plug.Path] = fault.Use{Pod: plug.Pod, Kind: fault.CSI, Name: filepath.Base(filepath.Dir(plug.Path)), Volume: plug.Volume, Path: plug.Path}
	}
}

func (w *viewer) read(l *layout, in interest) view {
	v := view{sightings: map[uint64][]sighting{}, origins: map[uint64]string{}}
	for _, id := range in.gone {
		v.sightings[id] = nil
	}
	maps.DeleteFunc(w.vacated, func(path string, _ fault.Use) bool { return l.occupied(path) || kubelet.TornDown(filepath.Dir(path)) })
	if in.restaged != nil {
		v.emptyStagings = w.findEmptyStagings(l, in)
	}
	for _, volume := range v.emptyStagings {
		in.stagings[volume] = true
	}
	if in.first || len(in.stagings) > 0 {
		w.readRecords(&v, l, in)
	}
	// Every pod that stops vacates its volumes for a moment, so a change alone is no reason to look for those.
	vacancies := len(w.vacated) > 0 && (in.why != onChange || in.anyPlain)
	requested := in.why == onRequest && len(l.plugs) > 0
	if w.seesContainers && (len(in.ended) > 0 || vacancies || requested) {
		w.readContainers(&v, in)
		w.readOrigins(&v, in)
	}
	anySighted := slices.ContainsFunc(slices.Collect(maps.Values(v.sightings)), func(s []sighting) bool { return len(s) > 0 })
	if anySighted && v.records == nil {
		w.readRecords(&v, l, in)
	}
	v.vacated = slices.Collect(maps.Values(w.vacated))
	return v
}

func (w *viewer) readRecords(v *view, l *layout, in interest) {
	v.records = map[fault.PodUID][]fault.Use{}
	for _, use := range w.dir.CSIUses() {
		v.records[use.Pod] = append(v.records[use.Pod], use)
		// An earlier agent may have seen the mount go.
		isFUSE := in.stagings[use.Volume] || w.tracker.Evidence(use.Volume.Driver) != drivers.NoFUSE
		if isFUSE && !l.occupied(use.Path) {
			w.vacated[use.Path] = use
		}
	}
}

func (w *viewer) readContainers(v *view, in interest) {
	v.containersRead, v.running = time.Now(), map[fault.PodUID]bool{}
	found := map[fault.Device][]sighting{}
	kubelet.Views(func(container kubelet.View) {
		v.running[container.Pod] = true
		for m := range container.Table.Visible(func(fuse bool, _ string) bool { return fuse || len(w.vacated) > 0 }) {
			// A pod that mounts kubelet's directory sees every volume; none of them is its own.
			if _, ended := in.ended[m.Device]; ended && !w.dir.Contains(m.Path) {
				found[m.Device] = append(found[m.Device], sighting{container.Pod, m.Path, m.Covers})
			}
			if use, ok := w.bareTarget(container.Pod, m); ok && !slices.Contains(v.plain, use) {
				v.plain = append(v.plain, use)
			}
		}
	})
	for device, l := range in.ended {
		if v.sightings[l.id] = found[device]; l.handle.Status() == probe.Gone {
			v.sightings[l.id] = nil // they may be of its number's next owner
		}
	}
}

// bareTarget returns the vacated volume whose plain directory a container's mount is.
func (w *viewer) bareTarget(pod fault.PodUID, m mounts.Mount) (fault.Use, bool) {
	_, below, inFolder := strings.Cut(m.Root, "/"+string(pod)+"/volumes/")
	if !inFolder || m.IsFUSE() {
		return fault.Use{}, false
	}
	use, vacated := w.vacated[string(w.dir)+"/pods/"+string(pod)+"/volumes/"+below]
	return use, vacated
}

// readOrigins reads the host's own table: the agent sees nothing outside kubelet's directory.
func (w *viewer) readOrigins(v *view, in interest) {
	if len(in.ended) == 0 {
		return
	}
	table, err := mounts.Read("/proc/1/mountinfo")
	if err != nil {
		return
	}
	outsidePods := func(fuse bool, path string) bool {
		_, inPod := w.dir.PodOf(path)
		return fuse && !inPod
	}
	for m := range table.Visible(outsidePods) {
		if l, ended := in.ended[m.Device]; ended && v.origins[l.id] == "" {
			v.origins[l.id] = m.Path
		}
	}
}

// findEmptyStagings leaves out records from before a reboot, since kubelet no longer believes those volumes staged.
func (w *viewer) findEmptyStagings(l *layout, in interest) (volumes []fault.Volume) {
	skip := map[string]bool{}
	for volume := range in.stagings {
		skip[w.dir.StagingFolder(volume)] = true // reading the record would look like an attempt to unstage
	}
	// Some drivers advertise staging, and serve their pods from elsewhere.
	for _, use := range w.dir.CSIUses() {
		if target, mounted := l.targets[use.Path]; mounted && !target.Plug && !slices.Contains(l.bareUses, use) {
			skip[w.dir.StagingFolder(use.Volume)] = true
		}
	}
	for _, folder := range w.dir.StagingFolders(kubelet.Booted()) {
		if _, mounted := l.stagings[folder]; mounted || skip[folder] {
			continue
		}
		if volume, err := kubelet.ReadVolume(folder); err == nil && in.restaged(volume) {
			volumes = append(volumes, volume)
		}
	}
	return volumes
}
