package incident

import (
	"cmp"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Findings returns each pod that is broken, stuck or still being healed, with the verdict that stands.
func (t *Tracker) Findings(s *Scene) []report.Finding {
	all := t.followed(s)
	for key, c := range s.Plan.Cases {
		if !t.IsOpen(key) {
			all = append(all, report.Finding{Subject: advice.Subject{Case: *c}, Since: c.Faults[0].Began, NeedsPerson: c.Verdict.NeedsPerson()})
		}
	}
	return all
}

// followed is what the gauges count. A pod is in it from its incident's beginning to the end, whatever one survey shows.
func (t *Tracker) followed(s *Scene) (all []report.Finding) {
	for key, in := range t.open {
		pod, f := s.Pods.Get(key), report.Finding{Subject: advice.Subject{Case: in.Case}, Since: in.began}
		if len(in.Faults) > 0 {
			f.Since = cmp.Or(in.began, in.Faults[0].Began)
		}
		switch r := s.Removals[key]; {
		case pod == nil:
		case in.isStuck():
			f.Subject, f.Since, f.NeedsPerson = in.asStuck(s), cmp.Or(pod.Deadline, f.Since), true
			all = append(all, f)
		case pod.Terminating() || !t.wholeNode && r != nil && !r.Done.IsZero():
			f.Verdict = policy.Verdict{Action: policy.Ignore, Reason: policy.Terminating}
			all = append(all, f)
		case in.Verdict.Action != "":
			f.NeedsPerson = in.needsPerson(s)
			all = append(all, f)
		}
		if replacement := s.Pods.Get(in.successor.pod); replacement != nil && in.successor.unmounted && s.Plan.Cases[replacement.Key] == nil {
			waiting := policy.Case{Pod: replacement, Faults: in.Faults, Verdict: policy.Verdict{Action: policy.Ignore, Reason: policy.NotMounted}}
			all = append(all, report.Finding{Subject: advice.Subject{Case: waiting}, Since: in.began, NeedsPerson: in.outcome == report.NeedsPerson})
		}
	}
	return all
}
