// Package hold keeps new pods off the node, with a taint, while kubelet unstages a volume.
//
// The taint's value has its deadline and its volumes, so any agent on the node can continue or end it.
// Nothing counts as written until it has been read back.
package hold

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Holder keeps the node's taint level with what the healer wants.
type Holder struct {
	client   rest.Interface
	node     string
	log      *slog.Logger
	look     wake.Signal
	changed  wake.Signal
	watching atomic.Bool

	mu        sync.Mutex
	state     state
	complaint string // the error last logged
}

// New returns a holder, which does nothing until Run is called.
func New(client rest.Interface, node string, log *slog.Logger) *Holder {
	return &Holder{client: client, node: node, log: log, look: wake.New(), changed: wake.New(), state: state{own: map[taint]time.Time{}}}
}

// Hold asks for the taint.
func (h *Holder) Hold(need Need) { h.want(wish{Need: need}) }

// Read asks for the Node to be read again now.
func (h *Holder) Read() { h.look.Raise() }

// Release asks for the taint to go, unless its value has changed since the status that the healer has judged.
func (h *Holder) Release(judged Status) { h.want(wish{release: judged.taint}) }

// Leave asks for no change.
func (h *Holder) Leave() { h.want(wish{}) }

func (h *Holder) want(w wish) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now, old := time.Now(), h.state.wish
	wasLevel := h.state.next(now) == h.state.status.taint
	h.state.wish = w
	// Do not cut short the pause after a failed write: wake Run only for new work, or when a hold begins or ends.
	if level := h.state.next(now) == h.state.status.taint; wasLevel && !level || w.holds() != old.holds() {
		h.look.Raise()
	}
}

// Status returns the state of the taint.
func (h *Holder) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.state.status
}

// Changed is signalled after the Node has been read, or could not be. It serves one receiver.
func (h *Holder) Changed() <-chan struct{} { return h.changed }

// Budget returns for how much longer the node may be held.
func (h *Holder) Budget() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.state.budgetLeft(time.Now())
}

// Run keeps the taint level until ctx ends. It leaves the taint as it is then, for the next agent.
func (h *Holder) Run(ctx context.Context) {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	watcher.Go(func() { h.watch(ctx) })
	var inDoubtUntil time.Time
	var idleRetry time.Duration
	for {
		sent := time.Now()
		wrote, err := h.level(ctx)
		if ctx.Err() != nil {
			break
		}
		if wrote && pods.MayStillCommit(err) {
			inDoubtUntil = time.Now().Add(lateCommitTime)
			h.doubt()
		}
		busy := h.finish(err, sent)
		idleRetry = nextIdleRetry(idleRetry, err)
		var again <-chan time.Time
		if pause, needed := h.pause(err, busy, time.Now().Before(inDoubtUntil), idleRetry); needed {
			again = time.After(pause)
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
func (h *Holder) level(ctx context.Context) (wrote bool, err error) {
	var refused error // by the last write; a conflict is another writer's doing, and soon over
	for writes := 0; ; writes++ {
		sent := time.Now()
		node, err := getNode(ctx, h.client, h.node)
		if err != nil {
			return wrote, err
		}
		want := h.observe(node, sent)
		if want == taintOf(node) {
			return wrote, nil
		}
		if writes == maxWrites {
			return wrote, cmp.Or(refused, errNotKept)
		}
		wrote = true
		if refused = writeTaint(ctx, h.client, node, want); apierrors.IsConflict(refused) {
			h.disown(want)
		} else if refused != nil {
			return wrote, refused
		}
	}
}

// observe takes a reading, and returns the taint to write, or else the one that was read.
func (h *Holder) observe(node *corev1.Node, sent time.Time) taint {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer h.changed.Raise()
	read, now, before := taintOf(node), time.Now(), h.state.status
	h.state.status.Attached = attachedTo(node)
	h.state.observe(read, sent, now)
	switch {
	case read.on && !before.On():
		h.log.Info("the node is held while a volume is staged again", "node", h.node, "until", h.state.status.Deadline)
	case !read.on && before.On():
		h.log.Info("released the node", "node", h.node, "after", now.Sub(before.Since))
	}
	want := h.state.next(now)
	if want != read && sent.Before(h.state.wish.Began) {
		// Only a reading from after the work began can show the next value to be newer than the work.
		// A value that was written now would have to be written again, with a later deadline.
		h.look.Raise()
		return read
	}
	if want.on && want != read {
		h.state.sending(want, now)
	}
	return want
}

// disown is for a write that met a conflict: another agent may have chosen the same value.
func (h *Holder) disown(t taint) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.state.own, t)
}

// doubt has the node keep its turn for a while. A later change of the taint ends the doubt, since each write is conditional.
func (h *Holder) doubt() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.state.status.InDoubtUntil = time.Now().Add(leaseDuration)
}

// finish records how an attempt went, and reports whether the taint is on or wanted.
func (h *Holder) finish(err error, sent time.Time) (busy bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer h.changed.Raise()
	status := &h.state.status
	busy = status.On() || h.state.wish.holds()
	status.Trouble = pods.TroubleAfter(status.Trouble, err, sent)
	if err == nil {
		h.complaint = ""
	}
	switch {
	case status.Trouble.Error == h.complaint:
	case apierrors.IsNotFound(err):
		h.complaint = status.Trouble.Error
		h.log.Warn("there is no such node; if its name is wrong, no pod will be healed", "node", h.node)
	case busy:
		h.complaint = status.Trouble.Error
		h.log.Error("cannot change the node's taint; trying again", "hold", h.state.wish.holds(), "error", err)
	}
	return busy
}

// pause returns when to read the Node again, if the watch does not say so first.
func (h *Holder) pause(err error, busy, inDoubt bool, idleRetry time.Duration) (pause time.Duration, needed bool) {
	switch {
	case err != nil && !busy && !inDoubt:
		return idleRetry, true
	case pods.Refused(err), apierrors.IsNotFound(err), errors.Is(err, errNotKept):
		return refusalPause, true
	case err != nil:
		return retryPause, true
	case busy:
		return checkPause, true
	case h.watching.Load():
		return 0, false
	case inDoubt:
		return checkPause, true
	default:
		return unwatchedPause, true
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
	var pause time.Duration
	for told := false; ctx.Err() == nil; wake.Sleep(ctx, max(pause, firstIdleRetry)) {
		events, err := h.client.Get().Resource("nodes").Param("watch", "true").Param("resourceVersion", "0").
			Param("fieldSelector", "metadata.name="+h.node).MaxRetries(0).Watch(ctx)
		pause = nextIdleRetry(pause, err)
		if apierrors.IsForbidden(err) && !told {
			told = true
			h.log.Info("the agent may not watch its Node, so it polls instead; the chart's RBAC has that right if restaging is on", "node", h.node)
		}
		if err != nil {
			continue
		}
		for event := range events.ResultChan() {
			if node, ok := event.Object.(*corev1.Node); ok {
				h.watching.Store(true)
				if taintOf(node) != h.Status().taint {
					h.look.Raise()
				}
			}
		}
		events.Stop()
		if h.watching.Swap(false) {
			h.look.Raise()
		}
	}
}
