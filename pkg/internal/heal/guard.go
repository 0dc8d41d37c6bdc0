package heal

import (
	"cmp"
	"context"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// orderGuard gives the guard the settings as they are now.
func (b *board) orderGuard() {
	if b.Guard == nil {
		return
	}
	cfg := b.Config.Current()
	orders := fault.Orders{
		Off: cfg.DryRun || !cfg.ClearDeadMounts, Drivers: cfg.Drivers,
		Excluded: map[fault.PodUID]bool{}, Bared: map[fault.VolumeID]bool{}, FUSE: map[fault.VolumeID]bool{},
	}
	for _, pod := range b.Pods.All() {
		if policy.Untouchable(pod, cfg) {
			orders.Excluded[pod.Key] = true
		}
	}
	for volume := range b.bared {
		orders.Bared[volume.ID()], orders.FUSE[volume.ID()] = true, true
	}
	for _, c := range b.scene.Plan.Cases {
		for _, f := range c.Faults {
			if f.State == fault.Dead && f.Where == fault.InContainer {
				orders.FUSE[f.Volume.ID()] = true
			}
		}
	}
	b.Guard.Order(orders)
}

// orderGuardBeforeSync gives the API server a moment to say which pods are excluded. If it is away, every pod is guarded.
func (h *Healer) orderGuardBeforeSync() {
	if h.polls.unsyncedSince = cmp.Or(h.polls.unsyncedSince, time.Now()); time.Since(h.polls.unsyncedSince) > syncPatience {
		h.orderGuard()
	}
}

// plugStaging is for a pause or an exit, after which no job will see to a staging path that one has left bare.
// That is the only plug on a staging path: it keeps a driver from restoring its own mount there.
func (b *board) plugStaging(ctx context.Context, volume fault.Volume, users []*policy.Pod) error {
	return b.changeMounts(ctx, users, report.PodsAndOwners, func() []fault.MountChange {
		staging, broken := b.Faults.Snapshot().Stagings[volume]
		// kubelet may keep its record of a volume that it has unstaged, and would fail on a plug when it next stages that.
		unstaged := b.staged[volume] != nil && b.staged[volume].Stage == policy.Unstaged
		if !broken || unstaged || staging.DriversOwn || !b.scene.Snapshot.SeesContainers {
			return nil
		}
		return []fault.MountChange{{Action: fault.PlugStaging, Path: staging.Path, Staging: staging.ID}}
	})
}

func (b *board) plugWhilePaused(ctx context.Context, key jobKey) {
	ctx, stop := b.whilePlanned(ctx, key)
	defer stop()
	var users []*policy.Pod
	if v := b.scene.Plan.StagedVolumes[key.volume]; v != nil {
		users = v.Users
	}
	if err := b.plugStaging(ctx, key.volume, users); err != nil && ctx.Err() == nil {
		b.Log.Warn("cannot plug a bare staging directory; trying again", "volume", key.volume.Handle, "error", err)
	}
	b.sleep(ctx, slowPoll)
}
