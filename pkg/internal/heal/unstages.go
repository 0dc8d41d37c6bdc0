package heal

import "github.com/fusewatch/fusewatch/pkg/internal/fault"

// lateUnstage is a volume whose remount has failed. The driver may still carry out an unstage
// that it has not answered, when the node is no longer tainted and the directory no longer sealed.
type lateUnstage struct {
	machine
	remount *remount
}

// plugAfterLateUnstages covers such a staging directory each time it becomes bare, for as long as the volume is broken.
// Like any plug that ends work which has begun, it does not pass the gate.
func (h *Healer) plugAfterLateUnstages() {
	for volume, late := range h.work.lateUnstages {
		staging, broken := h.pass.Snapshot.Stagings[volume]
		// kubelet unstages no volume that pods have, so the path is not bare in passing.
		exposed := staging.Supply == fault.Bare && len(staging.Pods) > 0
		switch next := h.work.remounts[volume]; {
		case !broken:
			delete(h.work.lateUnstages, volume)
		case !exposed, next != nil && next.hasCalled():
			late.change.needless = false
		case !late.change.needless: // if it was, the driver has removed the directory
			h.plugAfterRemount(&late.machine, late.remount)
		}
	}
}
