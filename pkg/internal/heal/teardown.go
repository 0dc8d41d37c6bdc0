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

// teardown is the work on one stopped pod that kubelet cannot end. It lasts while the plan has it,
// and until its last change has been looked at: a survey during a clear can show neither the mount nor its absence.
type teardown struct {
	machine
	pod   *policy.Pod
	began time.Time // at about kubelet's first failure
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
	current := map[fault.PodUID]bool{}
	for _, w := range admitted {
		if w.Kind != policy.TearDown {
			continue
		}
		pod := w.Teardown.Pod
		current[pod.Key] = true
		t := h.work.teardowns[pod.Key]
		if t == nil {
			t = &teardown{machine: machine{subject: "teardown " + pod.String(), phase: idle}, began: h.pass.Now}
			h.work.teardowns[pod.Key] = t
		}
		t.pod = pod
		h.advanceTeardown(t, w.Teardown)
	}
	maps.DeleteFunc(h.work.teardowns, func(key fault.PodUID, t *teardown) bool { return !current[key] && h.lookedAfterChange(&t.machine) })
	maps.DeleteFunc(h.work.retriedBy, func(_ fault.PodUID, by time.Time) bool { return h.pass.Now.After(by) })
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
	h.changeMount(&t.machine, what, func() {
		h.work.retriedBy[plan.Pod.Key] = time.Now().Add(min(time.Since(t.began), kubeletsLongestPause) + retryMargin)
		h.Reporter.MountChanged(what, []*policy.Pod{plan.Pod})
	})
}

// firstLeftover prefers an outer mount to one inside it, which cannot be reached and goes along.
func firstLeftover(plan *policy.Teardown) fault.Leftover {
	order := []fault.LeftoverKind{fault.DeadMount, fault.EmptyTarget, fault.TargetPlug}
	return slices.MinFunc(plan.Leftovers, func(a, b fault.Leftover) int {
		return cmp.Or(slices.Index(order, a.Kind)-slices.Index(order, b.Kind), strings.Compare(a.Path, b.Path))
	})
}
