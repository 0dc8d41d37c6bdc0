package hold

import (
	"context"
	"errors"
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

// Demand is why a node wants a turn.
type Demand int

// The demands.
const (
	NoDemand Demand = iota
	ToTaint
	// Tainted is for a node that has the taint, or may yet get it from a write that timed out. It may have a Lease already.
	Tainted
)

// Turn is a node's permission to be tainted.
type Turn struct {
	// Limit is how many nodes may be tainted at once, or zero if that is not known yet or is all of them.
	Limit   int
	Trouble policy.Trouble

	needless  bool
	confirmed time.Time
}

// Granted reports whether the node may be tainted now. A turn that was last confirmed before since does not count.
func (t Turn) Granted(since, now time.Time) bool {
	return t.needless || !t.confirmed.Before(policy.Latest(since, now.Add(-turnValidity)))
}

// Turns keeps to maxHeldNodes. The fleet has that many numbered Leases, and a node takes any one before it is tainted.
type Turns struct {
	config  *config.Source
	log     *slog.Logger
	look    wake.Signal
	changed wake.Signal

	mu     sync.Mutex
	demand Demand
	since  time.Time
	turn   Turn

	// Only Run uses the rest.
	leases leases
	// held names the Lease that this node has, or may have after a write that failed.
	held string
	// nodes is how many the fleet had when it was counted.
	nodes   int
	counted time.Time
	// next is the Lease to try next. It starts at random, so that the nodes try different ones.
	next         int
	deniedSince  time.Time
	toldOfRights bool
}

// NewTurns returns turns that are granted only while Run runs, or always if the fleet is zero.
func NewTurns(client rest.Interface, fleet Fleet, node string, cfg *config.Source, log *slog.Logger) *Turns {
	return &Turns{
		config: cfg, log: log, look: wake.New(), changed: wake.New(), turn: Turn{needless: fleet == Fleet{}},
		leases: leases{client: client, fleet: fleet, node: node}, next: rand.IntN(1 << 30),
	}
}

// Want asks for a turn that has been confirmed after since, or with NoDemand gives the turn back.
func (t *Turns) Want(demand Demand, since time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if (demand == NoDemand) != (t.demand == NoDemand) || since.After(t.since) {
		t.look.Raise()
	}
	t.demand, t.since = demand, since
	if demand == NoDemand {
		t.turn = Turn{needless: t.turn.needless}
	}
}

// Turn returns the node's turn.
func (t *Turns) Turn() Turn {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.turn
}

// Changed is signalled after each attempt to get or keep a turn. It serves one receiver.
func (t *Turns) Changed() <-chan struct{} { return t.changed }

func (t *Turns) wanted() Demand {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.demand
}

// Run gets, renews and gives back the node's turn until ctx ends. It leaves a tainted node's Lease for the next agent.
func (t *Turns) Run(ctx context.Context) {
	if t.Turn().needless {
		t.log.Info("maxHeldNodes is not in force, since --daemonset is not set; the chart sets it")
		return
	}
	for failures := 0; ctx.Err() == nil; {
		var again <-chan time.Time
		switch demand := t.wanted(); {
		case demand == NoDemand && t.giveBack(ctx):
			failures = 0
			if !t.toldOfRights {
				t.deniedSince = time.Time{}
			}
		case demand != NoDemand && t.attempt(ctx, demand):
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
	if t.wanted() == NoDemand {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveBackTime)
		defer cancel()
		t.giveBack(ctx)
	}
}

// giveBack reports whether the node is rid of its Lease. One that cannot be deleted expires.
func (t *Turns) giveBack(ctx context.Context) bool {
	if t.held != "" && (time.Since(t.leases.lastSent) > leaseDuration || t.leases.giveBack(ctx, t.held) == nil) {
		t.held = ""
	}
	return t.held == ""
}

// attempt gets or renews the turn, and publishes the result.
func (t *Turns) attempt(ctx context.Context, demand Demand) (granted bool) {
	sent := time.Now()
	limit, granted, err := t.take(ctx, demand)
	// Go on without a limit only if the Leases were never readable. If losing the rights
	// lifted the limit too, every waiting node would be tainted at once.
	if errors.Is(err, errNoRights) && !t.leases.everRead {
		granted, err = t.lacksRights(err), nil
	} else {
		t.deniedSince = time.Time{}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.changed.Raise()
	if t.demand == NoDemand {
		return granted
	}
	if err != nil && !t.turn.Trouble.Failing() {
		t.log.Warn("cannot get or keep a turn to taint the node; trying again", "error", err)
	}
	t.turn.Limit, t.turn.Trouble = limit, pods.TroubleAfter(t.turn.Trouble, err, sent)
	switch {
	case granted:
		t.turn.confirmed = sent
	case err == nil:
		t.turn.confirmed = time.Time{}
	}
	return granted
}

// lacksRights reports whether the denials have lasted, as with an earlier release's RBAC.
// An API server that is starting also denies everything, but only for a moment.
func (t *Turns) lacksRights(denial error) bool {
	if t.deniedSince.IsZero() {
		t.deniedSince = time.Now()
	}
	lasting := time.Since(t.deniedSince) > refusalPause
	if lasting && !t.toldOfRights {
		t.toldOfRights = true
		t.log.Warn("maxHeldNodes is not in force; the chart's RBAC has the rights that it needs", "error", denial)
	}
	return lasting
}

func (t *Turns) take(ctx context.Context, demand Demand) (limit int, granted bool, err error) {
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
	if t.held == "" && demand == Tainted {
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

func (t *Turns) claim(ctx context.Context, name string) (granted bool, err error) {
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
