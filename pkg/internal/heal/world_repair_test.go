package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// helperStep is one thing that the mount helper does. The world moves on between any two.
type helperStep string

const (
	sealStep          helperStep = "seal"
	unstageStep       helperStep = "unstage"
	detachStagingStep helperStep = "detach staging"
	stageStep         helperStep = "stage"
	detachTargetStep  helperStep = "detach target"
	publishStep       helperStep = "publish"
	coverStep         helperStep = "cover"
	unsealStep        helperStep = "unseal"
	swapStep          helperStep = "swap"
)

var (
	directSteps = []helperStep{sealStep, detachTargetStep, publishStep, coverStep, unsealStep, swapStep}
	stagedSteps = slices.Insert(slices.Clone(directSteps), 1, unstageStep, detachStagingStep, stageStep)
)

func (s helperStep) callsTheDriver() bool {
	return s == unstageStep || s == stageStep || s == publishStep
}

// accident is what can happen to a step.
type accident string

const (
	fails        accident = "fails"
	failsForNow  accident = "fails for now"
	hangs        accident = "hangs"
	doesNothing  accident = "says OK and does nothing" // only a driver does that
	helperKilled accident = "is the helper's last"
	agentKilled  accident = "is the agent's last"
)

var accidents = []accident{fails, failsForNow, hangs, doesNothing, helperKilled, agentKilled}

// helperTrouble strikes a share of the steps.
type helperTrouble struct {
	rate     float64
	only     helperStep
	accident accident // or a random one, if none
	once     bool
	// These two last.
	cannotRun, daemonsEndAtOnce bool
}

func (w *world) accidentAt(step helperStep) accident {
	trouble := w.helper
	if w.luck.Float64() >= trouble.rate || trouble.only != "" && trouble.only != step {
		return ""
	}
	what := cmp.Or(trouble.accident, accidents[w.luck.IntN(len(accidents))])
	if what == doesNothing && !step.callsTheDriver() {
		return ""
	}
	if trouble.once {
		w.helper = helperTrouble{}
	}
	w.repairs["step "+string(what)]++
	return what
}

// directory is what lies beneath a staging mount or a target.
type directory struct {
	sealed bool
	lock   *simHelper
	// emptied is when a remount has left the directory bare, for as long as it stays so.
	emptied time.Time
}

// simHelper is one process of hostmount's, and follows its order of steps. It has the world's lock except while it sleeps.
type simHelper struct {
	*simAgent
	ctx   context.Context
	ended bool

	// A remount's guard.
	volume  *simVolume
	guarded []guardedTarget
	had     map[*directory]*simConn // the dead mount of each path that may be bare, if it had one
}

type guardedTarget struct {
	pod *simPod
	*target
}

var (
	errKilled = errors.New("the mount helper gave no answer")
	errDown   = fmt.Errorf("the driver's plugin does not answer: %w", fault.ErrTryAgain)
)

func (h *simHelper) gone() bool { return h.ended || h.crashed }

func (a *simAgent) runHelper(ctx context.Context, job func(*simHelper) error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := &simHelper{simAgent: a, ctx: ctx, had: map[*directory]*simConn{}}
	err := job(h)
	if h.gone() {
		err = errKilled
	}
	h.ended = true
	return err
}

func (h *simHelper) sleep(ctx context.Context, period time.Duration) {
	h.mu.Unlock()
	defer h.mu.Lock()
	wake.Sleep(ctx, period)
}

// do takes a step. Only a call ends with the helper's context. A helper that hangs in any other step is killed.
func (h *simHelper) do(step helperStep, effect func() error) (err error) {
	if h.gone() {
		return errKilled
	}
	what, ctx, longest := h.accidentAt(step), context.Background(), 40*time.Millisecond
	if step.callsTheDriver() {
		ctx, longest = h.ctx, 1500*time.Millisecond
	}
	if what == hangs {
		if h.sleep(h.ctx, time.Hour); !step.callsTheDriver() {
			h.sleep(ctx, 2*time.Second)
			h.ended = true
		}
	}
	h.sleep(ctx, 1+time.Duration(h.luck.Int64N(int64(longest))))
	switch {
	case h.gone():
		return errKilled
	case ctx.Err() != nil:
		return fmt.Errorf("%s was not answered in time", step)
	case what == fails:
		return fmt.Errorf("%s has failed", step)
	case what == failsForNow, step.callsTheDriver() && h.driverDown:
		return errDown
	case what != doesNothing:
		err = effect()
	}
	if h.ended = what == helperKilled; what == agentKilled {
		h.crashed, h.doomed = true, true
	}
	h.lastStep = time.Now()
	h.publish()
	return err
}

func (h *simHelper) tryLock(d *directory) bool {
	if d.lock == nil || d.lock.gone() {
		d.lock = h
	}
	return d.lock == h
}

