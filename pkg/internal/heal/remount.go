package heal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// remount is one attempt to have a driver mount a volume again.
type remount struct {
	machine
	plan *policy.Repair // as last admitted
	// requests has Secrets. It is dropped as soon as the helper has it.
	requests fault.Remount
	// step is the look-ups or the helper, whichever the phase waits for.
	step struct {
		running bool
		cancel  context.CancelFunc
		ended   time.Time
		err     error
	}
	taintAsked time.Time // zero if the node is not held for it
	released   bool      // another agent has taken the taint off since the driver was called
	staging    string
	results    fault.Remounted
}

// hasCalled reports whether the driver may have been called. Until then, the plan can drop the remount.
func (m *remount) hasCalled() bool {
	return m.phase != idle && m.phase != reading && m.phase != tainting
}

// remountNeedsTaint gives way to another agent, which ends any hold once the staging mount is live.
// The two would otherwise write the Node in turns for as long as the helper runs.
func (h *Healer) remountNeedsTaint(m *remount) bool {
	_, broken := h.pass.Snapshot.Stagings[m.plan.Volume]
	return !m.taintAsked.IsZero() && (broken || !m.released)
}

// remountFacts is all that a remount's next phase depends on.
type remountFacts struct {
	admitted bool
	waiting  bool // the look-ups or the helper are under way
	failed   bool
	// untainted is set if the node must be held, and the taint has not been read back.
	untainted bool
	// mayBeBare is set if a helper that was to stage the volume has failed, and nothing has been plugged since.
	mayBeBare bool
	overdue   bool
}

// next is the transition table of a remount.
func (f remountFacts) next(now phase) phase {
	switch {
	case now == calling && !f.waiting && f.mayBeBare:
		return plugging
	case now == calling && !f.waiting, now == plugging && (!f.mayBeBare || f.overdue):
		return checking
	case now == calling, now == plugging, now == checking, now == halted:
		return now
	case !f.admitted:
		return halted
	case now == idle:
		return reading
	case f.waiting:
		return now
	case f.failed, now == tainting && f.untainted && f.overdue:
		return checking
	case f.untainted:
		return tainting
	default:
		return calling
	}
}

func (h *Healer) advanceRemounts(admitted []policy.Work) {
	plans := map[fault.Volume]*policy.Repair{}
	for _, w := range admitted {
		if w.Kind != policy.Remount {
			continue
		}
		volume := w.Repair.Volume
		plans[volume] = w.Repair
		if h.work.remounts[volume] == nil && len(h.work.remounts) < maxHelpers {
			h.work.remounts[volume] = &remount{machine: machine{subject: "remount " + volume.Handle, phase: idle}, plan: w.Repair}
		}
	}
	for volume, m := range h.work.remounts {
		// The look-ups were made for one kind of remount.
		plan := plans[volume]
		mayGoOn := plan != nil && plan.Stages == m.plan.Stages
		if mayGoOn && !m.hasCalled() {
			m.plan = plan
		}
		m.released = m.released || m.hasCalled() && !h.pass.taint.On()
		h.advance(&m.machine, func() phase { return h.remountFacts(m, mayGoOn).next(m.phase) }, func(from phase) { h.remountEntered(m, from) })
		switch {
		case m.phase == halted:
			delete(h.work.remounts, volume)
			h.pass.soon()
		case m.phase == calling && h.paused():
			m.step.cancel()
		case m.phase == plugging:
			h.plugAfterRemount(&m.machine, m)
		}
	}
}

func (h *Healer) plugAfterRemount(work *machine, after *remount) {
	what := fault.MountChange{Action: fault.PlugStaging, Path: after.staging}
	h.changeMount(work, what, func() { h.Reporter.MountChanged(what, podsOf(after.plan.Users)) })
}

func podsOf(users []policy.RepairUser) (all []*policy.Pod) {
	for _, user := range users {
		all = append(all, user.Pod)
	}
	return all
}

func (h *Healer) remountFacts(m *remount, admitted bool) remountFacts {
	p := &h.pass
	f := remountFacts{admitted: admitted, waiting: m.step.running, failed: m.step.err != nil}
	f.untainted = m.plan.Taints && (m.taintAsked.IsZero() || !p.taint.Covers(m.plan.Volume, m.taintAsked, p.Now))
	f.mayBeBare = m.plan.Stages && f.failed && (m.change.ended.IsZero() || m.change.err != nil)
	switch m.phase {
	case tainting:
		f.overdue = p.passed(m.entered.Add(taintTime))
	case plugging:
		f.overdue = p.passed(m.entered.Add(clearTime))
	}
	return f
}

func (h *Healer) remountEntered(m *remount, from phase) {
	switch m.phase {
	case reading:
		var requests fault.Remount
		plan := m.plan
		h.startStep(m, requestTimeout, func(ctx context.Context) (err error) {
			requests, err = pods.Requests(ctx, h.Client, h.Node, plan)
			return err
		}, func() { m.requests = requests })
	case tainting:
		m.taintAsked = h.pass.Now
	case calling:
		h.call(m)
	case plugging:
		if errors.Is(m.step.err, fault.ErrUnanswered) {
			h.work.lateUnstages[m.plan.Volume] = &lateUnstage{machine: machine{subject: "late unstage of " + m.plan.Volume.Handle, phase: idle}, remount: m}
		}
	case checking:
		h.pass.soon() // its result is taken before the next plan
		m.requests = fault.Remount{}
		if from == tainting {
			m.step.err = fmt.Errorf("the node could not be tainted within %v %s", taintTime, h.pass.taint.Trouble.Error)
		}
	}
}

