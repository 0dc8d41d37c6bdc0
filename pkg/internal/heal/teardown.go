package heal

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// teardown is the work on one stopped pod that kubelet cannot end. It is idle while the policy or the gate holds it back.
type teardown struct {
	machine
	pod *policy.Pod
	// missed is since when the plan has lacked it, or zero.
	missed time.Time
}

// obstructed reports whether kubelet has had its turn in vain.
func (t *teardown) obstructed() bool { return t.phase != idle && t.phase != unmounting }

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
	maps.DeleteFunc(h.work.teardowns, func(key fault.PodUID, t *teardown) bool { return p.plan.Teardowns[key] == nil && h.confirmEnd(t) })
	maps.DeleteFunc(h.work.helped, func(key fault.PodUID, _ bool) bool { return h.Pods.Get(key) == nil })
}

// confirmEnd takes a second survey to believe that nothing is left: one during an unmount can show neither the mount nor its absence.
func (h *Healer) confirmEnd(t *teardown) bool {
	if t.missed.IsZero() {
		t.missed = h.pass.Now
	}
	due := t.missed.Add(changePause)
	if t.obstructed() {
		return h.seenSince(due) && h.lookedAfterChange(&t.machine)
	}
	return !h.pass.Snapshot.Surveyed.Before(due) // any pod that stops can come this far, so no survey is asked for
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
	h.work.helped[plan.Pod.Key] = true
	h.changeMount(&t.machine, what, func() { h.Reporter.MountChanged(what, []*policy.Pod{plan.Pod}) })
}

// firstLeftover prefers an outer mount to one inside it, which cannot be reached and goes along.
func firstLeftover(plan *policy.Teardown) fault.Leftover {
	order := []fault.LeftoverKind{fault.DeadMount, fault.EmptyTarget, fault.TargetPlug}
	return slices.MinFunc(plan.Leftovers, func(a, b fault.Leftover) int {
		return cmp.Or(slices.Index(order, a.Kind)-slices.Index(order, b.Kind), strings.Compare(a.Path, b.Path))
	})
}
