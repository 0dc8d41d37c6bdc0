package report

import (
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Finding is a pod with a fault, as "fusewatch status" lists it.
type Finding struct {
	advice.Subject
	Since       time.Time
	NeedsPerson bool
}

// NextSteps goes by whether the pod needs a person now. A wait may have lasted too long, and a reason may be one yet to need any.
func (r *Reporter) NextSteps(f Finding) []advice.Step {
	switch v := f.Verdict; {
	case f.NeedsPerson && !v.Reason.Meaning().Person:
		return r.Advisor.Fill(f.Subject, policy.Overdue...)
	case !f.NeedsPerson && v.Reason.Meaning().Person:
		return r.Advisor.Fill(f.Subject, policy.AgentAtWork...)
	default:
		return r.Advisor.Steps(f.Subject)
	}
}
