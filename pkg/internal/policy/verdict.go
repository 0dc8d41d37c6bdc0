package policy

import (
	"cmp"
	"time"
)

// Action is what to do with a pod.
type Action string

// The actions. A decision is made anew whenever anything changes, so none but Delete is final.
const (
	Ignore Action = "ignore"
	Wait   Action = "wait"
	Spare  Action = "spare"
	Delete Action = "delete"
	Mend   Action = "repair" // in place
	Clear  Action = "clear"  // for the mounts of a pod that has stopped
)

// Verdict is a decision and its reason.
type Verdict struct {
	Action Action
	Reason Reason
	Detail string    // the particulars, such as the pod that is in the way
	Until  time.Time // when time alone may change the verdict
}

func (v Verdict) String() string {
	if v.Detail == "" {
		return v.Reason.Meaning().Means
	}
	return v.Reason.Meaning().Means + " (" + v.Detail + ")"
}

// NeedsPerson reports whether a pod stays broken until someone acts.
func (v Verdict) NeedsPerson() bool {
	return v.Action == Spare && v.Reason.Meaning().Person
}

// Trouble is a request to the API server that keeps failing. It is zero if the last attempt succeeded.
type Trouble struct {
	Error  string // quoted
	Denial Reason // APIRefused or EvictionRefused, if the request was denied and did not merely fail
	Since  time.Time
}

// Failing reports whether the last attempt failed.
func (t Trouble) Failing() bool { return !t.Since.IsZero() }

// Verdict is for a pod whose healing needs the request. Until the trouble is worth an Event, the pod waits for the given reason.
func (t Trouble) Verdict(waiting Reason, now time.Time) Verdict {
	if !t.Failing() {
		return Verdict{Action: Wait, Reason: waiting}
	}
	if until := t.Since.Add(apiPatience); t.Denial == "" && now.Before(until) {
		return Verdict{Action: Wait, Reason: waiting, Until: until}
	}
	return Verdict{Action: Spare, Reason: cmp.Or(t.Denial, APIRefused), Detail: t.Error}
}
