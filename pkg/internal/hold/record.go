package hold

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// record is what is known of the Node's taint.
type record struct {
	value    taint
	read     time.Time // when the last reading was asked for
	since    time.Time // when it was first seen on, or zero
	deadline time.Time
	attached []fault.Volume
	trouble  policy.Trouble

	// sent has the values that this agent has written or tried to, each with a time before it did.
	sent map[taint]time.Time
	// adopted makes the value of the next reading one of those.
	adopted bool
	// inDoubtUntil is set after a write that failed, and may yet put the taint on.
	inDoubtUntil time.Time
	spans        []span
}

type span struct{ from, to time.Time }

// observe takes a reading of the Node.
func (r *record) observe(value taint, asked, now time.Time) {
	if _, sent := r.sent[value]; r.adopted && value.on && !sent {
		r.sent[value] = time.Time{}
	}
	if r.read, r.adopted = asked, false; value == r.value {
		return
	}
	switch {
	case !value.on:
		r.spans = append(r.spans, span{r.since, now})
		r.since = time.Time{}
	case !r.value.on:
		r.since = now
	}
	// Each write depends on the Node's version, so none that was sent before this change can be committed any more.
	maps.DeleteFunc(r.sent, func(other taint, _ time.Time) bool { return other != value })
	r.value, r.deadline, r.inDoubtUntil = value, value.deadline(now), time.Time{}
}

func (r *record) isOwn() bool {
	_, sent := r.sent[r.value]
	return sent || r.adopted
}

func (r *record) covers(c *Claim) bool {
	sent, isOwn := r.sent[r.value]
	return isOwn && !c.asked.IsZero() && !sent.Before(c.asked) && !r.deadline.Before(c.until)
}

// next returns the taint that the Node should have. A taint that is not this agent's stands until its deadline.
func (r *record) next(claims []*Claim, hasTurn bool, now time.Time) taint {
	claims = slices.DeleteFunc(slices.Clone(claims), func(c *Claim) bool { return c.asked.IsZero() })
	uncovered := slices.ContainsFunc(claims, func(c *Claim) bool { return !r.covers(c) })
	switch {
	case len(claims) == 0 && (r.isOwn() || now.After(r.deadline)):
		return taint{}
	case !uncovered, !hasTurn:
		return r.value
	}
	deadline := now.Add(deadlineSlack)
	if r.value.on {
		deadline = policy.Latest(deadline, r.deadline.Add(time.Second)) // so that the value changes
	}
	var tags []string
	for _, c := range claims {
		deadline, tags = policy.Latest(deadline, c.until.Add(deadlineSlack)), append(tags, tagOf(c.volume))
	}
	return newTaint(deadline, tags)
}

// sending notes a value that is about to be written.
func (r *record) sending(value taint, now time.Time) {
	maps.DeleteFunc(r.sent, func(other taint, sent time.Time) bool { return other != r.value && now.Sub(sent) > window })
	if value.on {
		r.sent[value] = now
	}
}

func (r *record) budgetLeft(now time.Time) time.Duration {
	start, left := now.Add(-window), budget
	r.spans = slices.DeleteFunc(r.spans, func(held span) bool { return held.to.Before(start) })
	for _, held := range r.spans {
		left -= held.to.Sub(policy.Latest(held.from, start))
	}
	if r.value.on {
		left -= now.Sub(r.since)
	}
	return left
}
