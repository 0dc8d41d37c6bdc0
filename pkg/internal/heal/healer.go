// Package heal carries out the policy's plan. A loop plans and starts jobs, and each job is a function that blocks until its
// work is done: replace, restage, tearDown, repair, restart, unblock and abort. Every write to a pod or a mount, but the guard's, is in one of those.
package heal

import (
	"context"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/incident"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Healer plans anew whenever anything changes, and starts the plan's jobs that are not running.
type Healer struct {
	*board
	charged chan Charge
	// acting is false while another agent has the node, and until this one has taken that agent's work over.
	acting  bool
	running map[jobKey]bool
	jobs    sync.WaitGroup
	polls   polls
	// uninstalling pauses an agent that is stopping and will have no successor.
	uninstalling  bool
	toldTaint     toldTaint
	resumeSurveys func() // is set during a burst
}

// New returns a healer, which does nothing until Run or Explain is called.
func New(opts Options) *Healer {
	return &Healer{charged: make(chan Charge, 1), running: map[jobKey]bool{}, board: &board{
		Options: opts, incidents: incident.NewTracker(opts.Reporter, opts.WholeNode), rounds: policy.Rounds{},
		staged: map[fault.Volume]*stagedRecord{}, bared: map[fault.Volume]time.Time{}, obstacles: map[*obstacle]bool{},
		planned: make(chan struct{}), replan: wake.New(), lookups: lookups{contents: cache[fault.PodUID, fault.Search, fault.Contents]{refresh: slowPoll}},
		helpers: make(chan struct{}, maxHelpers), repairs: make(chan struct{}, maxRepairs), changes: make(chan struct{}, maxChanges),
		removals: make(chan struct{}, opts.Parallel), gateWrites: make(chan struct{}, opts.Parallel),
		scene: &incident.Scene{
			Situation: policy.Situation{
				Config: opts.Config.Current(), Snapshot: &fault.Snapshot{}, Pods: opts.Pods, Removals: map[fault.PodUID]*policy.Removal{},
				Repairs: map[fault.PodUID]policy.RepairProgress{}, Remounting: map[fault.Volume]bool{}, StagedAgain: map[fault.Volume]time.Time{},
			},
			Agenda: wake.NewAgenda(time.Now(), time.Time{}), Helped: map[fault.PodUID]error{},
		},
	}}
}

// TakeCharge lets the healer act. Until then it only plans. It may be called once, from any goroutine.
func (h *Healer) TakeCharge(charge Charge) { h.charged <- charge }

// Run heals until ctx ends. It then hands its work over, or ends it, so all else must be kept running until it returns.
func (h *Healer) Run(ctx context.Context) {
	h.mu.Lock()
	defer h.mu.Unlock()
	requests, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	jobs, endJobs := context.WithCancelCause(requests)
	h.requests = requests

	h.loop(ctx, jobs, func() bool { return false })

	h.windDownIfUninstalled(jobs)
	endJobs(errShutdown)
	defer time.AfterFunc(drainTime, abandon).Stop()
	h.unlocked(h.jobs.Wait)
	h.leave()
}

// loop makes passes until ctx ends, or until finished holds after one.
func (h *Healer) loop(ctx, jobs context.Context, finished func() bool) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for h.awaitChange(ctx, jobs, timer.C); ctx.Err() == nil; h.awaitChange(ctx, jobs, timer.C) {
		// Half a list of pods could hide a user of a staged volume.
		if !h.Pods.Synced() || h.Faults.Snapshot().Surveyed.IsZero() {
			h.orderGuardBeforeSync()
			timer.Reset(syncPoll)
			continue
		}
		h.pass(jobs)
		if finished() {
			return
		}
		if timer.Stop(); !h.scene.Next.IsZero() {
			timer.Reset(time.Until(h.scene.Next))
		}
		h.giveWayToBurst(ctx)
	}
}

// giveWayToBurst leaves the processor to a burst of deletions, which would otherwise get a pass for each answer and a survey besides.
func (h *Healer) giveWayToBurst(ctx context.Context) {
	switch {
	case h.isInBurst() && h.resumeSurveys == nil:
		h.resumeSurveys = h.Faults.Yield()
	case !h.isInBurst() && h.resumeSurveys != nil:
		h.resumeSurveys()
		h.resumeSurveys = nil
	}
	lastPass := time.Since(h.scene.Now)
	for next := time.Now().Add(min(max(burstPause, burstShare*lastPass), longestBurstPause)); h.isInBurst() && time.Now().Before(next) && ctx.Err() == nil; {
		h.sleep(ctx, burstPoll)
	}
}

