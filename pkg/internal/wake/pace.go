package wake

import (
	"context"
	"time"
)

// maxPause bounds a Pace's pause: work that took long because the machine stalled must not blind the agent.
const maxPause = time.Second

// Pace holds recurring work to one part in Share of the time.
type Pace struct {
	Share int
	Burst time.Duration // work that may be done without a pause
	paid  time.Time     // when the work so far will have been paid for
}

// Spend records work just done, and pauses if there has been too much.
func (p *Pace) Spend(ctx context.Context, work time.Duration) {
	share := time.Duration(p.Share)
	if started := time.Now().Add(-work); p.paid.Before(started) {
		p.paid = started
	}
	p.paid = p.paid.Add(work * share)
	if limit := time.Now().Add(p.Burst*share + maxPause); p.paid.After(limit) {
		p.paid = limit
	}
	Sleep(ctx, time.Until(p.paid)-p.Burst*share)
}

// Doubled returns a first pause doubled some times, up to the longest.
func Doubled(first, longest time.Duration, times int) time.Duration {
	pause := first
	for ; times > 0 && pause < longest; times-- {
		pause *= 2
	}
	return min(pause, longest)
}

// Sleep returns after d, or when ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