func (h *Healer) startStep(m *remount, timeout time.Duration, do func(context.Context) error, done func()) {
	m.step.running = true
	m.step.cancel = h.requests.startWithin(timeout, do, func(err error) {
		m.step.running, m.step.ended, m.step.err = false, time.Now(), err
		done()
	})
}

// call leaves out the pods that the plan has dropped since the look-ups. Those that it has added get the next remount.
func (h *Healer) call(m *remount) {
	requests, volume := m.requests, m.plan.Volume
	requests.Targets = slices.DeleteFunc(requests.Targets, func(t fault.Target) bool {
		return !slices.ContainsFunc(m.plan.Users, func(user policy.RepairUser) bool { return user.Pod.Key == t.Pod })
	})
	requests.Endpoint, requests.AwaitedBy = h.pass.Snapshot.Drivers[volume.Driver].Endpoint, m.plan.AwaitedBy
	m.requests, m.staging = fault.Remount{}, h.pass.Snapshot.Stagings[volume].Path
	if m.plan.Taints {
		h.Reporter.Held()
	}
	var results fault.Remounted
	h.startStep(m, remountTime, func(ctx context.Context) (err error) {
		if len(requests.Targets) == 0 {
			return fmt.Errorf("the API server no longer has the volume's pods as the agent knows them: %w", fault.ErrTryAgain)
		}
		results, err = h.Repairs.Remount(ctx, requests)
		return err
	}, func() { m.results, h.work.seals.mayBeLeft = results, true })
}

// concludeRemounts hands the result of each remount that the snapshot shows to its pods.
func (h *Healer) concludeRemounts() {
	for volume, m := range h.work.remounts {
		if m.phase != checking || !h.seenSince(lookAgainAt(policy.Latest(m.step.ended, m.change.ended), m.step.err)) {
			continue
		}
		h.enter(&m.machine, done)
		delete(h.work.remounts, volume)
		for _, user := range m.plan.Users {
			h.concludeRemount(m, user)
		}
	}
}

var errShortLived = errors.New("each new daemon has ended before its mount could be swapped in")

func (h *Healer) concludeRemount(m *remount, user policy.RepairUser) {
	r, now := h.repairOf(user.Pod.Key), h.pass.Now
	failure, tried := m.results[user.Pod.Key]
	switch {
	case failure == "" && tried:
		r.countRound(m.plan.Volume, user, now)
		r.doubt(user.Broken, now)
		if r.unswapped[m.plan.Volume] > promptRounds {
			h.stepFailed(r, user, policy.Remount, errShortLived)
			return
		}
		// The remount of another of its volumes may just have failed.
		if r.Stage != policy.RepairFailed || !now.Before(r.RetryAt) {
			r.Stage, r.Since = policy.Remounted, now
		}
		h.Reporter.RepairStep(policy.Remount)
	case failure == "" && m.step.err == nil && user.Replaced:
		r.countRound(m.plan.Volume, user, now)
		h.Reporter.RepairStep(policy.Remount)
	case h.paused():
	case h.mendedMeanwhile(user):
		// Its daemon may still not last, and a process may still keep the old mount.
		r.countRound(m.plan.Volume, user, now)
		r.doubt(user.Broken, now)
	case tried:
		h.stepFailed(r, user, policy.Remount, errors.New(failure))
	case m.step.err != nil:
		h.stepFailed(r, user, policy.Remount, m.step.err)
	}
}

// mendedMeanwhile reports whether a pod works although its remount has failed, as after another agent's repair.
// That failure is no news, and must not keep the next death from being repaired.
func (h *Healer) mendedMeanwhile(user policy.RepairUser) bool {
	broken := slices.ContainsFunc(h.pass.Snapshot.Faults, func(f fault.Fault) bool { return f.Pod == user.Pod.Key })
	return !broken && slices.ContainsFunc(h.liveUses()[user.Pod.Key], func(use fault.Use) bool { return use.IsTargetOf(user.Name) })
}

// countRound is for a remount that has worked. It backs off the next one if the daemons do not last.
func (r *repair) countRound(volume fault.Volume, user policy.RepairUser, now time.Time) {
	if user.Broken[0].Noticed.Sub(r.lastRemount) > stableTime {
		r.rounds, r.unswapped = 0, nil
	}
	// One death that takes several of a pod's volumes is one round.
	if r.Stage != policy.Remounted || r.unswapped[volume] > 0 {
		r.rounds++
	}
	if r.unswapped == nil {
		r.unswapped = map[fault.Volume]int{}
	}
	r.unswapped[volume]++
	r.lastRemount, r.passingSince = now, time.Time{}
	if r.rounds >= promptRemounts {
		r.BackOffUntil = now.Add(wake.Doubled(firstRemountPause, lastRemountPause, r.rounds-promptRemounts))
	}
}