func (h *Healer) awaitChange(ctx, jobs context.Context, due <-chan time.Time) {
	var charge *Charge
	h.unlocked(func() {
		select {
		case <-ctx.Done():
		case <-h.Faults.Changed():
		case <-h.Pods.Changed():
		case <-h.Config.Changed():
			h.Faults.Resurvey() // a supply depends on its driver's profile
		case <-h.Holder.Changed():
		case <-h.replan:
		case <-due:
		case given := <-h.charged:
			charge = &given
		}
	})
	if charge != nil {
		h.succeed(jobs, *charge)
	}
}

// pass plans and acts once. The jobs start first, and the telling follows.
func (h *Healer) pass(jobs context.Context) {
	h.makePlan()
	h.lookups.fetch(jobs, h)
	if h.acting {
		h.remember()
		h.startJobs(jobs)
		h.incidents.Tell(h.scene)
		h.followUp()
		h.tellTaint()
		h.askQuestions()
	}
	h.orderGuard()
	h.scheduleLooks()
	for o := range h.obstacles {
		if err := o.find(); err != nil {
			o.end(err)
		}
	}
	close(h.planned)
	h.planned = make(chan struct{})
}

func (h *Healer) makePlan() {
	scene, now := *h.scene, time.Now()
	s := &scene.Situation
	s.Now, s.Config, s.Snapshot, s.Uninstalling = now, h.Config.Current(), h.Faults.Snapshot(), h.uninstalling
	s.Claims, s.Jobs, s.Mounters = h.lookups.claims.answers, h.lookups.jobs.answers, s.Mounters.Update(h.Pods.All(), now)
	s.Contents, h.taint = h.lookups.contents.answers, h.Holder.Status()
	s.Progress, s.Departed = h.progress(s.Snapshot), h.departed(s.Snapshot)
	if h.acting {
		s.Gate = &policy.Gate{
			Rounds: h.rounds, Trials: h.lookups.trials.answers, Budget: h.taint.Budget,
			Untainted: h.taint.Untainted, Node: h.taint.Trouble, Pods: h.Pods.Trouble(),
		}
	}
	scene.Agenda, scene.Plan, scene.Tainted = wake.NewAgenda(now, s.Snapshot.Surveyed), s.Plan(), h.taint.On()
	h.scene = &scene
}

// startJobs is the one way to a deletion, a taint, a change of mounts, a signal or, but for a drill, an abort.
func (h *Healer) startJobs(ctx context.Context) {
	h.work = map[jobKey]policy.Work{}
	start := func(key jobKey, w policy.Work, job func(context.Context, jobKey)) {
		h.work[key] = w
		h.start(ctx, key, job)
	}
	for _, w := range h.scene.Plan.Work {
		switch w.Kind {
		case policy.Replace:
			for i, c := range w.Cases {
				start(jobKey{kind: w.Kind, pod: c.Pod.Key}, policy.Work{Cases: w.Cases[i : i+1]}, h.replace)
			}
		case policy.Restage:
			for _, v := range w.Volumes {
				start(jobKey{kind: w.Kind, volume: v.Volume}, w, h.restage)
			}
		case policy.TearDown:
			start(jobKey{kind: w.Kind, pod: w.Teardown.Pod.Key}, w, h.tearDown)
		case policy.Remount, policy.Reattach:
			start(jobKey{kind: w.Kind, volume: w.Repair.Volume}, w, h.repair)
		case policy.Restart:
			start(jobKey{kind: w.Kind, pod: w.Cases[0].Pod.Key}, w, h.restart)
		case policy.Unblock:
			start(jobKey{kind: w.Kind, path: w.Change.Path}, w, h.unblock)
		case policy.Abort:
			start(jobKey{kind: w.Kind, connection: w.Hang.ID}, w, h.abort)
		}
	}
	for volume := range h.bared {
		if h.scene.Paused() && h.scene.Snapshot.Stagings[volume].Supply == fault.Bare && !h.isAtWorkOn(volume) {
			start(jobKey{kind: plugKind, volume: volume}, policy.Work{}, h.plugWhilePaused)
		}
	}
	for _, pod := range h.Pods.All() {
		if h.readinessFor(pod) != pod.Readiness {
			start(jobKey{kind: gateKind, pod: pod.Key}, policy.Work{}, h.setGate)
		}
	}
}

// The kinds of job that need no plan.
const (
	plugKind policy.WorkKind = "plug"
	gateKind policy.WorkKind = "readiness gate"
)

func (h *Healer) start(ctx context.Context, key jobKey, job func(context.Context, jobKey)) {
	if h.running[key] {
		return
	}
	h.running[key] = true
	h.spawn(func() {
		defer delete(h.running, key)
		job(ctx, key)
	})
}

// spawn runs a function that has the lock, as a job does, and plans again afterwards.
func (h *Healer) spawn(run func()) {
	h.jobs.Go(func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		defer h.replan.Raise()
		run()
	})
}

func (h *Healer) isAtWorkOn(volume fault.Volume) bool {
	return h.running[jobKey{kind: policy.Restage, volume: volume}] || h.running[jobKey{kind: policy.Remount, volume: volume}]
}
