package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func (a *simAgent) Remount(ctx context.Context, what fault.Remount) (fault.Remounted, error) {
	results := fault.Remounted{}
	err := a.runHelper(ctx, func(h *simHelper) error {
		h.volume = h.volumeOf(what.Volume.Handle)
		if h.checkRemount(what); h.driverDown {
			return errDown
		}
		for _, p := range h.users(h.volume) {
			p.unseen = a.informed[p.Key] == nil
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
	if errors.Is(err, errKilled) || err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w; %w", err, fault.ErrUnanswered)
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
		if err := h.stageAgain(what.AwaitedBy != ""); err != nil {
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
		if t.sealed && t.conn == nil {
			h.had[&t.directory] = nil // a killed helper has left it bare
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

func (h *simHelper) stageAgain(awaited bool) error {
	v := h.volume
	if v.mount.live() {
		return nil
	}
	h.had[&v.directory], v.sealed = v.mount, v.sealed || awaited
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
	if v.sealed && v.mount != nil && v.lock == h {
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
