package heal

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Findings returns the pods that have a fault now, each with the verdict that stands. It needs Run, and may be called from any goroutine.
func (h *Healer) Findings(ctx context.Context) ([]report.Finding, error) {
	answer := make(chan []report.Finding, 1)
	select {
	case h.asked <- answer:
		return <-answer, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("the agent is stopping, or stuck: %w", ctx.Err())
	}
}

func (h *Healer) findings() (all []report.Finding) {
	p := &h.pass
	for key, c := range p.plan.Cases {
		f := report.Finding{Case: *c, Since: c.Faults[0].Began}
		f.Verdict = p.verdictOn(c)
		if in := h.cases.incidents[key]; in != nil && f.Verdict.Action != policy.Ignore {
			f.Since, f.NeedsPerson = cmp.Or(in.began, f.Since), h.needsPerson(in)
		}
		if !h.cases.stuck[key] {
			all = append(all, f)
		}
	}
	for key := range h.cases.stuck {
		if pod := h.Pods.Get(key); pod != nil {
			all = append(all, h.stuckFinding(pod))
		}
	}
	for _, in := range h.cases.incidents {
		replacement := h.Pods.Get(in.successor.pod)
		if replacement != nil && in.outcome == report.NeedsPerson && in.successor.unmounted && p.plan.Cases[replacement.Key] == nil {
			all = append(all, personFinding(replacement, in.Faults, policy.NotMounted, in.began))
		}
	}
	return all
}

func personFinding(pod *policy.Pod, faults []fault.Fault, reason policy.Reason, since time.Time) report.Finding {
	c := policy.Case{Pod: pod, Faults: faults, Verdict: policy.Verdict{Action: policy.Ignore, Reason: reason}}
	return report.Finding{Case: c, Since: since, NeedsPerson: true}
}

// stuckFinding has no fault if the pod was deleted by someone else, or before the agent started.
func (h *Healer) stuckFinding(pod *policy.Pod) report.Finding {
	f := personFinding(pod, nil, policy.StuckTerminating, pod.Deadline)
	if in := h.cases.incidents[pod.Key]; in != nil {
		f.Faults = in.Faults
	}
	f.Teardown = h.pass.plan.Teardowns[pod.Key]
	return f
}
