// Package hold keeps new pods off the node, with a taint, while kubelet unstages a volume.
package hold

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// A node is held for at most budget in any window.
	budget = 5 * time.Minute
	window = 30 * time.Minute

	retryPause = 500 * time.Millisecond
	// The taint is checked during a hold, since an agent that is being replaced takes it off.
	checkPause = time.Second
	// A taint from an earlier agent stays for a moment, in case its hold is still
	// needed. That counts from the first deadline set, which may take startUp.
	inheritance = 500 * time.Millisecond
	startUp     = 5 * time.Second
)

// Holder keeps the node's taint in step with the wanted deadline.
type Holder struct {
	client  rest.Interface
	node    string
	log     *slog.Logger
	wake    wake.Signal
	changed wake.Signal
	steered wake.Signal

	mu     sync.Mutex
	until  time.Time
	status Status
	spans  []span
}

// Status is the state of the taint.
type Status struct {
	Since     time.Time // when the taint went on, or zero if it is off
	Held      bool      // it is on, and no release has begun
	Inherited bool      // an earlier agent left it, and it is about to go
	Refused   error     // why the API server will not have it written
}

type span struct{ from, to time.Time }

// New returns a holder, which does nothing until Run is called.
func New(client rest.Interface, node string, log *slog.Logger) *Holder {
	return &Holder{client: client, node: node, log: log, wake: wake.New(), changed: wake.New(), steered: wake.New()}
}

// HoldUntil sets the deadline. The zero time releases the node.
func (h *Holder) HoldUntil(deadline time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if now := time.Now(); h.until.After(now) != deadline.After(now) {
		h.wake.Raise()
	}
	h.until = deadline
	h.steered.Raise()
}

// Status returns the state of the taint.
func (h *Holder) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.status
}

// Changed is signalled after Status has changed. It serves one receiver.
func (h *Holder) Changed() <-chan struct{} { return h.changed }

// Budget returns for how much longer the node may be held.
func (h *Holder) Budget() time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	start, left := time.Now().Add(-window), budget
	h.spans = slices.DeleteFunc(h.spans, func(s span) bool { return s.to.Before(start) })
	for _, s := range h.spans {
		left -= min(s.to.Sub(s.from), s.to.Sub(start))
	}
	if !h.status.Since.IsZero() {
		left -= time.Since(h.status.Since)
	}
	return left
}

func (h *Holder) update(change func(*Status)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(&h.status)
	h.changed.Raise()
}

// Run keeps the taint in step until ctx ends, and then takes it off.
func (h *Holder) Run(ctx context.Context) {
	maybeOn := h.inherit(ctx)
	var failure string
	for ctx.Err() == nil {
		h.mu.Lock()
		left := time.Until(h.until)
		want := left > 0
		h.status.Held, h.status.Inherited = h.status.Held && want, h.status.Inherited && want
		h.mu.Unlock()

		var pause <-chan time.Time
		if want || maybeOn {
			err := h.write(ctx, want)
			// A write that failed may still have been carried out, unless it was refused.
			maybeOn = err == nil && want || err != nil && (maybeOn || !refusal(err))
			switch {
			case refusal(err):
				pause = time.After(10 * retryPause)
			case err != nil:
				pause = time.After(retryPause)
			case want:
				pause = time.After(min(left, checkPause))
			}
			if err == nil {
				failure = ""
			} else if err.Error() != failure && ctx.Err() == nil {
				failure = err.Error()
				h.log.Error("cannot change the node's taint; trying again", "hold", want, "error", err)
			}
		}
		select {
		case <-ctx.Done():
		case <-h.wake:
		case <-pause:
		}
	}
	if maybeOn {
		h.releaseAtExit(ctx)
	}
}

func refusal(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsNotFound(err)
}

// inherit reports whether the taint may be on already.
func (h *Holder) inherit(ctx context.Context) bool {
	request, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	node, err := getNode(request, h.client, h.node)
	if apierrors.IsNotFound(err) {
		h.log.Warn("there is no such node; if its name is wrong, no pod will be healed", "node", h.node)
	}
	if err != nil {
		return !refusal(err)
	}
	if !slices.ContainsFunc(node.Spec.Taints, ours) {
		return false
	}
	h.update(func(s *Status) { s.Since, s.Inherited = time.Now(), true })
	select {
	case <-ctx.Done():
	case <-h.steered:
	case <-time.After(startUp):
	}
	select {
	case <-ctx.Done():
	case <-h.wake:
	case <-time.After(inheritance):
	}
	return true
}

func (h *Holder) write(ctx context.Context, on bool) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	err := setTaint(ctx, h.client, h.node, on)
	if !on && apierrors.IsNotFound(err) {
		err = nil
	}
	h.update(func(s *Status) {
		s.Refused = nil
		switch {
		case refusal(err):
			s.Refused = err
		case err != nil:
		case on && !s.Held:
			h.log.Info("holding the node while a volume is staged again", "node", h.node)
			if s.Held, s.Inherited = true, false; s.Since.IsZero() {
				s.Since = time.Now()
			}
		case !on && !s.Since.IsZero():
			h.log.Info("released the node", "node", h.node, "after", time.Since(s.Since))
			h.spans = append(h.spans, span{s.Since, time.Now()})
			*s = Status{}
		}
	})
	return err
}

func (h *Holder) releaseAtExit(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	for {
		err := h.write(ctx, false)
		if err == nil {
			return
		}
		select {
		case <-time.After(retryPause / 2):
		case <-ctx.Done():
			h.log.Error("exiting with the node perhaps still tainted; the next agent or \"fusewatch release\" removes the taint", "error", err)
			return
		}
	}
}
