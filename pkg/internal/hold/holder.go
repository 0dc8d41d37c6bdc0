// Package hold keeps new pods off the node, with a taint, while kubelet unstages a volume.
//
// One holder owns the taint and the node's turn among the fleet, and jobs hold claims on them.
// Nothing counts as written until it has been read back.
package hold

import (
	"log/slog"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Holder keeps the node's taint level with its claims.
type Holder struct {
	client                 rest.Interface
	node                   string
	log                    *slog.Logger
	turns                  *turns
	look, rewatch, changed wake.Signal

	mu     sync.Mutex
	claims []*Claim
	taint  record
	// denied is why the Node cannot be watched. A write that is committed late would then go unnoticed, so none is sent.
	denied    error
	complaint string // the error last logged
	// The node asks for no turn before yieldUntil, since it could not be tainted in its last.
	yieldUntil time.Time
	yieldedFor policy.Trouble
}

// New returns a holder, which does nothing until Run is called.
func New(client rest.Interface, fleet Fleet, node string, cfg *config.Source, log *slog.Logger) *Holder {
	h := &Holder{client: client, node: node, log: log, look: wake.New(), rewatch: wake.New(), changed: wake.New()}
	h.taint.sent = map[taint]time.Time{}
	h.turns = newTurns(client, fleet, node, cfg, log, h.changed.Raise)
	return h
}

// Status is the taint as last read from the Node.
type Status struct {
	Since    time.Time // when it was first seen on, or zero if it is off
	Deadline time.Time
	Trouble  policy.Trouble
	// Attached has the CSI volumes in the Node's status.
	Attached []fault.Volume
	// Answerable is set while the taint is this agent's, is wanted, or may yet come from a write that timed out.
	Answerable bool
	// Budget is for how much longer the node may be tainted.
	Budget time.Duration
	// Untainted is the verdict on a pod that waits for the taint.
	Untainted policy.Verdict
}

// On reports whether the taint was on the Node.
func (s Status) On() bool { return !s.Since.IsZero() }

// Status returns the state of the taint.
func (h *Holder) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	t, now := &h.taint, time.Now()
	return Status{
		Since: t.since, Deadline: t.deadline, Trouble: t.trouble, Attached: t.attached, Budget: t.budgetLeft(now), Untainted: h.whyUntainted(now),
		Answerable: len(h.claims) > 0 || t.isOwn() || now.Before(t.inDoubtUntil),
	}
}

// Changed is signalled after each attempt to read the Node or to get a turn. It serves one receiver.
func (h *Holder) Changed() <-chan struct{} { return h.changed }

// Adopt takes the taint that the Node has for this agent's own: the journal says that the agent before it wrote one.
func (h *Holder) Adopt() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.taint.adopted = true
	h.look.Raise()
}

// Read asks for the Node to be read again now.
func (h *Holder) Read() { h.look.Raise() }

// Claim is one job's need of the node's turn, and then of the taint.
type Claim struct {
	holder *Holder
	volume fault.Volume
	// Both are zero while it wants only the turn.
	asked, until time.Time
}

// Claim asks for the node's turn. The claim must be released, unless the agent leaves the taint to its successor.
func (h *Holder) Claim(volume fault.Volume) *Claim {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := &Claim{holder: h, volume: volume}
	h.claims = append(h.claims, c)
	if h.steerTurn(); h.denied != nil {
		h.rewatch.Raise()
	}
	return c
}

// HasTurn reports whether maxHeldNodes lets the node be tainted now.
func (c *Claim) HasTurn() bool {
	c.holder.mu.Lock()
	defer c.holder.mu.Unlock()
	return c.holder.hasTurn(time.Now())
}

// Taint asks for the taint, until some time at least. It may be called again with a later one.
func (c *Claim) Taint(until time.Time) {
	h := c.holder
	h.mu.Lock()
	defer h.mu.Unlock()
	if c.asked.IsZero() || h.taint.value.on && h.taint.deadline.Before(until) && !h.taint.trouble.Failing() {
		h.look.Raise()
	}
	if c.until = until; c.asked.IsZero() {
		c.asked = time.Now()
	}
}

// Seen returns when the taint was last read back for this claim, or zero. Its value must have changed since
// the claim began: a release that was sent earlier then fails, however late it arrives.
func (c *Claim) Seen() time.Time {
	c.holder.mu.Lock()
	defer c.holder.mu.Unlock()
	if t := &c.holder.taint; t.covers(c) {
		return t.read
	}
	return time.Time{}
}

// Release ends the claim. The taint goes with the last one.
func (c *Claim) Release() {
	h := c.holder
	h.mu.Lock()
	defer h.mu.Unlock()
	h.claims = slices.DeleteFunc(h.claims, func(other *Claim) bool { return other == c })
	if h.steerTurn(); !c.asked.IsZero() {
		h.look.Raise()
	}
}
