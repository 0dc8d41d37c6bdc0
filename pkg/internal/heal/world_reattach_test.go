package heal

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func (a *simAgent) Reattach(ctx context.Context, what fault.Reattach) (holders []fault.Holder, err error) {
	err = a.runHelper(ctx, func(h *simHelper) error {
		h.checkMayTouch(what.Pod)
		p, noMount := h.pod(string(what.Pod)), fmt.Errorf("the host no longer has a live mount: %w", fault.ErrTryAgain)
		if p == nil {
			return errors.New("the pod's folder has gone")
		}
		if err := h.awaitLock(&p.folder); err != nil {
			return err
		}
		var sources []*simConn
		for _, swap := range what.Swaps {
			v := p.volumes[slices.IndexFunc(p.volumes, func(v *simVolume) bool { return p.path(v) == swap.Live })]
			if err := h.do(swapStep, func() error {
				t := p.targets[v]
				if t == nil || !t.conn.live() {
					return noMount
				}
				if sources = append(sources, t.conn); p.container[v].dead() && p.container[v].Device == swap.Dead {
					p.letGo(v, p.container[v].Device, a)
					p.container[v] = t.conn
					h.repairs["swaps"]++
				}
				if p.keeps(swap.Dead) || t.sealed && p.keeps(&t.directory) {
					holders = append(holders, fault.Holder{PID: 7, Name: "app", How: fault.OpenFile})
				}
				return nil
			}); err != nil {
				return err
			}
		}
		if slices.ContainsFunc(sources, (*simConn).dead) {
			return noMount
		}
		return nil
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.repairs["holders"] += len(holders); err != nil || len(holders) > 0 {
		a.excuse(what.Pod)
	}
	return holders, err
}

// kept is a connection's device, or a directory, that a process still has after it was swapped out of the container.
type kept struct {
	since, until time.Time
	// by is the agent that has swapped a dead mount. No table shows it to any other.
	by *simAgent
}

// letGo is called for each swap. A process that clings does so to its first volume.
func (p *simPod) letGo(v *simVolume, what any, by *simAgent) {
	if v == p.volumes[0] && p.clings > 0 {
		p.kept[what] = &kept{time.Now(), time.Now().Add(p.clings), by}
	}
}

func (p *simPod) keeps(what any) bool {
	return p.kept[what] != nil && time.Now().Before(p.kept[what].until)
}

func (p *simPod) hasKept(match func(*kept) bool) bool {
	return len(p.kept) > 0 && slices.ContainsFunc(slices.Collect(maps.Values(p.kept)), match)
}
