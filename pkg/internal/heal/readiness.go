package heal

import (
	"context"
	"errors"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var errGateUnchanged = errors.New("the write was accepted, but the pod's condition has not changed")

// readiness is the work on one pod's readiness gate. It lasts until the informer shows the gate as wanted.
type readiness struct {
	attempts
	want     policy.Readiness
	since    time.Time
	accepted bool // the API server accepted the last write
	trouble  policy.Trouble
	told     bool
}

// keepGates keeps each declared readiness gate level with its pod's mounts, and so also undoes a write that was committed late.
func (h *Healer) keepGates() {
	unlevel := map[fault.PodUID]*readiness{}
	for _, pod := range h.Pods.All() {
		if pod.Readiness == policy.NoGate || pod.Terminating() || pod.Finished {
			continue
		}
		want := h.readinessFor(pod)
		if want == pod.Readiness {
			continue
		}
		r := h.work.gates[pod.Key]
		if r == nil || r.want != want {
			r = &readiness{want: want, since: h.pass.Now}
		}
		unlevel[pod.Key] = r
		if h.gateIsDue(pod, r) {
			h.writeGate(pod, r)
		}
	}
	h.work.gates = unlevel
}

// readinessFor returns what a pod's gate should say. In a dry run that is True: otherwise a new pod
// that declares the gate would never be Ready, and pausing the agent would not put a pod back in its Service.
func (h *Healer) readinessFor(pod *policy.Pod) policy.Readiness {
	c, in := h.pass.plan.Cases[pod.Key], h.cases.incidents[pod.Key]
	switch {
	// An agent that someone runs with --dry-run must not fight the node's own.
	case h.pass.Config.DryRun && (!h.Config.AlwaysDryRun() || pod.Readiness != policy.GateFalse):
		return policy.GateTrue
	case c != nil && c.Broken():
		return policy.GateFalse
	case pod.Readiness == policy.GateFalse && (h.awaitsFirstProbe(pod) || c == nil && in != nil):
		return policy.GateFalse // its repair is yet to be verified
	default:
		return policy.GateTrue
	}
}

func (h *Healer) gateIsDue(pod *policy.Pod, r *readiness) bool {
	switch {
	case r.want == policy.GateFalse && !h.pass.passed(r.since.Add(gateDelay)):
		return false
	case pod.Readiness == policy.GateFalse && !h.seenSince(r.since.Add(settleTime)):
		return false // an agent that has just started may not have read the containers' mounts yet
	default:
		return r.due(&h.pass) && h.requests.gating < h.Parallel
	}
}

func (h *Healer) writeGate(pod *policy.Pod, r *readiness) {
	sent, want := h.pass.Now, r.want
	if r.accepted {
		r.trouble = pods.TroubleAfter(r.trouble, errGateUnchanged, r.since)
	}
	if verdict := r.trouble.Verdict(policy.LookingUp, sent); verdict.NeedsPerson() && !r.told {
		r.told = true
		h.Reporter.GateFailed(pod, want, r.trouble)
	}
	r.running = true
	h.requests.gating++
	h.requests.start(func(ctx context.Context) error { return pods.SetReadiness(ctx, h.Client, pod, want) }, func(err error) {
		h.requests.gating--
		r.running, r.accepted = false, err == nil
		if r.accepted {
			r.retryAt = time.Now().Add(lastRetry)
			return
		}
		r.failed()
		r.trouble = pods.TroubleAfter(r.trouble, err, sent)
		h.Reporter.Failed(err, r.failures == 1)
	})
}
