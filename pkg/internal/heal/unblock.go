package heal

import (
	"context"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// unblock clears a dead mount that keeps its own daemon's container from starting. The mount's users are healed once the daemon is back.
func (b *board) unblock(ctx context.Context, key jobKey) {
	ctx, stop := b.whilePlanned(ctx, key)
	defer stop()
	for failures := 0; ctx.Err() == nil; failures++ {
		c := b.work[key].Cases[0]
		err := b.changeMounts(ctx, []*policy.Pod{c.Pod}, report.PodsAndOwners, func() []fault.MountChange { return []fault.MountChange{b.work[key].Change} })
		if b.look(ctx) != nil || err == nil {
			return
		}
		b.Reporter.RepairFailed(*c, policy.Unblock, "clearing the dead mount failed: "+err.Error(), failures == 0)
		b.sleep(ctx, retryPause(failures))
	}
}
