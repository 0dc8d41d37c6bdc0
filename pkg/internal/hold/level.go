package hold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Run keeps the taint level until ctx ends. It leaves the taint as it is then, for the next agent.
func (h *Holder) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { h.watch(ctx) })
	tasks.Go(func() { h.turns.run(ctx) })
	var idleRetry time.Duration
	for ctx.Err() == nil {
		sent := time.Now()
		err := h.level(ctx)
		idleRetry = nextIdleRetry(idleRetry, err)
		var again <-chan time.Time
		switch busy := h.finish(ctx, err, sent); {
		case !busy && err != nil:
			again = time.After(idleRetry)
		case pods.Refused(err), apierrors.IsNotFound(err), errors.Is(err, errNotKept):
			again = time.After(refusalPause)
		case err != nil:
			again = time.After(retryPause)
		case busy:
			again = time.After(checkPause)
		}
		select {
		case <-ctx.Done():
		case <-h.look:
		case <-again:
		}
	}
	if h.Status().On() {
		h.log.Warn(`leaving the taint for the next agent; if there will be none, run "fusewatch release"`, "node", h.node)
	}
}

// level reads the Node, and writes it until a reading shows the taint as wanted.
func (h *Holder) level(ctx context.Context) error {
	var conflict error // another writer's doing, and soon over
	for range maxWrites + 1 {
		asked := time.Now()
		node, err := getNode(ctx, h.client, h.node)
		if err != nil {
			return err
		}
		want, err := h.observe(node, asked)
		if want == taintOf(node) || err != nil {
			return err
		}
		if conflict = writeTaint(ctx, h.client, node, want); conflict != nil && !apierrors.IsConflict(conflict) {
			h.doubt(want, conflict)
			return conflict
		}
	}
	return cmp.Or(conflict, errNotKept)
}

// observe takes a reading, and returns the taint to write, or else the one that was read.
func (h *Holder) observe(node *corev1.Node, asked time.Time) (taint, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer h.changed.Raise()
	t, read, now := &h.taint, taintOf(node), time.Now()
	switch {
	case read.on && !t.value.on:
		h.log.Info("the node is held while a volume is staged again", "node", h.node, "until", read.deadline(now))
	case !read.on && t.value.on:
		h.log.Info("released the node", "node", h.node, "after", now.Sub(t.since))
	}
	t.attached = attachedTo(node)
	t.observe(read, asked, now)
	want := t.next(h.claims, h.hasTurn(now), now)
	if want.on && !read.on && h.denied != nil {
		return read, fmt.Errorf("watch the Node: %w", h.denied)
	}
	if want != read {
		t.sending(want, now)
	}
	return want, nil
}

// doubt has the node keep its turn for a while, if a write that has failed may yet put the taint on.
func (h *Holder) doubt(want taint, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if want.on && pods.MayStillCommit(err) {
		h.taint.inDoubtUntil = time.Now().Add(leaseDuration)
	}
}

// finish records how an attempt went, and reports whether the taint is on, wanted, in doubt or put off.
func (h *Holder) finish(ctx context.Context, err error, sent time.Time) (busy bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer h.changed.Raise()
	t, now, before := &h.taint, time.Now(), h.taint.trouble
	wanted := slices.ContainsFunc(h.claims, func(c *Claim) bool { return !c.asked.IsZero() })
	busy = t.value.on || wanted || now.Before(t.inDoubtUntil) || now.Before(h.yieldUntil)
	if ctx.Err() != nil {
		return busy
	}
	switch t.trouble = pods.TroubleAfter(before, err, sent); {
	case err == nil, t.trouble.Error == h.complaint:
	case apierrors.IsNotFound(err):
		h.log.Warn("there is no such node; if its name is wrong, no pod will be healed", "node", h.node)
		h.complaint = t.trouble.Error
	case busy:
		h.log.Error("cannot change the node's taint; trying again", "hold", wanted, "error", err)
		h.complaint = t.trouble.Error
	}
	if err == nil {
		h.complaint = ""
	}
	cannotTaint := wanted && !t.value.on && t.trouble.Failing() && now.Sub(t.trouble.Since) > taintTime
	if cannotTaint && h.turns.current().limit > 0 {
		h.yieldUntil, h.yieldedFor = now.Add(yieldTime), t.trouble
	}
	h.steerTurn()
	return busy
}

// hasTurn is also true under a taint that is on, since more work adds no node. One that is past its deadline may have lost its Lease.
func (h *Holder) hasTurn(now time.Time) bool {
	alreadyHeld := h.taint.value.on && now.Before(h.taint.deadline)
	return alreadyHeld || now.After(h.yieldUntil) && h.turns.current().granted(now)
}

// steerTurn keeps the node's turn from the first claim until the taint has gone.
func (h *Holder) steerTurn() {
	switch now := time.Now(); {
	case h.taint.value.on, now.Before(h.taint.inDoubtUntil):
		h.turns.want(tainted)
	case len(h.claims) > 0 && now.After(h.yieldUntil):
		h.turns.want(toTaint)
	default:
		h.turns.want(noDemand)
	}
}

func (h *Holder) whyUntainted(now time.Time) policy.Verdict {
	turn := h.turns.current()
	switch {
	case h.hasTurn(now), len(h.claims) == 0 && now.After(h.yieldUntil):
		return h.taint.trouble.Verdict(policy.Restaging, now)
	case now.Before(h.yieldUntil):
		return h.yieldedFor.Verdict(policy.Restaging, now)
	case turn.limit == 0 || turn.trouble.Failing():
		return turn.trouble.Verdict(policy.Restaging, now) // with no trouble, the first attempt is under way
	default:
		return policy.Verdict{Action: policy.Wait, Reason: policy.AwaitingTurn, Detail: fmt.Sprintf("the limit is %d", turn.limit)}
	}
}

// nextIdleRetry returns the pause after another failure, or zero after a success.
func nextIdleRetry(last time.Duration, err error) time.Duration {
	switch {
	case err == nil:
		return 0
	case apierrors.IsForbidden(err):
		return min(max(2*last, firstIdleRetry), noRightsPause)
	default:
		return min(max(2*last, firstIdleRetry), refusalPause)
	}
}

// watch has the Node read whenever its taint seems to differ from the last reading.
func (h *Holder) watch(ctx context.Context) {
	for pause := time.Duration(0); ctx.Err() == nil; {
		events, err := h.client.Get().Resource("nodes").Param("watch", "true").Param("resourceVersion", "0").
			Param("fieldSelector", "metadata.name="+h.node).MaxRetries(0).Watch(ctx)
		pause = max(nextIdleRetry(pause, err), firstIdleRetry)
		if h.noteWatch(err) {
			pause = min(pause, refusalPause)
		}
		if err == nil {
			for event := range events.ResultChan() {
				if node, ok := event.Object.(*corev1.Node); ok && h.differs(node) {
					h.look.Raise()
				}
			}
			events.Stop()
		}
		select {
		case <-ctx.Done():
		case <-h.rewatch:
		case <-time.After(pause):
		}
	}
}

// noteWatch reports whether a job waits for the watch.
func (h *Holder) noteWatch(err error) (awaited bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.denied = nil; apierrors.IsForbidden(err) {
		h.denied = err
	}
	return len(h.claims) > 0
}

func (h *Holder) differs(node *corev1.Node) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return taintOf(node) != h.taint.value
}
