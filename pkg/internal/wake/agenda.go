package wake

import "time"

// Agenda collects, during one pass over the current state, when the next pass and the next survey of the mounts are due.
type Agenda struct {
	now, surveyed time.Time
	// Next is zero if time alone changes nothing.
	Next time.Time
	// Survey is a time that has come, and after which the mounts have yet to be looked at. It is zero if there is none.
	Survey time.Time
}

// NewAgenda begins a pass.
func NewAgenda(now, surveyed time.Time) *Agenda { return &Agenda{now: now, surveyed: surveyed} }

// Passed reports whether t has come, and asks for a pass then if it has not.
func (a *Agenda) Passed(t time.Time) bool {
	if t.After(a.now) && (a.Next.IsZero() || t.Before(a.Next)) {
		a.Next = t
	}
	return !a.now.Before(t)
}

// SeenSince reports whether the mounts have been looked at since t, and sees to it that they will be.
func (a *Agenda) SeenSince(t time.Time) bool {
	seen := !a.surveyed.Before(t)
	if !seen && a.Passed(t) && t.After(a.Survey) {
		a.Survey = t
	}
	return seen
}

// SurveyEvery asks for the mounts to be looked at again and again, for as long as each pass does.
func (a *Agenda) SurveyEvery(interval time.Duration) { a.SeenSince(a.surveyed.Add(interval)) }
