package heal

import (
	"context"
)

// abort ends a hung connection. Its pods are then healed as after any death.
func (b *board) abort(ctx context.Context, key jobKey) {
	ctx, stop := b.whilePlanned(ctx, key)
	defer stop()
	for failures := 0; ctx.Err() == nil; failures++ {
		hang := b.work[key].Hang
		err := b.request(func(ctx context.Context) error { return b.Faults.Abort(ctx, hang.ID) })
		if err == nil {
			b.Reporter.Aborted(hang)
			_ = b.look(ctx)
			return
		}
		if failures == 0 {
			b.Log.Warn("cannot abort a hung connection", "device", hang.Device.String(), "error", err)
		}
		b.sleep(ctx, retryPause(failures))
	}
}
