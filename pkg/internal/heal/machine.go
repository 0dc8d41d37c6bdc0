package heal

import (
	"context"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// phase is where a piece of work stands. docs/architecture.md has the diagram.
// Replacing a pod needs none: it is one removal.
type phase string

const (
	idle phase = "idle" // not begun, or dropped before it had done anything

	// A restage.
	following phase = "following" // another agent has tainted the node, and this one has not passed the gate
	tainting  phase = "tainting"  // until the taint has been read back
	removing  phase = "removing"  // the users are deleted, and waited for

	// A restage or a teardown.
	unmounting phase = "unmounting" // kubelet and the driver have their turn
	clearing   phase = "clearing"   // the dead mount that they have left is detached
	retrying   phase = "retrying"   // kubelet tries again on the empty path
	plugging   phase = "plugging"   // the empty path is covered

	// A remount, which also has tainting and plugging.
	reading  phase = "reading"  // kubelet's requests are built from the API server's objects
	calling  phase = "calling"  // the helper has the driver mount the volume
	checking phase = "checking" // until the snapshot shows the result

	// A teardown.
	plugged    phase = "plugged"    // kubelet tries again, with something to unmount
	unplugging phase = "unplugging" // the driver has not taken the plug, which must not stay

	// The ends.
	done   phase = "done"
	halted phase = "halted" // by a pause, a user in the way or a driver that is down
	failed phase = "failed" // a deadline has passed
)

// machine is what the phases of any work have in common.
type machine struct {
	subject string // for the log
	phase   phase
	entered time.Time
	change  change
}

// change is the state of the work's changes to mounts. One runs at a time.
type change struct {
	running  bool
	ended    time.Time
	err      error
	needless bool // the last one found nothing to do
}

// advance moves a machine on for as long as next gives another phase.
func (h *Healer) advance(m *machine, next func() phase, entered func(from phase)) {
	for to := next(); to != m.phase; to = next() {
		from := m.phase
		h.enter(m, to)
		entered(from)
	}
}

func (h *Healer) enter(m *machine, to phase) {
	h.Log.Debug("work enters a phase", "work", m.subject, "from", m.phase, "to", to)
	m.phase, m.entered, m.change.needless = to, h.pass.Now, false
}

// lookedAfterChange reports whether the snapshot shows the result of the work's last change.
func (h *Healer) lookedAfterChange(m *machine) bool {
	return !m.change.running && h.seenSince(m.change.ended)
}

// changeMount starts a change, unless the last one has not been looked at yet, or has only just failed or found nothing to do.
func (h *Healer) changeMount(m *machine, what fault.MountChange, changed func()) {
	c := &m.change
	if !h.lookedAfterChange(m) {
		return
	}
	if changedNothing := c.err != nil || c.needless; changedNothing && !h.pass.passed(c.ended.Add(changePause)) {
		return
	}
	c.running = true
	var needed bool
	h.requests.start(func(ctx context.Context) (err error) {
		needed, err = h.Mounts.Change(ctx, what)
		return err
	}, func(err error) {
		if err != nil && c.err == nil {
			h.Log.Warn("cannot change a mount; trying again", "action", what.Action, "path", what.Path, "error", err)
		}
		*c = change{ended: time.Now(), err: err, needless: err == nil && !needed}
		if needed {
			changed()
		}
	})
}
