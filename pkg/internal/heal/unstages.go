package heal

import (
	"fmt"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// lateUnstage is a volume whose remount has left a call unanswered. The driver may yet unmount the
// staging path, when the node is no longer tainted and the directory no longer sealed. Its phase is idle or plugging.
type lateUnstage struct {
	machine
	remount  *remount
	reported bool // that the plug keeps failing
}

// plugAfterLateUnstages covers such a staging directory each time it becomes bare, for as long as the volume is broken.
// Like any plug that ends work which has begun, it does not pass the gate.
func (h *Healer) plugAfterLateUnstages() {
	for volume, late := range h.work.lateUnstages {
		staging, broken := h.pass.Snapshot.Stagings[volume]
		if !broken {
			delete(h.work.lateUnstages, volume)
			continue
		}
		wanted, next := idle, h.work.remounts[volume]
		// kubelet unstages no volume that pods have, so only another remount has the path bare in passing.
		if staging.Supply == fault.Bare && len(staging.Pods) > 0 && (next == nil || !next.hasCalled()) {
			wanted = plugging
		}
		if late.phase != wanted {
			h.enter(&late.machine, wanted)
		}
		if staging.Supply != fault.Bare {
			late.reported = false
		}
		switch {
		case late.phase == idle:
		case late.change.needless: // the driver has removed the directory
		case late.change.err == nil || !h.pass.passed(late.entered.Add(plugTime)):
			h.plugAfterRemount(&late.machine, late.remount)
		default:
			h.reportUnplugged(late)
			if h.pass.passed(late.change.ended.Add(slowPoll)) {
				h.plugAfterRemount(&late.machine, late.remount)
			}
		}
	}
}

func (h *Healer) reportUnplugged(late *lateUnstage) {
	if late.reported {
		return
	}
	late.reported = true
	why := fmt.Sprintf("the staging directory %q has become bare after a remount, and cannot be plugged: %v; "+
		"cordon the node, since a new pod would write to its disk", late.remount.staging, late.change.err)
	for _, user := range late.remount.plan.Users {
		h.Reporter.RepairFailed(*user.Case, policy.Remount, why, true)
	}
}
