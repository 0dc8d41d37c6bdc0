package heal

import (
	"context"
	"maps"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// requests run beside the healer's goroutine, and hand their results back to it.
type requests struct {
	ctx      context.Context
	results  chan func()
	inFlight int
	removing int // those of them that remove a pod
	gating   int // and those that write a readiness gate
}

// start runs do with a deadline, and then done on the healer's goroutine.
func (r *requests) start(do func(context.Context) error, done func(error)) {
	r.startWithin(requestTimeout, do, done)
}

func (r *requests) startWithin(timeout time.Duration, do func(context.Context) error, done func(error)) context.CancelFunc {
	r.inFlight++
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	go func() {
		defer cancel()
		err := do(ctx)
		r.results <- func() { done(err) }
	}()
	return cancel
}

func (r *requests) take(result func()) {
	r.inFlight--
	result()
}

func (r *requests) finish() {
	for r.inFlight > 0 {
		r.take(<-r.results)
	}
}

// attempts paces the attempts at one request.
type attempts struct {
	running  bool
	failures int
	retryAt  time.Time
}

func (a *attempts) due(p *pass) bool { return !a.running && p.passed(a.retryAt) }

func (a *attempts) failed() {
	a.retryAt = time.Now().Add(wake.Doubled(firstRetry, lastRetry, a.failures))
	a.failures++
}

// lookups has the API server's answers. Each is kept for as long as every pass asks for it.
type lookups struct {
	claims cache[policy.Claim, policy.Source]
	jobs   cache[string, policy.JobRule]
	trials cache[fault.PodUID, struct{}] // a known answer is a trial removal that has passed
}

type cache[K comparable, V any] struct {
	answers  map[K]policy.Answer[V]
	attempts map[K]*attempts
	wanted   map[K]bool
}

// want returns what is known so far, and starts a request if one is due.
func (c *cache[K, V]) want(h *Healer, key K, fetch func(context.Context) (V, error)) policy.Answer[V] {
	if c.answers == nil {
		c.answers, c.attempts, c.wanted = map[K]policy.Answer[V]{}, map[K]*attempts{}, map[K]bool{}
	}
	if c.attempts[key] == nil {
		c.attempts[key] = &attempts{}
	}
	a, sent := c.attempts[key], h.pass.Now
	c.wanted[key] = true
	if c.answers[key].Known || !a.due(&h.pass) {
		return c.answers[key]
	}
	a.running = true
	var value V
	h.requests.start(func(ctx context.Context) (err error) {
		value, err = fetch(ctx)
		return err
	}, func(err error) {
		a.running = false
		if c.attempts[key] != a {
			return // it is no longer wanted
		}
		c.answers[key] = policy.Answer[V]{Value: value, Known: err == nil, Trouble: pods.TroubleAfter(c.answers[key].Trouble, err, sent)}
		if err != nil {
			a.failed()
			h.Reporter.Failed(err, a.failures == 1)
		}
	})
	return c.answers[key]
}

func (c *cache[K, V]) forgetUnwanted() {
	maps.DeleteFunc(c.answers, func(key K, _ policy.Answer[V]) bool { return !c.wanted[key] })
	maps.DeleteFunc(c.attempts, func(key K, _ *attempts) bool { return !c.wanted[key] })
	clear(c.wanted)
}

// lookUp fetches what the plan lacks.
func (h *Healer) lookUp() {
	for claim := range h.pass.plan.Claims {
		h.lookups.claims.want(h, claim, func(ctx context.Context) (policy.Source, error) { return pods.Claim(ctx, h.Client, claim) })
	}
	for uid, pod := range h.pass.plan.Jobs {
		h.lookups.jobs.want(h, uid, func(ctx context.Context) (policy.JobRule, error) { return pods.Job(ctx, h.Client, pod) })
	}
	h.lookups.claims.forgetUnwanted()
	h.lookups.jobs.forgetUnwanted()
}
