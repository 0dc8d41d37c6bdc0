package heal

import (
	"context"
	"errors"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Drill ends the connection of a drill's pod, which is then healed as after any death. It returns when it did, and may be called from any goroutine.
func (h *Healer) Drill(ctx context.Context, key fault.PodUID) (ended time.Time, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.acting || !h.WholeNode {
		return ended, errors.New("another agent acts on the node, or this one is still starting")
	}
	// The pod may have used its mount before the informer or the first probe has got to it.
	var conn *fault.Connection
	h.within(ctx, drillPatience, func() bool {
		conn, err = h.scene.DrillTarget(h.Pods.Get(key))
		return err == nil || h.scene.Paused()
	})
	if err != nil || ctx.Err() != nil {
		return ended, errors.Join(err, ctx.Err())
	}
	pod := h.Pods.Get(key)
	var users fault.Users
	if h.unlocked(func() { users, err = h.Faults.UsersOf(conn.Device) }); err != nil {
		return ended, err
	}
	if _, err := h.scene.DrillTarget(pod); err != nil {
		return ended, err
	}
	if err := h.scene.CheckDrill(pod, conn, users); err != nil {
		return ended, err
	}
	h.Log.Warn("ending a connection for a drill", "pod", pod.String(), "device", conn.Device.String())
	ended = time.Now()
	h.unlocked(func() { err = h.Faults.AbortForDrill(ctx, conn.ID) })
	return ended, err
}
