package trigger

import (
	"context"
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// hintSource is eBPF's last resort. Like fanotify, it only tells the detector to read fusectl.
func (k *Keeper) hintSource(ebpf *EBPF) (source, error) {
	if err := k.opts.Sink.Health().SelfTest; err != nil {
		return source{}, fmt.Errorf("it relies on fusectl: %w", err)
	}
	if err := testHints(ebpf); err != nil {
		return source{}, err
	}
	return source{hook: ebpf.Hook, follow: func(ctx context.Context) error {
		defer ebpf.Close()
		defer context.AfterFunc(ctx, ebpf.Interrupt)()
		return k.followHints(ctx, ebpf.NextHints)
	}}, nil
}

// testHints accepts another connection's hint too, which shows just as well that the hook fires.
func testHints(ebpf *EBPF) error {
	return testHook(ebpf, func(fault.Device) error { return ebpf.NextHints() })
}

func (k *Keeper) followHints(ctx context.Context, next func() error) error {
	pace := wake.Pace{Share: lookShare, Burst: paceBurst}
	for {
		if err := next(); err != nil {
			return fmt.Errorf("read its events: %w", err)
		}
		started := time.Now()
		// A look that finds a death is not charged: its probes would delay the next death of a burst.
		if found := k.opts.Sink.Look(fault.EBPF); !found {
			pace.Spend(ctx, time.Since(started)+eventCost)
		}
	}
}
