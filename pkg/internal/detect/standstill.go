package detect

import (
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// look is a view, with what was looked for.
type look struct {
	interest interest
	view     view
}

// standsStill reports whether a scan can do with the last view. A spared pod's mount stays dead for days,
// and searching every process and pod folder at each scan would cost several times what an idle agent does.
func (s *surveyor) standsStill(in interest) bool {
	last := s.last.view
	switch {
	case in.why != onScan, len(in.ended) == 0:
		return false
	case in.censusDue, in.containers, last.anyKept, len(s.viewer.guarded.Seals)+len(last.guarded.Seals) > 0:
		return false
	case !maps.Equal(in.ended, s.last.interest.ended), !maps.Equal(in.stagings, s.last.interest.stagings):
		return false
	// As in censusDue, a container that starts shows as a change of the host's mounts.
	case last.containersRead.Before(s.mountsChanged.Add(containerStartTime)), last.census.anyStarting:
		return false
	// Nothing announces a link, or a container that writes to a vacated target.
	case s.viewer.sawLinks, len(last.vacated) > 0, len(last.plain) > 0:
		return false
	case time.Since(last.containersRead) > viewAge:
		return false
	}
	// A pod that waits for a broken staged volume has a record, and no mount.
	// A running pod waits too, if an ephemeral container is the first to use the volume.
	waits := func(use fault.Use) bool {
		if s.layout.occupied(use.Path) {
			return false
		}
		volume, _ := kubelet.ReadVolume(filepath.Dir(use.Path))
		return in.stagings[volume]
	}
	if len(in.stagings) > 0 && slices.ContainsFunc(s.viewer.dir.Targets(), waits) {
		return false
	}
	// A pod is deleted on the word of these containers, so each scan reads them again.
	for receipt := range last.receipts {
		if !receipt.Holds() {
			return false
		}
	}
	return true
}
