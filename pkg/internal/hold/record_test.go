package hold

import (
	"fmt"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func TestATaintThatIsNotTheAgentsStandsUntilItsDeadline(t *testing.T) {
	seen := time.Unix(1_800_000_000, 0)
	for value, want := range map[string]time.Duration{
		"":                                       policy.MaxHold,
		"true":                                   policy.MaxHold,
		fmt.Sprint(seen.Unix() + 40):             40 * time.Second,
		fmt.Sprint(seen.Unix()+40, ".1f0c.9a2e"): 40 * time.Second,
		fmt.Sprint(seen.Unix() + 86400):          policy.MaxHold,
	} {
		r := record{sent: map[taint]time.Time{}}
		r.observe(taint{true, value}, seen, seen)
		if early, late := r.next(nil, true, seen.Add(want-time.Second)), r.next(nil, true, seen.Add(want+time.Second)); early != r.value || late.on {
			t.Errorf("the value %q gives %v just before %v, and %v just after", value, early, want, late)
		}
	}
}

func TestAnAdoptedTaintGoesWithTheLastClaim(t *testing.T) {
	now := time.Now()
	r := record{sent: map[taint]time.Time{}, adopted: true}
	if r.observe(newTaint(now.Add(time.Minute), nil), now, now); r.next(nil, true, now).on {
		t.Error("the taint stays")
	}
}

func TestTheBudgetIsFiveMinutesOfTheLastThirty(t *testing.T) {
	start, r := time.Now(), record{sent: map[taint]time.Time{}}
	on, off := taint{on: true}, taint{}
	for _, step := range []struct {
		minute int
		taint  taint
		left   time.Duration
	}{
		{0, on, 5 * time.Minute}, {2, off, 3 * time.Minute}, {10, on, 3 * time.Minute}, {12, on, time.Minute}, {13, off, 0},
		{30, off, 0}, {31, off, time.Minute}, {35, off, 2 * time.Minute}, {44, off, 5 * time.Minute},
	} {
		now := start.Add(time.Duration(step.minute) * time.Minute)
		if r.observe(step.taint, now, now); r.budgetLeft(now) != step.left {
			t.Errorf("at minute %d, %v is left, want %v", step.minute, r.budgetLeft(now), step.left)
		}
	}
}
