package heal

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// teardown is the work on one stopped pod that kubelet cannot end. It is idle while the policy or the gate holds it back.
type teardown struct {
	machine
	pod   *policy.Pod
	acted bool // it has tried a clear or a plug
	// missed is since when the plan has lacked it, or zero.
	missed time.Time
}

// helping reports whether the pod may yet end by this work.
func (t *teardown) helping() bool { return t.acted || t.missed.IsZero() && t.phase != idle }

// over takes a second survey to believe that nothing is left: one during an unmount can show neither the mount nor its absence.
// A teardown that has acted stays for as long as it keeps its pod from being called stuck.
func (t *teardown) over(surveyed time.Time) bool {
	if t.change.running || t.acted && surveyed.Before(t.pod.Deadline.Add(helpedTeardownTime)) {
		return false
	}
	return surveyed.After(policy.Latest(t.missed, t.change.ended))
}

// teardownTime is how long each phase of a teardown gets.
var teardownTime = map[phase]time.Duration{
	unmounting: unmountTime,
	clearing:   clearTime,
	retrying:   unmountTime + retryMargin,
	plugging:   plugTime,
	plugged:    kubeletsLongestPause,
	unplugging: clearTime,
	failed:     teardownPause,
}

// teardownFacts is all that a teardown's next phase depends on.
type teardownFacts struct {
	// first is the kind of leftover to deal with first: dead mounts, then empty targets, then plugs.
	first fault.LeftoverKind
	// overdue is set if the phase has had its time, and the mounts have been looked at since.
	overdue bool
}

// next is the transition table of a teardown. Some drivers fail on a dead mount, some on none, and some on both.
func (f teardownFacts) next(now phase) phase {
	remedy := map[fault.LeftoverKind]phase{fault.DeadMount: clearing, fault.EmptyTarget: plugging, fault.TargetPlug: plugged}[f.first]
	switch {
	case now == idle:
		return unmounting
	case now == clearing && f.first != fault.DeadMount:
		return retrying
	case now == plugging && f.first != fault.EmptyTarget:
		return remedy
	case now == unplugging && f.first != fault.TargetPlug:
		return failed
	case !f.overdue:
		return now
	case now == unmounting && f.first == fault.EmptyTarget:
		return retrying
	case now == unmounting, now == retrying:
		return remedy
	case now == plugged:
		return unplugging
	case now == failed:
		return unmounting
	default:
		return failed
	}
}

func (h *Healer) advanceTeardowns(admitted []policy.Work) {
	p, mayAct := &h.pass, map[fault.PodUID]bool{}
	for _, w := range admitted {
		if w.Kind == policy.TearDown {
			mayAct[w.Teardown.Pod.Key] = true
		}
	}
	for key, plan := range p.plan.Teardowns {
		t := h.work.teardowns[key]
		if t == nil {
			t = &teardown{machine: machine{subject: "teardown " + plan.Pod.String(), phase: idle}}
			h.work.teardowns[key] = t
		}
		t.pod, t.missed = plan.Pod, time.Time{}
		if mayAct[key] {
			h.advanceTeardown(t, plan)
		} else if t.phase != idle {
			h.enter(&t.machine, idle)
		}
	}
	for key, t := range h.work.teardowns {
		switch {
		case p.plan.Teardowns[key] != nil:
		case t.missed.IsZero():
			t.missed = p.Now
		case t.over(p.Snapshot.Surveyed):
			delete(h.work.teardowns, key)
		}
	}
}

func (h *Healer) advanceTeardown(t *teardown, plan *policy.Teardown) {
	first := firstLeftover(plan)
	h.advance(&t.machine, func() phase {
		due := t.entered.Add(teardownTime[t.phase])
		return teardownFacts{first.Kind, t.phase != idle && h.containersSeenSince(due)}.next(t.phase)
	}, func(phase) {})
	var what fault.MountChange
	switch t.phase {
	case clearing, unplugging:
		what = fault.MountChange{Action: fault.Clear, Path: first.Path, Device: first.Device}
	case plugging:
		what = fault.MountChange{Action: fault.PlugTarget, Path: first.Path}
	default:
		return
	}
	t.acted = true
	h.changeMount(&t.machine, what, func() { h.Reporter.MountChanged(what, []*policy.Pod{plan.Pod}) })
}

// firstLeftover prefers an outer mount to one inside it, which cannot be reached and goes along.
func firstLeftover(plan *policy.Teardown) fault.Leftover {
	order := []fault.LeftoverKind{fault.DeadMount, fault.EmptyTarget, fault.TargetPlug}
	return slices.MinFunc(plan.Leftovers, func(a, b fault.Leftover) int {
		return cmp.Or(slices.Index(order, a.Kind)-slices.Index(order, b.Kind), strings.Compare(a.Path, b.Path))
	})
}
