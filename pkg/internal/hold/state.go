package hold

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Status is the taint as last read from the Node.
type Status struct {
	Since    time.Time // when it was first seen on, or zero if it is off
	Deadline time.Time
	// Foreign is the last value that another agent has written since the taint went on.
	Foreign Foreign
	// Lost is when the taint was found gone, if it was still wanted or had a foreign value. Another agent may have seen the work finish first.
	Lost    time.Time
	Trouble policy.Trouble
	// InDoubtUntil is set after a write that failed, and may yet put the taint on.
	InDoubtUntil time.Time
	// Attached has the CSI volumes in the Node's status.
	Attached []fault.Volume

	taint   taint
	read    time.Time // when the last reading was asked for
	seen    time.Time // when this value was first read
	written time.Time // a time before this agent last wrote a value; zero if it has not since the taint went on
}

// Foreign is a value of the taint that this agent did not write. It is zero if there is none.
type Foreign struct {
	Seen, Deadline time.Time
	taint          taint
}

// Names reports whether the value says that it is for a volume.
func (f Foreign) Names(volume fault.Volume) bool {
	return slices.Contains(f.taint.tags(), tagOf(volume))
}

// MayBeFor also holds for a value that names no volume.
func (f Foreign) MayBeFor(volume fault.Volume) bool { return f.taint.mayBeFor(volume) }

// WorkDeadline returns the deadline of the work that the value was written for.
func (f Foreign) WorkDeadline() time.Time { return f.Deadline.Add(-deadlineSlack) }

// On reports whether the taint was on the Node.
func (s Status) On() bool { return s.taint.on }

// Covers reports whether pods may be deleted for work on a volume. This agent must have changed the value since the work
// began. Any other then knows of the work, and a release that was decided on earlier fails, however late it arrives.
func (s Status) Covers(volume fault.Volume, began, now time.Time) bool {
	return s.taint.mayBeFor(volume) && !s.written.Before(began) && s.ReadSince(now.Add(-staleAfter))
}

// ReadSince reports whether the status is newer than a time.
func (s Status) ReadSince(t time.Time) bool { return !s.read.Before(t) }

// Need is the work that needs the taint.
type Need struct {
	Volumes      []fault.Volume
	Began, Until time.Time // of the newest work, and of the longest
	// Looked is when the mounts were last looked at. A taint that has been lost is put back only after another look.
	Looked time.Time
	// LacksTurn keeps a taint that is off from being put on.
	LacksTurn bool
}

// wish is what the healer wants. The zero wish leaves the taint as it is.
type wish struct {
	Need
	release taint // to be taken off, if it is still the one on the Node
}

func (w wish) holds() bool { return len(w.Volumes) > 0 }

// state is the holder without its requests.
type state struct {
	status Status
	wish   wish
	own    map[taint]time.Time // the values that this agent has sent, and when
	spans  []span
}

type span struct{ from, to time.Time }

// observe takes a reading of the Node.
func (s *state) observe(t taint, sent, now time.Time) {
	status := &s.status
	lastRead := status.read
	status.read = sent
	if t == status.taint {
		return
	}
	delete(s.own, status.taint) // if it comes back, another agent has written it
	if !t.on {
		s.spans = append(s.spans, span{status.Since, now})
		wasAnothers := !status.Foreign.Seen.IsZero()
		*status = Status{read: sent, Trouble: status.Trouble, Attached: status.Attached}
		s.wish.release = taint{}
		if s.wish.holds() || wasAnothers {
			status.Lost = now
		}
		return
	}
	if !status.On() {
		status.Since = now
	}
	status.taint, status.seen, status.Deadline = t, now, t.deadline(now)
	if _, own := s.own[t]; own {
		status.written = lastRead
	} else {
		status.Foreign = Foreign{now, status.Deadline, t}
	}
}

// next returns the taint that the Node should have.
func (s *state) next(now time.Time) taint {
	status, want := s.status, s.wish
	leftOut := func(volume fault.Volume) bool { return !status.taint.mayBeFor(volume) }
	mayPutOn := !want.LacksTurn && !want.Looked.Before(status.Lost)
	needsNewValue := slices.ContainsFunc(want.Volumes, leftOut) || status.written.Before(want.Began) || status.Deadline.Before(want.Until)
	abandoned := now.Sub(policy.Latest(status.Deadline, status.seen)) > abandonedAfter
	switch {
	case want.holds() && !status.On() && !mayPutOn:
		return taint{}
	case want.holds() && needsNewValue:
		return s.valueFor(want.Need, now)
	case want.holds():
		return status.taint
	case want.release == status.taint, abandoned:
		return taint{}
	default:
		return status.taint
	}
}

// valueFor returns a new value, with a later deadline than the one on the Node. It keeps the volumes of another agent's hold that is still running.
func (s *state) valueFor(need Need, now time.Time) taint {
	deadline := policy.Latest(need.Until.Add(deadlineSlack), s.status.Deadline.Add(time.Second))
	var tags []string
	if foreign := s.status.Foreign; foreign.Deadline.After(now) {
		if tags = foreign.taint.tags(); len(tags) == 0 {
			return newTaint(deadline, nil) // it may be for any volume
		}
	}
	for _, volume := range need.Volumes {
		tags = append(tags, tagOf(volume))
	}
	return newTaint(deadline, tags)
}

func (s *state) sending(t taint, now time.Time) {
	maps.DeleteFunc(s.own, func(_ taint, sent time.Time) bool { return now.Sub(sent) > window })
	s.own[t] = now
}

// budgetLeft returns for how much longer the node may be held.
func (s *state) budgetLeft(now time.Time) time.Duration {
	start, left := now.Add(-window), budget
	s.spans = slices.DeleteFunc(s.spans, func(held span) bool { return held.to.Before(start) })
	for _, held := range s.spans {
		left -= held.to.Sub(policy.Latest(held.from, start))
	}
	if s.status.On() {
		left -= now.Sub(s.status.Since)
	}
	return left
}
