// Package heal carries out the policy's plan: one gate, one state machine, and
// the follow-up of each pod to its outcome. Every write to a pod or a mount passes through it.
package heal

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Faults is the kernel side of the agent. None of its methods may block.
type Faults interface {
	Snapshot() *fault.Snapshot
	Changed() <-chan struct{}
	Resurvey()
	Recheck()
	FindStagings(of func(fault.Volume) bool, seen time.Time)
	Ask(fault.Questions)
}

// Connections ends a connection, if it is still hung.
type Connections interface {
	Abort(ctx context.Context, id uint64) error
}

// Mounts changes the host's mounts, and reports whether there was anything to change.
type Mounts interface {
	Change(context.Context, fault.MountChange) (bool, error)
}

// Pods knows the node's pods. None of its methods may block.
type Pods interface {
	policy.Pods
	Synced() bool
	Trouble() policy.Trouble
	Changed() <-chan struct{}
}

// Options is what a Healer works with.
type Options struct {
	Faults      Faults
	Mounts      Mounts
	Repairs     Repairs
	Connections Connections
	Pods        Pods
	Config      *config.Source
	Client      rest.Interface
	Holder      *hold.Holder
	Turns       *hold.Turns
	Reporter    *report.Reporter
	Log         *slog.Logger
	Node        string
	// Parallel is how many deletions may be under way at once.
	Parallel int
	// WholeNode is set if Pods knows every pod of the node, the healthy ones too. Following a deletion up needs that.
	WholeNode bool
	// Self is the agent's own pod, if it runs in one.
	Self fault.PodUID
}

// Healer plans anew from the current state whenever anything changes. One
// goroutine owns all of its fields and never waits for a request.
type Healer struct {
	Options
	requests requests
	lookups  lookups
	work     work
	cases    cases
	polls    polls
	pass     pass
	asked    chan chan<- []report.Finding
}

// work is what the state machine remembers from one pass to the next.
type work struct {
	restages     map[fault.Volume]*restage
	teardowns    map[fault.PodUID]*teardown
	removals     map[fault.PodUID]*removal
	aborts       map[uint64]*abort
	remounts     map[fault.Volume]*remount
	repairs      map[fault.PodUID]*repair
	gates        map[fault.PodUID]*readiness
	lateUnstages map[fault.Volume]*lateUnstage
	// helped has the pods for which a teardown has tried a clear or a plug.
	helped  map[fault.PodUID]bool
	seals   seals
	breaker breaker
	turn    turnRecord
	// stopping is set once the agent is being uninstalled.
	stopping bool
}

// pass is one round of planning and acting.
type pass struct {
	policy.Situation
	plan  policy.Plan
	taint hold.Status
	turn  hold.Turn
	// wantsTurn is set if work has come as far as the cluster's limit in the gate.
	wantsTurn bool
	// holdups says why pods that the plan would delete are not being deleted.
	holdups map[fault.PodUID]policy.Verdict
	wake    time.Time
}

// New returns a healer, which does nothing until Run or Explain is called.
func New(opts Options) *Healer {
	return &Healer{
		Options:  opts,
		asked:    make(chan chan<- []report.Finding),
		requests: requests{results: make(chan func(), opts.Parallel)},
		work: work{
			restages: map[fault.Volume]*restage{}, teardowns: map[fault.PodUID]*teardown{}, removals: map[fault.PodUID]*removal{},
			aborts: map[uint64]*abort{}, remounts: map[fault.Volume]*remount{}, repairs: map[fault.PodUID]*repair{}, breaker: breaker{},
			lateUnstages: map[fault.Volume]*lateUnstage{}, helped: map[fault.PodUID]bool{},
		},
		cases: cases{incidents: map[fault.PodUID]*incident{}, counted: map[uint64]bool{}, unhealthy: map[fault.PodUID]time.Time{}},
	}
}

// Run heals until ctx ends. It then hands a hold over, or ends it, so
// the faults, the pods and the holder must be kept running until it returns.
func (h *Healer) Run(ctx context.Context) {
	requests, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	h.requests.ctx = requests
	h.loop(ctx, func() bool { return false })
	h.handOver(requests)
	defer time.AfterFunc(drainTime, cancel).Stop()
	h.requests.finish()
}

