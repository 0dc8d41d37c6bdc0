package heal

import (
	"context"
	"maps"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// lookups remembers answers from the API server for as long as each pass asks for them.
type lookups[K comparable, V any] map[K]*lookup[V]

type lookup[V any] struct {
	value    V
	known    bool
	err      error
	failures int
	retryAt  time.Time
	running  bool
	wanted   bool
}

// get returns what is known so far, and starts a request if one is due.
func (all *lookups[K, V]) get(h *Healer, key K, fetch func(context.Context) (V, error)) *lookup[V] {
	if *all == nil {
		*all = lookups[K, V]{}
	}
	l := (*all)[key]
	if l == nil {
		l = &lookup[V]{}
		(*all)[key] = l
	}
	l.wanted = true
	h.wakeAt(l.retryAt)
	if l.known || l.running || h.now.Before(l.retryAt) {
		return l
	}
	l.running = true
	var value V
	h.request(func(ctx context.Context) (err error) {
		value, err = fetch(ctx)
		return err
	}, func(err error) {
		l.value, l.known, l.err, l.running = value, err == nil, err, false
		if err != nil {
			l.failures++
			l.retryAt = time.Now().Add(retryPause(l.failures))
			h.Reporter.Failed(err, l.failures == 1)
		}
	})
	return l
}

func (all lookups[K, V]) forgetUnwanted() {
	maps.DeleteFunc(all, func(_ K, l *lookup[V]) bool {
		wanted := l.wanted
		l.wanted = false
		return !wanted
	})
}

// unanswered is the verdict on a pod for which a look-up has no answer yet.
func unanswered(err error) policy.Verdict {
	if apierrors.IsForbidden(err) {
		return policy.Verdict{Action: policy.Spare, Reason: policy.APIRefused, Detail: quote(err)}
	}
	return policy.Verdict{Action: policy.Wait, Reason: policy.LookingUp}
}

// A claim cannot be rebound while a pod uses it.
type claimKey struct{ pod, claim string }

// source finds what stands behind one of a pod's volumes.
func (h *Healer) source(pod *policy.Pod, volume policy.PodVolume) *lookup[policy.Source] {
	if volume.Claim == "" {
		return &lookup[policy.Source]{value: volume.Source, known: true}
	}
	return h.claims.get(h, claimKey{pod.UID, volume.Claim}, func(ctx context.Context) (policy.Source, error) {
		return pods.Claim(ctx, h.Client, pod.Namespace, volume.Claim)
	})
}
