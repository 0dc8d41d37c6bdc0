package heal

import (
	"context"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// lookups has the API server's answers. Each is kept for as long as every plan asks for it.
type lookups struct {
	claims cache[policy.Claim, policy.Source]
	jobs   cache[string, policy.JobRule]
	trials cache[fault.PodUID, struct{}]
}

// fetch starts the look-ups that the plan lacks.
func (l *lookups) fetch(ctx context.Context, h *Healer) {
	plan, cfg := h.scene.Plan, h.scene.Config
	keep(ctx, h, &l.claims, plan.Claims, func(ctx context.Context, claim policy.Claim, _ bool) (policy.Source, error) {
		return pods.Claim(ctx, h.Client, claim)
	})
	keep(ctx, h, &l.jobs, plan.Jobs, func(ctx context.Context, _ string, pod *policy.Pod) (policy.JobRule, error) {
		return pods.Job(ctx, h.Client, pod)
	})
	keep(ctx, h, &l.trials, plan.Trials, func(ctx context.Context, _ fault.PodUID, c *policy.Case) (struct{}, error) {
		return struct{}{}, pods.RemovalOf(c, cfg).Try(ctx, h.Client)
	})
}

// repeatTrials makes sure that some pods could still be removed. If one could not, the plan is made to ask again.
func (l *lookups) repeatTrials(b *board, cases []*policy.Case) error {
	for _, c := range cases {
		removal := pods.RemovalOf(c, b.scene.Config)
		if err := b.request(func(ctx context.Context) error { return removal.Try(ctx, b.Client) }); err != nil {
			l.trials.forget(c.Pod.Key)
			return err
		}
	}
	return nil
}

type cache[K comparable, V any] struct {
	answers map[K]policy.Answer[V]
	ends    map[K]context.CancelFunc
}

func (c *cache[K, V]) forget(key K) {
	if end := c.ends[key]; end != nil {
		end()
	}
	delete(c.ends, key)
	delete(c.answers, key)
}

// keep asks each question that is new until it has an answer, and forgets those that are no longer asked.
func keep[K comparable, V, Q any](ctx context.Context, h *Healer, c *cache[K, V], asked map[K]Q, ask func(context.Context, K, Q) (V, error)) {
	if c.answers == nil {
		c.answers, c.ends = map[K]policy.Answer[V]{}, map[K]context.CancelFunc{}
	}
	for key := range c.ends {
		if _, still := asked[key]; !still {
			c.forget(key)
		}
	}
	for key, question := range asked {
		if c.ends[key] != nil {
			continue
		}
		ctx, end := context.WithCancel(ctx)
		c.ends[key] = end
		h.spawn(func() {
			for failures := 0; ctx.Err() == nil; failures++ {
				var value V
				sent := time.Now()
				err := h.request(func(ctx context.Context) (err error) {
					value, err = ask(ctx, key, question)
					return err
				})
				if ctx.Err() != nil {
					return
				}
				c.answers[key] = policy.Answer[V]{Value: value, Known: err == nil, Trouble: pods.TroubleAfter(c.answers[key].Trouble, err, sent)}
				if h.replan.Raise(); err == nil {
					return
				}
				h.Reporter.Failed(err, failures == 0)
				h.sleep(ctx, retryPause(failures))
			}
		})
	}
}

// answered reports whether each look-up has been tried.
func (l *lookups) answered() bool {
	return len(l.claims.answers) == len(l.claims.ends) && len(l.jobs.answers) == len(l.jobs.ends)
}
