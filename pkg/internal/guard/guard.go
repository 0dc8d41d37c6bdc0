// Package guard keeps one thing true: a target of a FUSE volume is never a writable directory on the node's disk.
//
// It is woken by the mount table, and waits for no plan, turn or API request.
package guard

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// A sealed target is plugged after driversTime, in which its driver may mount there again.
	driversTime = 2 * time.Second
	// Nothing announces a process. But a runtime mounts a container's image on the host at most startTime before it
	// starts the container. So a target that is bare or sealed is looked at every quickPoll until then, and later every slowPoll.
	startTime           = 5 * time.Second
	quickPoll, slowPoll = 50 * time.Millisecond, 2 * time.Second
	// While mounts change without pause, the guard takes one part in share of a processor, apart from a burst.
	share, burst = 3, 300 * time.Millisecond
	// A job's targets are sealed. While it changes their mounts faster than a pass takes, the guard rests for jobPause after each.
	jobPause = 20 * time.Millisecond
)

// Options is what a Guard works with. The functions must not block.
type Options struct {
	Dir kubelet.Dir
	// Tables is the agent's own mount table, which has all of kubelet's mounts.
	Tables *mounts.Watch
	// Tell is given each plug and each folder that is set aside, with the pod if there is one.
	Tell func(fault.MountChange, fault.PodUID)
	// Reported is called after Report has changed.
	Reported func()
	Log      *slog.Logger
}

// Guard seals and plugs bare targets. Until it has orders, it only lifts seals.
type Guard struct {
	Options
	look   wake.Signal
	orders atomic.Pointer[fault.Orders]
	report atomic.Pointer[fault.Guarded]

	mu       sync.Mutex // is held during a pass
	targets  map[string]*target
	evidence evidence
	remember func([]fault.KnownVolume)
	// stagingSeals has the staging directories that were found sealed. Only an earlier release seals those.
	stagingSeals []string
	lastFailures map[string]bool // by path
	anyClaimed   bool            // in the last pass
}

// New returns a guard, which does nothing until Run is called.
func New(opts Options) *Guard {
	g := &Guard{Options: opts, look: wake.New(), targets: map[string]*target{}}
	g.orders.Store(&fault.Orders{Off: true})
	g.report.Store(&fault.Guarded{})
	return g
}

// Order replaces the guard's orders. They must not be changed afterwards.
func (g *Guard) Order(orders fault.Orders) {
	if !g.orders.Swap(&orders).Equal(orders) {
		g.look.Raise()
	}
}

// Report says what the guard has in hand.
func (g *Guard) Report() fault.Guarded { return *g.report.Load() }

// Claim keeps plugs off some targets, and their seals on, until the job releases them. It waits for a pass that is under way.
func (g *Guard) Claim(targets []fault.Target) { g.mark(targets, true) }

// Release may be repeated.
func (g *Guard) Release(targets []fault.Target) { g.mark(targets, false) }

func (g *Guard) mark(targets []fault.Target, isClaimed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, marked := range targets {
		t := g.target(g.Dir.Target(marked.Pod, marked.Name))
		t.claimed, t.inspected = isClaimed, false
	}
	g.look.Raise()
}

// Run guards until ctx ends. It needs hostPID. It begins with the volumes that an earlier agent knew to be FUSE,
// and calls remember in each pass that adds to those: the next agent may come too late to see a volume's mount.
func (g *Guard) Run(ctx context.Context, known []fault.KnownVolume, remember func([]fault.KnownVolume)) error {
	g.remember = remember
	for _, volume := range known {
		g.evidence.add(volume)
	}
	g.evidence.hasNews = false
	// kubelet's mounts change the host's table too, and so does each container that starts.
	host, err := mounts.NewWatch(mounts.Host())
	if err != nil {
		return err
	}
	defer host.Close()
	ctx, cancel := context.WithCancel(ctx)
	var notifier sync.WaitGroup
	defer notifier.Wait()
	defer cancel()
	changed := make(chan struct{})
	notifier.Go(func() { host.Notify(ctx, changed) })
	return g.Dir.OnHost(func() error {
		g.findStagingSeals()
		g.keepWatch(ctx, changed)
		// There may be no next agent. One pass plugs what is sealed, and the other lifts those seals.
		g.pass(0)
		g.pass(0)
		for _, seal := range g.Report().Seals {
			g.Log.Warn(`a container has a sealed directory; if there will be no next agent, run "chattr -i" on it once kubelet has unmounted it`, "path", seal.Path)
		}
		return nil
	})
}

func (g *Guard) keepWatch(ctx context.Context, mountsChanged <-chan struct{}) {
	pace, lastChange := wake.Pace{Share: share, Burst: burst}, time.Now()
	for ctx.Err() == nil {
		began, version := threadTime(), g.Tables.Version()
		var again <-chan time.Time
		switch unsettled := g.pass(driversTime); {
		case unsettled && time.Since(lastChange) < startTime:
			again = time.After(quickPoll)
		case unsettled:
			again = time.After(slowPoll)
		}
		if pace.Spend(ctx, threadTime()-began); g.anyClaimed && g.Tables.Version() != version {
			wake.Sleep(ctx, jobPause)
		}
		select {
		case <-ctx.Done():
		case <-mountsChanged:
			lastChange = time.Now()
		case <-g.look:
		case <-again:
		}
	}
}

// threadTime is the processor time that the guard's thread has had. By the clock, a pass that
// waits for a processor would earn a long pause, and the guard would be blind just when the node is busy.
func threadTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used)
	return time.Duration(used.Nano())
}

func (g *Guard) publish(report fault.Guarded) {
	if old := g.report.Swap(&report); !slices.Equal(old.Seals, report.Seals) || !slices.Equal(old.BareBinds, report.BareBinds) {
		g.Reported()
	}
}
