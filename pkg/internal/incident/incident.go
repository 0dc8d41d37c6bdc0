// Package incident follows each broken pod from its fault to the outcome, and has each verdict and outcome told once. It changes nothing.
package incident

import (
	"cmp"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Scene is one pass of the healer, as far as following incidents needs it.
type Scene struct {
	policy.Situation
	*wake.Agenda
	Plan    policy.Plan
	Tainted bool
	// Helped has the stopped pods whose mounts a job is clearing or plugging, with the error of its last change.
	Helped map[fault.PodUID]error
}

// Tracker holds the open incidents and what has been reported, so that nothing is reported twice. It serves one goroutine at a time.
type Tracker struct {
	reporter *report.Reporter
	// wholeNode is set if every pod of the node is known, the healthy ones too. Following a deletion up needs that.
	wholeNode bool
	open      map[fault.PodUID]*incident
	deaths    map[uint64]*death
	unhealthy map[fault.PodUID]time.Time // when each pod was last seen with a daemon that hangs or fails
	history   []*episode
	// untold has the replaced pods that are healed, while others of their workload are yet to be. One Event then does for all.
	untold []untold
}

type untold struct {
	report.Ending
	since time.Time
}

// NewTracker returns one that knows of no incident.
func NewTracker(reporter *report.Reporter, wholeNode bool) *Tracker {
	return &Tracker{reporter: reporter, wholeNode: wholeNode, open: map[fault.PodUID]*incident{}, deaths: map[uint64]*death{}, unhealthy: map[fault.PodUID]time.Time{}}
}

// incident follows one pod from its fault to the outcome.
type incident struct {
	policy.Case           // as last planned
	opened      time.Time // when the pod was first found dead or on a bare directory
	began       time.Time // when its mount died; zero while it only hangs
	told        map[policy.Reason]telling
	logged      map[policy.Reason]bool
	outcome     report.Outcome
	ended       time.Time // when it came to that
	queued      time.Time // when it last waited for its node's turn
	clearSince  time.Time // since when the pod has had no fault
	successor   successor
	parts       []part
}

// telling is an Event's particulars.
type telling struct {
	detail string
	at     time.Time
}

func (t *Tracker) incidentOf(pod *policy.Pod) *incident {
	if t.open[pod.Key] == nil {
		t.open[pod.Key] = &incident{Case: policy.Case{Pod: pod}, told: map[policy.Reason]telling{}, logged: map[policy.Reason]bool{}}
	}
	return t.open[pod.Key]
}

// Tell opens an incident for each of the plan's cases, and reports each verdict that is new.
func (t *Tracker) Tell(s *Scene) {
	for _, c := range s.Plan.Cases {
		if c.Verdict.Action == policy.Ignore {
			continue
		}
		t.explain(s, c)
		in := t.incidentOf(c.Pod)
		faults := keepNames(c.Faults, in.Faults)
		in.Case = *c
		in.Faults, in.clearSince = faults, time.Time{}
		if c.Verdict.Reason == policy.AwaitingTurn {
			in.queued = s.Now
		}
		// The clock starts with the death, not with a hang before it.
		if first := in.Faults[0]; in.opened.IsZero() && first.State.Lost() {
			in.opened, in.began = s.Now, cmp.Or(in.began, first.Began, s.Now)
		}
		t.countDeaths(in)
		t.tellVerdict(s, in)
		t.enrol(in)
		in.chronicle(s, false)
	}
}

// keepNames keeps the earlier form of a fault that no longer names its volume. That happens when a dead mount has left the host
// and is still in a container, until the pod's claim has been read. Without the name, a repair in that moment would match no volume.
func keepNames(now, before []fault.Fault) []fault.Fault {
	faults := slices.Clone(now)
	for i, f := range faults {
		if j := slices.IndexFunc(before, func(old fault.Fault) bool { return old.ID == f.ID }); j >= 0 && f.Kind == "" {
			faults[i] = before[j]
		}
	}
	return faults
}

func (t *Tracker) tellVerdict(s *Scene, in *incident) {
	verdict := in.Verdict
	switch verdict.Action {
	case policy.Delete:
		return
	case policy.Wait, policy.Mend, policy.Clear:
		if !in.logged[verdict.Reason] {
			in.logged[verdict.Reason] = true
			t.reporter.Waiting(in.Case)
		}
		// A repair that is tried again for a spared pod is no news.
		if !in.waitedTooLong(s) || verdict.Reason == policy.Repairing && in.outcome != "" {
			return
		}
	}
	last, told := in.told[verdict.Reason]
	if verdict.Reason == policy.NotDead {
		told = told || s.Now.Sub(t.unhealthy[in.Pod.Key]) < flapTime
		t.unhealthy[in.Pod.Key] = s.Now
	}
	if told && !in.hasNews(s, last) {
		return
	}
	t.reporter.Spared(report.Finding{Subject: advice.Subject{Case: in.Case}, NeedsPerson: in.needsPerson(s)}, !told)
	in.told[verdict.Reason] = telling{verdict.Detail, time.Now()}
	if verdict.NeedsPerson() {
		t.end(in, report.NeedsPerson, s.Now, "")
	}
}

// hasNews reports whether a verdict is worth another Event. Most particulars, such as an error's text, change all the time.
func (in *incident) hasNews(s *Scene, last telling) bool {
	if last.at.IsZero() {
		return false // an earlier agent has told it
	}
	otherPodsInTheWay := in.Verdict.Reason == policy.UserInTheWay && in.Verdict.Detail != last.detail
	newlyKept := slices.ContainsFunc(in.Faults, func(f fault.Fault) bool { return f.Kept.Since.After(last.at) })
	return newlyKept || otherPodsInTheWay && s.Passed(last.at.Add(renewalPause))
}

func (in *incident) waitedTooLong(s *Scene) bool {
	since := in.opened
	if in.Verdict.Reason != policy.AwaitingTurn {
		since = policy.Latest(since, in.queued) // what follows a turn gets its own time
	}
	return !in.opened.IsZero() && s.Passed(since.Add(silenceLimit))
}

// needsPerson also holds for a long wait that has no end in sight. A turn comes once other nodes' taints reach their deadlines.
func (in *incident) needsPerson(s *Scene) bool {
	v := in.Verdict
	endless := (v.Action == policy.Wait || v.Action == policy.Clear) && v.Until.IsZero() && v.Reason != policy.AwaitingTurn && in.waitedTooLong(s)
	// An alert that ended with each new attempt would never fire.
	triedAgain := v.Reason == policy.Repairing && in.outcome == report.NeedsPerson && s.Repairs[in.Pod.Key].Failures > 0
	return v.NeedsPerson() || endless || triedAgain
}

func (t *Tracker) end(in *incident, outcome report.Outcome, at time.Time, note string) {
	if in.outcome == outcome || in.began.IsZero() {
		return
	}
	ending := report.Ending{Case: in.Case, Outcome: outcome, Took: at.Sub(in.began), Note: note}
	in.outcome, in.ended = outcome, at
	if t.reporter.Count(ending); outcome == report.Healed {
		t.untold = append(t.untold, untold{ending, time.Now()})
	} else {
		t.reporter.Ended(ending)
	}
}

// tellHealed tells of each workload whose replacements have all come to an outcome, or whose first has waited for long enough.
func (t *Tracker) tellHealed(s *Scene) {
	awaited := map[string]bool{}
	for key, in := range t.open {
		if r := s.Removals[key]; len(t.untold) > 0 && r != nil && !r.Done.IsZero() && in.outcome == "" {
			awaited[in.Pod.Workload()] = true
		}
	}
	t.untold = slices.DeleteFunc(t.untold, func(u untold) bool {
		if awaited[u.Pod.Workload()] && !s.Passed(u.since.Add(mountTime)) {
			return false
		}
		delete(awaited, u.Pod.Workload())
		t.reporter.Ended(u.Ending)
		return true
	})
}

// TellAll holds nothing back any longer. It is for an agent that is stopping.
func (t *Tracker) TellAll() {
	for _, u := range t.untold {
		t.reporter.Ended(u.Ending)
	}
	t.untold = nil
}

// Removed reports a removal, once.
func (t *Tracker) Removed(r *policy.Removal) {
	if r.Done.IsZero() {
		r.Done = time.Now()
		t.reporter.Removed(r.Of, r.Method)
		if in := t.open[r.Of.Pod.Key]; in != nil {
			in.outcome = "" // a pod that was spared at first gets a second outcome
		}
	}
}

// IsOpen reports whether a pod is being followed.
func (t *Tracker) IsOpen(pod fault.PodUID) bool { return t.open[pod] != nil }

// Ask adds what the open incidents need the kernel side to look at.
func (t *Tracker) Ask(q *fault.Questions) {
	for _, in := range t.open {
		q.Containers = q.Containers || in.Pod.HasRuntimeClass && !in.clearSince.IsZero()
		for _, f := range in.Faults {
			switch {
			case isHostPath(f) && f.HostPoint != "" && in.outcome != report.Healed:
				q.HostMounts[f.HostPoint] = true
			case in.successor.overdue && policy.Curable(f):
				q.Unmounted[f.Volume] = f.Condition
			}
		}
	}
}

func isHostPath(f fault.Fault) bool { return f.Kind == fault.HostPath }
