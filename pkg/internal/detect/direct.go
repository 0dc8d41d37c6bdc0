package detect

import (
	"maps"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Some drivers advertise staging, but mount nothing there and give each pod a daemon of its own. An empty staging
// directory then does no harm. For any other driver it means data loss, so this takes evidence about the volume itself.

// learnFromDeath notes the volumes that a dead connection had served for a while with no staging mount.
func (r *records) learnFromDeath(c *conn) {
	for volume, since := range c.unstagedSince {
		if c.end != nil && c.end.began.Sub(since) > unmountingTime && r.stagings.tracker.Stages(volume.Driver) {
			r.noteServedDirectly(volume)
		}
	}
}

// learnFromSurvivors notes the volumes that have had two daemons with no staging mount, of which one lives.
// The dead one's pods are about to be replaced on that evidence, so it must outlast the other.
// A connection seems to live until fusectl has been read for it, so tablesRead is too early for this.
func (r *records) learnFromSurvivors() {
	lost := map[fault.Volume]bool{}
	for _, c := range r.conns {
		if c.state != fault.Dead || c.wasStaged || c.wasPlug || r.outdated(c) {
			continue
		}
		for _, use := range slices.Concat(c.uses(), c.former) {
			if use.Kind == fault.CSI && !use.Nested && r.stagings.tracker.Stages(use.Volume.Driver) {
				lost[use.Volume] = true
			}
		}
	}
	for volume := range lost {
		if len(r.livePods(volume)) > 0 {
			r.noteServedDirectly(volume)
		}
	}
}

// noteServedDirectly also forgets the stagings that have ended.
func (r *records) noteServedDirectly(volume fault.Volume) {
	s := &r.stagings
	id, staged := s.dir.Staged(volume)
	if !staged || s.isServedDirectly(volume, id) || r.usesStagingPath(volume) {
		return
	}
	maps.DeleteFunc(s.servedDirectly, func(other fault.Volume, noted fault.StagingID) bool {
		current, _ := s.dir.Staged(other)
		return current != noted
	})
	s.servedDirectly[volume] = id
}

func (s *stagings) isServedDirectly(volume fault.Volume, id fault.StagingID) bool {
	noted, known := s.servedDirectly[volume]
	return known && noted == id
}

// doubtServedDirectly drops the notes that the mount table contradicts. A dead connection that stays must not bring them back.
func (r *records) doubtServedDirectly() {
	for volume := range r.stagings.servedDirectly {
		if !r.usesStagingPath(volume) {
			continue
		}
		delete(r.stagings.servedDirectly, volume)
		for _, c := range r.conns {
			delete(c.unstagedSince, volume)
		}
	}
}

// usesStagingPath reports whether something is mounted on a volume's staging directory, or a pod has that directory.
func (r *records) usesStagingPath(volume fault.Volume) bool {
	_, mounted := r.layout.stagings[r.stagings.dir.StagingFolder(volume)]
	return mounted || slices.ContainsFunc(r.bareBinds(), func(use fault.Use) bool { return use.Volume == volume })
}
