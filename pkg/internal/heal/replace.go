package heal

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var errIgnored = errors.New("the removal was accepted, but the pod is not terminating")

// replace sends one request to remove a pod, and waits for its effect or for the time to try again. The plan says whether to.
func (b *board) replace(ctx context.Context, key jobKey) {
	ctx, stop := b.whilePlanned(ctx, key)
	defer stop()
	release, err := b.acquire(ctx, b.removals)
	if err != nil {
		return
	}
	if !b.lookups.stillHoldsNothing(b, b.work[key].Cases[0]) || ctx.Err() != nil {
		release()
		return
	}
	c, sent := b.work[key].Cases[0], time.Now()
	request, r := pods.RemovalOf(c, b.scene.Config), b.beginRemoval(c, sent)
	// The taint outlasts a request for as long as that may be carried out.
	pendingBefore := r.PendingUntil
	r.PendingUntil = sent.Add(policy.LateCommitTime)
	err = b.request(func(ctx context.Context) error {
		defer release()
		return request.Send(ctx, b.Client)
	})
	if err == nil {
		b.incidents.Removed(r)
		b.awaitTerminating(ctx, r)
		return
	}
	r.Trouble = pods.TroubleAfter(r.Trouble, err, sent)
	if pods.MayStillCommit(err) {
		r.Unanswered = sent
	} else {
		r.PendingUntil = pendingBefore
	}
	b.replan.Raise()
	b.awaitRetry(ctx, key, r, err)
}

func (b *board) beginRemoval(c *policy.Case, now time.Time) *policy.Removal {
	r := b.scene.Removals[c.Pod.Key]
	if r == nil {
		r = &policy.Removal{First: now}
		b.scene.Removals[c.Pod.Key] = r
		if round := b.scene.RoundOfPod(c); len(c.Stagings) == 0 {
			if !b.WholeNode {
				round.Dead.ID = 0 // the Quobyte monitor would not see the change that ends NotHelping, so it only backs off
			}
			b.rounds.Begin(round, now)
		}
	}
	r.Of, r.Method = *c, b.scene.Config.Method
	return r
}

// awaitTerminating relies on ctx, which ends once the plan no longer has the pod.
func (b *board) awaitTerminating(ctx context.Context, r *policy.Removal) {
	if !b.WholeNode {
		b.unlocked(func() { <-ctx.Done() }) // nothing says that the pod is terminating, until its mounts go
		return
	}
	b.sleep(ctx, removalCheck)
	if ctx.Err() == nil {
		r.Trouble = pods.TroubleAfter(r.Trouble, errIgnored, r.First)
	}
}

func (b *board) awaitRetry(ctx context.Context, key jobKey, r *policy.Removal, failure error) {
	if version := r.Of.Pod.ResourceVersion; pods.Outdated(failure) {
		// The informer will say what has become of the pod.
		b.within(ctx, lastRetry, func() bool { return b.work[key].Cases[0].Pod.ResourceVersion != version })
		return
	}
	b.Reporter.Failed(failure, r.Tries == 0)
	pause := retryPause(r.Tries)
	if seconds, asked := apierrors.SuggestsClientDelay(failure); asked {
		pause = max(pause, min(time.Duration(seconds)*time.Second, maxRetryAfter))
	}
	r.Tries++
	b.sleep(ctx, pause)
}

func (b *board) isInBurst() bool { return len(b.removals) > b.Parallel/2 }