func (h *simHelper) awaitLock(d *directory) error {
	for !h.gone() && !h.tryLock(d) {
		if h.sleep(h.ctx, 20*time.Millisecond); h.ctx.Err() != nil {
			return fmt.Errorf("another helper is at work there: %w", fault.ErrTryAgain)
		}
	}
	return nil
}

func (a *simAgent) Remount(ctx context.Context, what fault.Remount) (fault.Remounted, error) {
	results := fault.Remounted{}
	err := a.runHelper(ctx, func(h *simHelper) error {
		h.volume = h.volumeOf(what.Volume.Handle)
		if h.checkRemount(what); h.driverDown {
			return errDown
		}
		h.guards = append(h.guards, h)
		defer h.finish()
		return h.remount(what, results)
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, t := range what.Targets {
		if err != nil || results[t.Pod] != "" {
			a.excuse(t.Pod)
		}
	}
	if errors.Is(err, errKilled) {
		results = nil
	}
	return results, err
}

func (h *simHelper) remount(what fault.Remount, results fault.Remounted) error {
	v := h.volume
	if v.staged {
		if err := h.awaitLock(&v.directory); err != nil {
			return err
		}
		if h.boundBare(v) {
			return errors.New("the bare staging directory is bound")
		}
	}
	publishes := map[fault.PodUID]bool{}
	for _, t := range slices.SortedFunc(slices.Values(what.Targets), func(a, b fault.Target) int { return cmp.Compare(a.Pod, b.Pod) }) {
		switch err := h.takeTarget(h.pod(string(t.Pod))); {
		case errors.Is(err, fault.ErrTryAgain):
			return err
		case err != nil:
			results[t.Pod] = err.Error()
		default:
			publishes[t.Pod] = t.Publish != nil
		}
	}
	if what.Stage != nil && len(publishes) > 0 {
		if err := h.stageAgain(); err != nil {
			return err
		}
	}
	began := time.Now()
	for _, g := range h.guarded {
		if !publishes[g.pod.Key] || time.Since(began) > 10*time.Second || h.ctx.Err() != nil {
			continue
		}
		switch err := h.publishAgain(g); {
		case errors.Is(err, fault.ErrTryAgain):
			return err
		case err != nil:
			results[g.pod.Key] = err.Error()
		default:
			results[g.pod.Key] = ""
		}
	}
	return nil
}

func (h *simHelper) takeTarget(p *simPod) error {
	unpublished := errors.New("the pod's folder has gone")
	if p == nil || p.targets[h.volume] == nil {
		return unpublished
	}
	t := p.targets[h.volume]
	if err := h.awaitLock(&t.directory); err != nil {
		return err
	}
	return h.do(sealStep, func() error {
		if p.targets[h.volume] != t {
			return unpublished
		}
		t.sealed, h.guarded = true, append(h.guarded, guardedTarget{p, t})
		return nil
	})
}

// detach leaves a live mount, and keeps a dead one to cover the path with.
func (h *simHelper) detach(d *directory, mount **simConn) {
	if (*mount).dead() {
		h.had[d], *mount, d.emptied = *mount, nil, time.Now()
	}
}

func (h *simHelper) stageAgain() error {
	v := h.volume
	if v.mount.live() {
		return nil
	}
	h.had[&v.directory] = v.mount
	unstage := func() error {
		if h.checkHeld(v); h.unstageFails || v.mount.dead() && v.has(unstageFailsOnDead) {
			return errors.New("NodeUnstageVolume has failed")
		}
		if v.remembered = false; !v.has(unstageLeavesDead) {
			h.detach(&v.directory, &v.mount)
		}
		return nil
	}
	unstaged := h.do(unstageStep, unstage)
	if errors.Is(unstaged, fault.ErrTryAgain) || h.ctx.Err() != nil {
		return cmp.Or(unstaged, h.ctx.Err())
	}
	if err := h.do(detachStagingStep, func() error {
		if v.mount.live() {
			return errors.New("the mount there is not dead")
		}
		h.checkHeld(v)
		h.detach(&v.directory, &v.mount)
		return nil
	}); err != nil {
		return err
	}
	if unstaged != nil {
		_ = h.do(unstageStep, unstage)
	}
	if err := h.do(stageStep, func() error {
		if h.checkHeld(v); v.sealed && v.has(unstageFailsOnDead) {
			return errors.New("NodeStageVolume cannot remove the directory")
		}
		if v.mount == nil && !v.remembered {
			v.mount, v.blamed, v.repaired = h.unprobedDaemon(), time.Time{}, time.Now()
			h.coverBareBinds(v, v.mount)
			h.repairs["stagings"]++
		}
		v.remembered = v.has(unstageFailsOnDead)
		return nil
	}); err != nil {
		return err
	}
	return checkMounted(v.mount)
}

func (h *simHelper) publishAgain(g guardedTarget) error {
	v := h.volume
	h.had[&g.directory] = g.conn
	if err := h.do(detachTargetStep, func() error { h.detach(&g.directory, &g.conn); return nil }); err != nil || g.conn.live() {
		return err
	}
	if err := h.do(publishStep, func() error {
		switch {
		case g.conn != nil:
		case v.staged:
			g.conn, g.bareBind = v.mount, v.mount == nil
		default:
			g.conn = h.unprobedDaemon()
		}
		h.repairs["publishings"]++
		h.stopLatecomers()
		return nil
	}); err != nil {
		return err
	}
	err := checkMounted(g.conn)
	if err == nil && h.helper.daemonsEndAtOnce {
		g.conn.kill()
		h.excuse(g.pod.Key)
		h.publish()
	}
	return err
}

func checkMounted(c *simConn) error {
	if !c.live() {
		return errors.New("the driver said OK, but there is no live mount")
	}
	return nil
}

// unprobedDaemon is one that the agents know to work only after the world's next step.
func (w *world) unprobedDaemon() *simConn {
	c := w.startDaemon()
	if !c.dead() {
		c.State, w.unprobed = fault.Unprobed, append(w.unprobed, c)
	}
	return c
}

func (w *world) boundBare(v *simVolume) bool {
	return slices.ContainsFunc(w.pods, func(p *simPod) bool { return p.targets[v] != nil && p.targets[v].bareBind })
}

// stopLatecomers turns each bind of the bare staging directory into a sealed, empty target.
func (h *simHelper) stopLatecomers() {
	v := h.volume
	for _, p := range h.pods {
		t := p.targets[v]
		if t == nil || !t.bareBind || t.conn != nil || h.gone() {
			continue
		}
		v.sealed, t.sealed, t.bareBind, t.emptied = true, true, false, time.Now()
		for _, d := range []*directory{&v.directory, &t.directory} {
			if _, known := h.had[d]; !known {
				h.had[d] = nil
			}
		}
		if g := (guardedTarget{p, t}); !slices.Contains(h.guarded, g) {
			h.guarded = append(h.guarded, g)
		}
		h.repairs["latecomers"]++
	}
}

func (h *simHelper) finish() {
	v := h.volume
	cover := func(d *directory, mount **simConn) {
		if dead, emptied := h.had[d]; emptied && *mount == nil {
			if *mount = dead; !dead.dead() {
				*mount = h.newPlug()
			}
		}
	}
	_ = h.do(coverStep, func() error { h.stopLatecomers(); cover(&v.directory, &v.mount); return nil })
	for _, g := range h.guarded {
		_ = h.do(coverStep, func() error { cover(&g.directory, &g.conn); return nil })
	}
	h.guards = slices.DeleteFunc(h.guards, func(other *simHelper) bool { return other == h })
	for _, g := range h.guarded {
		_ = h.do(unsealStep, func() error {
			if _, emptied := h.had[&g.directory]; emptied && g.conn == nil {
				return nil
			}
			return h.unseal(v, &g.directory)
		})
	}
	if v.sealed && v.mount != nil {
		_ = h.do(unsealStep, func() error { return h.unseal(v, &v.directory) })
	}
}

// unseal first gives each container that has the bare directory what is at its pod's target.
func (w *world) unseal(v *simVolume, d *directory) error {
	for _, p := range w.pods {
		if p.container != nil && p.onDirectory[v] == d {
			if p.targets[v].conn == nil {
				return errors.New("the directory stays immutable, since a container has it")
			}
			p.container[v] = p.targets[v].conn
			delete(p.onDirectory, v)
			p.letGo(v, d, nil)
		}
		if p.keeps(d) {
			return errors.New("the directory stays immutable, since a process is in it")
		}
	}
	d.sealed = false
	return nil
}

func (a *simAgent) Unseal(ctx context.Context) error {
	return a.runHelper(ctx, func(h *simHelper) (errs error) {
		if h.repairs["searches for seals"]++; h.helper.cannotRun {
			return errors.New("PID 1 does not have kubelet's directory")
		}
		finish := func(v *simVolume, d *directory, plug func()) {
			if !d.sealed {
				return
			}
			if !h.tryLock(d) {
				errs = errors.New("another helper is at work there")
				return
			}
			errs = errors.Join(errs, h.do(unsealStep, func() error {
				h.repairs["abandoned seals"]++
				plug()
				return h.unseal(v, d)
			}))
			if d.lock == h {
				d.lock = nil
			}
		}
		for _, v := range h.volumes {
			for _, p := range h.users(v) {
				if t := p.targets[v]; t != nil {
					finish(v, &t.directory, func() {
						if t.conn == nil && !t.bareBind && !t.plug {
							t.conn = h.newPlug()
						}
					})
				}
			}
			finish(v, &v.directory, func() { h.changeStaging(v, fault.MountChange{Action: fault.PlugStaging}) })
		}
		if errs != nil {
			return fmt.Errorf("%w: %w", errs, fault.ErrTryAgain)
		}
		return nil
	})
}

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
