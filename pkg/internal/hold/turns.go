package hold

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// demand is why a node wants a turn.
type demand int

const (
	noDemand demand = iota
	toTaint
	// tainted is for a node that has the taint, or may yet get it from a write that timed out. It may have a Lease already.
	tainted
)

// turn is a node's permission to be tainted.
type turn struct {
	// limit is how many nodes may be tainted at once, or zero if that is not known yet or is all of them.
	limit     int
	trouble   policy.Trouble
	needless  bool
	confirmed time.Time
}

func (t turn) granted(now time.Time) bool { return t.needless || now.Sub(t.confirmed) < turnValidity }

// turns keeps to maxHeldNodes. The fleet has that many numbered Leases, and a node takes any one before it is tainted.
type turns struct {
	config    *config.Source
	log       *slog.Logger
	look      wake.Signal
	attempted func()

	mu     sync.Mutex
	demand demand
	turn   turn

	// Only run uses the rest.
	leases leases
	// held names the Lease that this node has, or may have after a write that failed.
	held string
	// nodes is how many the fleet had when it was counted.
	nodes   int
	counted time.Time
	// next is the Lease to try next. It starts at random, so that the nodes try different ones.
	next int
}

// newTurns returns turns that are granted only while run runs, or always if the fleet is zero.
func newTurns(client rest.Interface, fleet Fleet, node string, cfg *config.Source, log *slog.Logger, attempted func()) *turns {
	return &turns{
		config: cfg, log: log, look: wake.New(), attempted: attempted, turn: turn{needless: fleet == Fleet{}},
		leases: leases{client: client, fleet: fleet, node: node}, next: rand.IntN(1 << 30),
	}
}

func (t *turns) want(why demand) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if (why == noDemand) != (t.demand == noDemand) {
		t.look.Raise()
	}
	if t.demand = why; why == noDemand {
		t.turn = turn{needless: t.turn.needless}
	}
}

func (t *turns) current() turn {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.turn
}

func (t *turns) wanted() demand {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.demand
}

// run gets, renews and gives back the node's turn until ctx ends. It leaves a tainted node's Lease for the next agent.
func (t *turns) run(ctx context.Context) {
	if t.current().needless {
		t.log.Info("maxHeldNodes is not in force, since --daemonset is not set; the chart sets it")
		return
	}
	for failures := 0; ctx.Err() == nil; {
		var again <-chan time.Time
		switch why := t.wanted(); {
		case why == noDemand && t.giveBack(ctx):
			failures = 0
		case why != noDemand && t.attempt(ctx, why):
			failures, again = 0, time.After(renewalPause)
		default:
			again = time.After(wait.Jitter(wake.Doubled(firstTurnPause, lastTurnPause, failures), 0.5))
			failures++
		}
		select {
		case <-ctx.Done():
		case <-t.look:
		case <-again:
		}
	}
	if t.wanted() == noDemand {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveBackTime)
		defer cancel()
		t.giveBack(ctx)
	}
}

// giveBack reports whether the node is rid of its Lease. One that cannot be deleted expires.
func (t *turns) giveBack(ctx context.Context) bool {
	if t.held != "" && (time.Since(t.leases.lastSent) > leaseDuration || t.leases.giveBack(ctx, t.held) == nil) {
		t.held = ""
	}
	return t.held == ""
}

// attempt gets or renews the turn, and publishes the result.
func (t *turns) attempt(ctx context.Context, why demand) (granted bool) {
	sent := time.Now()
	limit, granted, err := t.take(ctx, why)
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.attempted()
	if t.demand == noDemand {
		return granted
	}
	if err != nil && !t.turn.trouble.Failing() {
		t.log.Warn("cannot get or keep a turn to taint the node; trying again", "error", err)
	}
	t.turn.limit, t.turn.trouble = limit, pods.TroubleAfter(t.turn.trouble, err, sent)
	switch {
	case granted:
		t.turn.confirmed = sent
	case err == nil:
		t.turn.confirmed = time.Time{}
	}
	return granted
}

func (t *turns) take(ctx context.Context, why demand) (limit int, granted bool, err error) {
	setting := t.config.Current().MaxHeldNodes
	if setting == config.AllNodes {
		return 0, true, nil
	}
	if time.Since(t.counted) > countValidity {
		if t.nodes, err = t.leases.countNodes(ctx); err != nil {
			return 0, false, err
		}
		t.counted = time.Now()
	}
	// The count is zero until the DaemonSet's controller has run.
	if limit = setting.Of(t.nodes); t.nodes > 0 && limit >= t.nodes {
		return 0, true, nil
	}
	if t.held == "" && why == tainted {
		if t.held, err = t.leases.findOwn(ctx); err != nil {
			return limit, false, err
		}
	}
	if t.held != "" {
		granted, err = t.claim(ctx, t.held)
		return limit, granted, err
	}
	// Listing the Leases would cost the API server too much while thousands of nodes wait.
	for range min(limit, leasesTried) {
		t.next++
		if granted, err = t.claim(ctx, t.leases.nameOf(t.next%limit)); granted || err != nil {
			break
		}
	}
	return limit, granted, err
}

func (t *turns) claim(ctx context.Context, name string) (granted bool, err error) {
	lease, err := t.leases.get(ctx, name)
	if err != nil {
		return false, err
	}
	available, err := t.leases.available(ctx, lease)
	if err != nil {
		return false, err
	}
	if !available {
		t.held = ""
		return false, nil
	}
	t.held = name
	return t.leases.write(ctx, name, lease)
}
