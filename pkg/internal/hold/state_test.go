package hold

import (
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var volume, other = fault.Volume{Handle: "volume"}, fault.Volume{Handle: "other"}

func at(seconds int64) time.Time { return time.Unix(1000+seconds, 0) }

func newState() *state { return &state{own: map[taint]time.Time{}} }

func (s *state) read(t taint, second int64) { s.observe(t, at(second), at(second)) }

func (s *state) need(began int64) {
	s.wish = wish{Need: Need{Volumes: []fault.Volume{volume}, Began: at(began), Until: at(60), Looked: at(began)}}
}

// write sends what the state asks for, and reads it back.
func (s *state) write(second int64) taint {
	t := s.next(at(second))
	s.sending(t, at(second))
	s.read(t, second)
	return t
}

func TestTheDeadlineOfAValue(t *testing.T) {
	longest := at(0).Add(policy.MaxHold)
	for value, want := range map[string]time.Time{
		"1060": at(60), "1060.ab12.cd34": at(60), "900": at(-100),
		"": longest, "soon": longest, "-5": longest, "99999": longest, "99999999999999999999": longest,
	} {
		if got := (taint{true, value}).deadline(at(0)); !got.Equal(want) {
			t.Errorf("%q gave %v, want %v", value, got, want)
		}
	}
}

func FuzzValue(f *testing.F) {
	f.Add("1060.ab12")
	f.Fuzz(func(t *testing.T, value string) {
		s := newState()
		s.read(taint{true, value}, 0)
		s.need(1)
		next := s.next(at(1))
		if next.value == value || len(validation.IsValidLabelValue(next.value)) > 0 || next.deadline(at(1)).After(at(1).Add(2*policy.MaxHold)) {
			t.Errorf("after %q comes %q", value, next.value)
		}
	})
}

func TestAValueNamesItsVolumesIfThereIsRoom(t *testing.T) {
	for count, named := range map[int]bool{1: true, maxTags: true, maxTags + 1: false} {
		tags := []string{tagOf(volume)}
		for i := 1; i < count; i++ {
			tags = append(tags, tagOf(fault.Volume{Handle: fmt.Sprint(i)}))
		}
		f := Foreign{taint: newTaint(time.Unix(9999999999, 0), tags)}
		if f.Names(volume) != named || !f.MayBeFor(volume) || f.MayBeFor(other) == named || len(validation.IsValidLabelValue(f.taint.value)) > 0 {
			t.Errorf("%d volumes gave %q", count, f.taint.value)
		}
	}
}

func TestTheTaintCoversWorkOnlyOnceANewValueHasBeenReadBack(t *testing.T) {
	s := newState()
	theirs := newTaint(at(100), []string{tagOf(other)})
	s.read(theirs, 0)
	s.need(1)
	s.read(theirs, 2)
	if s.status.Covers(volume, at(1), at(2)) {
		t.Error("a value from before the work covers it, though its writer may be taking it off")
	}
	ours := Foreign{taint: s.write(2)}
	if !s.status.Covers(volume, at(1), at(3)) || s.next(at(3)) != ours.taint {
		t.Errorf("%q does not cover the work, or is written again", ours.taint.value)
	}
	if s.status.Deadline.Before(at(100)) || !ours.Names(volume) || !ours.Names(other) {
		t.Errorf("%q takes something from the other agent's hold", ours.taint.value)
	}
	if s.status.Covers(volume, at(1), at(2).Add(staleAfter+time.Second)) {
		t.Error("an old reading covers the work")
	}
}

func TestEachOfTwoAgentsWritesAValueOfItsOwn(t *testing.T) {
	s := newState()
	s.need(0)
	s.read(taint{}, 1)
	theirs := newTaint(at(100), []string{tagOf(volume)})
	if s.read(theirs, 2); s.status.Covers(volume, at(0), at(2)) || s.next(at(2)) == theirs {
		t.Error("the work goes on under a value whose writer does not know of it, and may take it off")
	}
	s.write(3)
	theirs = newTaint(at(102), []string{tagOf(volume)})
	if s.read(theirs, 4); !s.status.Covers(volume, at(0), at(4)) || s.next(at(4)) != theirs {
		t.Error("the agents would take turns to write for ever")
	}
}

func TestALostTaintIsPutBackAfterAnotherLook(t *testing.T) {
	s := newState()
	s.need(0)
	s.read(taint{}, 0)
	s.write(0)
	if s.read(taint{}, 5); s.next(at(5)).on || s.status.Covers(volume, at(0), at(5)) {
		t.Error("the taint is put back at once, or still counts as on")
	}
	if s.wish.Looked = at(6); !s.next(at(6)).on {
		t.Error("the taint is not put back")
	}
}

func TestAnotherAgentsHoldIsNotTakenUpOnALookFromBeforeItsEnd(t *testing.T) {
	s := newState()
	s.read(newTaint(at(100), []string{tagOf(volume)}), 0)
	s.read(taint{}, 5)
	s.need(6)
	if s.wish.Looked = at(4); s.next(at(6)).on {
		t.Error("the node is tainted for a volume that the other agent may have seen unstaged")
	}
	if s.wish.Looked = at(6); !s.next(at(6)).on {
		t.Error("the node is not tainted after another look")
	}
}

func TestOnlyTheValueThatWasJudgedIsReleased(t *testing.T) {
	s := newState()
	s.need(0)
	ours := s.write(0)
	if s.wish = (wish{release: ours}); s.next(at(1)).on || !s.status.Foreign.Seen.IsZero() {
		t.Error("the agent's own value is kept, or taken for another's")
	}
	if s.read(newTaint(at(90), nil), 2); !s.next(at(2)).on || s.status.Foreign.Seen.IsZero() {
		t.Error("another agent's newer value is taken off, or taken for the agent's own")
	}
	s.read(taint{}, 3)
	if s.read(ours, 4); !s.next(at(4)).on || s.status.Foreign.Seen.IsZero() {
		t.Error("a value that has come back is taken off without a second judgement")
	}
}

func TestATaintThatNobodyJudgesGoesInTheEnd(t *testing.T) {
	s := newState()
	s.read(newTaint(at(-500), nil), 0)
	if !s.next(at(0).Add(abandonedAfter)).on || s.next(at(1).Add(abandonedAfter)).on {
		t.Error("the taint goes before the healer has had time to plug, or never")
	}
}

func TestTheBudgetCountsTheLastHalfHour(t *testing.T) {
	s := newState()
	s.read(taint{on: true}, 0)
	s.read(taint{}, 120)
	s.read(taint{on: true}, 1800)
	if got := s.budgetLeft(at(1860)); got != 3*time.Minute {
		t.Errorf("%v is left, want 3m", got)
	}
}