// loop makes passes until ctx ends, or until finished holds after one.
func (h *Healer) loop(ctx context.Context, finished func() bool) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
		case <-h.Faults.Changed():
		case <-h.Pods.Changed():
		case <-h.Config.Changed():
			h.Faults.Resurvey() // a supply depends on its driver's profile
		case <-h.Holder.Changed():
		case <-h.Turns.Changed():
		case <-timer.C:
		case answer := <-h.asked:
			answer <- h.findings()
			continue
		case result := <-h.requests.results:
			h.requests.take(result)
		}
		if ctx.Err() != nil {
			return
		}
		for len(h.requests.results) > 0 {
			h.requests.take(<-h.requests.results)
		}
		// Half a list of pods could hide a user of a staged volume.
		if !h.Pods.Synced() || h.Faults.Snapshot().Surveyed.IsZero() {
			timer.Reset(syncPoll)
			continue
		}
		h.makePlan()
		h.act()
		if finished() {
			return
		}
		timer.Stop()
		if !h.pass.wake.IsZero() {
			timer.Reset(time.Until(h.pass.wake))
		}
		if h.requests.removing > h.Parallel/2 {
			time.Sleep(burstPause)
		}
	}
}

// makePlan begins a pass. It sends the look-ups that the plan lacks, and no write.
func (h *Healer) makePlan() {
	last, now, cfg, taint := &h.pass, time.Now(), h.Config.Current(), h.Holder.Status()
	situation := policy.Situation{
		Now: now, Config: cfg, Snapshot: h.withRetained(h.Faults.Snapshot(), cfg, taint), Pods: h.Pods,
		Claims: h.lookups.claims.answers, Jobs: h.lookups.jobs.answers,
		Removed:  func(pod fault.PodUID) bool { return h.work.removals[pod] != nil },
		Mounters: last.Mounters.Update(h.Pods.All(), now),
	}
	if h.WholeNode {
		situation.Departed = h.departed(situation)
	}
	h.pass = pass{Situation: situation, taint: taint, holdups: map[fault.PodUID]policy.Verdict{}}
	h.followForeignTaint()
	h.pass.Progress = h.progress()
	h.pass.Repairs, h.pass.Remounting = h.repairProgress()
	h.pass.plan = h.pass.Plan()
	h.lookUp()
}

// departed keeps what was known of pods that have been deleted by force, for as long as they leave something behind.
func (h *Healer) departed(next policy.Situation) map[fault.PodUID]*policy.Pod {
	departed := map[fault.PodUID]*policy.Pod{}
	for _, leftover := range next.Snapshot.Leftovers {
		key := leftover.Pod
		switch {
		case next.Pods.Get(key) != nil:
		case h.pass.plan.Cases[key] != nil:
			departed[key] = h.pass.plan.Cases[key].Pod
		case h.work.teardowns[key] != nil:
			departed[key] = h.work.teardowns[key].pod
		}
	}
	return departed
}

// act carries the plan out. Deletions start first, and the telling follows.
func (h *Healer) act() {
	h.pass.turn = h.Turns.Turn()
	h.repeatTrialsAfterWait()
	admitted := h.admit()
	h.advanceRestages(admitted)
	h.advanceRemounts(admitted)
	h.plugAfterLateUnstages()
	h.steerTaint()
	h.removePods(admitted)
	h.reattachPods(admitted)
	h.noteHoldups()
	h.dropDoubts()
	h.advanceTeardowns(admitted)
	h.abortConnections(admitted)
	h.liftSeals()
	h.tell()
	h.followUp()
	h.keepGates()
	h.awaitChanges()
	h.askQuestions()
}

// verdictOn returns the plan's verdict, unless the gate or the API server holds the deletion up.
func (p *pass) verdictOn(c *policy.Case) policy.Verdict {
	if holdup, held := p.holdups[c.Pod.Key]; held {
		return holdup
	}
	return c.Verdict
}

// Explain says what a newly started agent would do with each pod, and writes nothing. The pods must be synced.
func (h *Healer) Explain(ctx context.Context) []policy.Case {
	h.requests.ctx = ctx
	for h.makePlan(); h.requests.inFlight > 0 && ctx.Err() == nil; h.makePlan() {
		h.requests.finish()
	}
	h.requests.finish()
	for _, w := range h.pass.plan.Work {
		if h.paused() {
			h.pass.holdUp(w, h.pauseVerdict(w.Kind))
		}
	}
	var all []policy.Case
	for _, c := range h.pass.plan.Cases {
		explained := *c
		explained.Verdict = h.pass.verdictOn(c)
		all = append(all, explained)
	}
	return all
}
