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
