package heal

import (
	"fmt"
	"maps"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

const (
	promptRounds = 3
	firstBackoff = 10 * time.Second
	maxBackoff   = 5 * time.Minute
	// A mount that lives this long after a round, and after its own start, shows that the round helped.
	stableTime = time.Minute
)

// breaker stops kill loops. It counts rounds of deletions for each workload or staged volume.
type breaker map[string]rounds

type rounds struct {
	count int
	last  time.Time
}

// attempt is a deletion or a hold that the breaker is asked about.
type attempt struct {
	key        string
	born, died time.Time
	ownRound   bool
}

// next returns the round that an attempt would belong to. Pods that were there
// when a round began are part of it, however many they are.
func (b breaker) next(a attempt) (round int, isNew bool) {
	r := b[a.key]
	switch {
	case a.died.Sub(r.last) > stableTime && a.died.Sub(a.born) > stableTime:
		return 1, true
	case a.born.Before(r.last) && !a.ownRound:
		return r.count, false
	default:
		return r.count + 1, true
	}
}

// open reports whether an attempt must wait.
func (b breaker) open(a attempt, now time.Time) (policy.Verdict, bool) {
	round, isNew := b.next(a)
	if !isNew || round <= promptRounds {
		return policy.Verdict{}, false
	}
	pause := min(firstBackoff<<min(round-promptRounds-1, 8), maxBackoff)
	until := b[a.key].last.Add(pause)
	detail := fmt.Sprintf("%d rounds so far; the next comes %v after the last", round-1, pause)
	return policy.Verdict{Action: policy.Spare, Reason: policy.BackingOff, Detail: detail, Until: until}, now.Before(until)
}

func (b breaker) count(a attempt, now time.Time) {
	if round, isNew := b.next(a); isNew {
		b[a.key] = rounds{round, now}
	}
}

func (b breaker) forgetOld(now time.Time) {
	maps.DeleteFunc(b, func(_ string, r rounds) bool { return now.Sub(r.last) > 2*maxBackoff })
}
