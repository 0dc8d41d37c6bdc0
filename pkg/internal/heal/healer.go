// Package heal reconciles the current faults with the node's pods. Every write to a pod passes through it.
package heal

import (
	"context"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Faults is the kernel side of the agent. None of its methods may block.
type Faults interface {
	Snapshot() *fault.Snapshot
	Changed() <-chan struct{}
	Resurvey()
	RecheckStagings()
}

// Pods knows the node's pods. None of its methods may block.
type Pods interface {
	Get(fault.PodUID) *policy.Pod
	All() []*policy.Pod
	Synced() bool
	Changed() <-chan struct{}
}

// Options is what a Healer works with.
type Options struct {
	Faults   Faults
	Pods     Pods
	Config   *config.Source
	Client   rest.Interface
	Holder   *hold.Holder
	Reporter *report.Reporter
	// Parallel is how many deletions may be under way at once.
	Parallel int
	// Verify follows each deletion up. It needs Pods to know the healthy pods too.
	Verify bool
}

// Healer decides everything anew from the current state whenever anything
// changes. One goroutine owns all of its fields and never waits for the API
// server: requests run beside it and hand their results back.
type Healer struct {
	Options

	ctx      context.Context // of the requests
	results  chan func()
	inFlight int // requests of any kind
	removing int

	// These are fixed for one pass.
	now      time.Time
	cfg      *config.Config
	snapshot *fault.Snapshot
	wake     time.Time

	index      index
	claims     lookups[claimKey, policy.Source]
	jobs       lookups[string, policy.JobRule]
	evictable  lookups[string, struct{}]
	incidents  map[fault.PodUID]*incident
	restagings map[fault.Volume]*restaging
	breaker    breaker
	counted    map[uint64]bool // dead connections that have been reported
	verified   time.Time
	rechecked  time.Time
}

// New returns a healer, which does nothing until Run or Explain is called.
func New(opts Options) *Healer {
	return &Healer{
		Options:    opts,
		results:    make(chan func(), 64),
		incidents:  map[fault.PodUID]*incident{},
		restagings: map[fault.Volume]*restaging{},
		breaker:    breaker{},
		counted:    map[uint64]bool{},
	}
}

// Run heals until ctx ends. Requests under way then get a second to finish.
func (h *Healer) Run(ctx context.Context) {
	requests, cancel := context.WithCancel(context.WithoutCancel(ctx))
	h.ctx = requests
	defer func() {
		defer cancel()
		defer time.AfterFunc(time.Second, cancel).Stop()
		h.finishRequests()
	}()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
		case <-h.Faults.Changed():
		case <-h.Pods.Changed():
		case <-h.Config.Changed():
		case <-h.Holder.Changed():
		case <-timer.C:
		case result := <-h.results:
			h.take(result)
		}
		if ctx.Err() != nil {
			return
		}
		for len(h.results) > 0 {
			h.take(<-h.results)
		}
		// Half a list of pods could hide a user of a staged volume.
		if !h.Pods.Synced() || h.Faults.Snapshot().Surveyed.IsZero() {
			timer.Reset(50 * time.Millisecond)
			continue
		}
		h.act(h.plan())
		if timer.Stop(); !h.wake.IsZero() {
			timer.Reset(time.Until(h.wake))
		}
		// In a burst, a pass for each answer would take the processor from the deletions.
		if h.removing > h.Parallel/2 {
			time.Sleep(3 * time.Millisecond)
		}
	}
}

// Explanation is what the agent would do with a pod.
type Explanation struct {
	policy.Case
	Verdict policy.Verdict
}

// Explain decides once, and writes nothing. The pods must be synced.
func (h *Healer) Explain(ctx context.Context) []Explanation {
	h.ctx = ctx
	patients := h.plan()
	for h.inFlight > 0 {
		h.finishRequests()
		if patients = h.plan(); ctx.Err() != nil {
			break
		}
	}
	h.finishRequests()
	var all []Explanation
	for _, p := range patients {
		all = append(all, Explanation{p.Case, p.verdict})
	}
	return all
}

// request runs do beside the healer's goroutine, and then done on it.
func (h *Healer) request(do func(context.Context) error, done func(error)) {
	h.inFlight++
	go func() {
		ctx, cancel := context.WithTimeout(h.ctx, 10*time.Second)
		defer cancel()
		err := do(ctx)
		h.results <- func() { done(err) }
	}()
}

func (h *Healer) take(result func()) {
	h.inFlight--
	result()
}

func (h *Healer) finishRequests() {
	for h.inFlight > 0 {
		h.take(<-h.results)
	}
}

// wakeAt asks for another pass, if t is yet to come.
func (h *Healer) wakeAt(t time.Time) {
	if t.After(h.now) && (h.wake.IsZero() || t.Before(h.wake)) {
		h.wake = t
	}
}

// seenSince reports whether the mounts have been looked at since t, and sees to it that they will be.
func (h *Healer) seenSince(t time.Time) bool {
	if !h.snapshot.Surveyed.Before(t) {
		return true
	}
	if h.now.Before(t) {
		h.wakeAt(t)
	} else {
		h.Faults.Resurvey()
	}
	return false
}

// retryPause doubles from 100 ms to 5 s.
func retryPause(failures int) time.Duration {
	return min(50*time.Millisecond<<min(failures, 10), 5*time.Second)
}
