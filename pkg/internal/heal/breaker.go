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
	// A mount that lives this long after a round shows that the round helped.
	stableTime = time.Minute
)

// breaker stops kill loops. It counts rounds of deletions for each workload or staged volume.
type breaker map[string]rounds

type rounds struct {
	count int
	last  time.Time
}

// next returns the round that deleting a pod would belong to. Pods that were
// there when a round began are part of it, however many they are.
func (b breaker) next(key string, died, arrived time.Time) (round int, isNew bool) {
	r := b[key]
	switch {
	case died.Sub(r.last) > stableTime:
		return 1, true
	case arrived.Before(r.last):
		return r.count, false
	default:
		return r.count + 1, true
	}
}

// open reports whether a deletion must wait.
func (b breaker) open(key string, died, arrived, now time.Time) (policy.Verdict, bool) {
	round, isNew := b.next(key, died, arrived)
	if !isNew || round <= promptRounds {
		return policy.Verdict{}, false
	}
	pause := min(firstBackoff<<min(round-promptRounds-1, 8), maxBackoff)
	until := b[key].last.Add(pause)
	detail := fmt.Sprintf("%d rounds so far; the next comes %v after the last", round-1, pause)
	return policy.Verdict{Action: policy.Spare, Reason: policy.BackingOff, Detail: detail, Until: until}, now.Before(until)
}

func (b breaker) count(key string, died, arrived, now time.Time) {
	if round, isNew := b.next(key, died, arrived); isNew {
		b[key] = rounds{round, now}
	}
}

func (b breaker) forgetOld(now time.Time) {
	maps.DeleteFunc(b, func(_ string, r rounds) bool { return now.Sub(r.last) > 2*maxBackoff })
}
