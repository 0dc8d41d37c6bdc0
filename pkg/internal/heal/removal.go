package heal

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var errIgnored = errors.New("the removal was accepted, but the pod is not terminating")

// removal tracks the attempts to remove one pod. It lasts as long as the pod's incident.
type removal struct {
	attempts
	of      policy.Case
	method  config.Method
	trouble policy.Trouble

	firstSent, accepted time.Time
	// reported is when the removal was first known to have happened, or zero.
	reported time.Time
	// inDoubtUntil is set once a request has ended in a way that may still remove the pod.
	inDoubtUntil time.Time
	// outdated is the resource version that the API server has called out of date.
	outdated string
}

// removePods sends the deletions that are due.
func (h *Healer) removePods(admitted []policy.Work) {
	for _, w := range admitted {
		for _, c := range w.Cases {
			if len(c.Stagings) > 0 && !h.coveredByTaint(c) {
				h.pass.holdups[c.Pod.Key] = h.pass.taint.Trouble.Verdict(policy.Restaging, h.pass.Now)
			} else {
				h.remove(c)
			}
		}
	}
}

func (h *Healer) remove(c *policy.Case) {
	p, key := &h.pass, c.Pod.Key
	r := h.work.removals[key]
	if r == nil {
		r = &removal{}
	}
	if !r.accepted.IsZero() {
		if !h.WholeNode || !p.passed(r.accepted.Add(removalCheck)) {
			return
		}
		r.accepted, r.trouble = time.Time{}, pods.TroubleAfter(r.trouble, errIgnored, r.firstSent)
	}
	if verdict := r.trouble.Verdict(policy.MountDead, p.Now); verdict.NeedsPerson() {
		p.holdups[key] = verdict
	} else {
		p.wakeAt(verdict.Until)
	}
	podChanged := r.outdated != "" && r.outdated != c.Pod.ResourceVersion
	if !r.running && (podChanged || r.due(p)) && h.requests.removing < h.Parallel {
		h.send(c, r)
	}
}

func (h *Healer) send(c *policy.Case, r *removal) {
	request, sent := pods.RemovalOf(c, h.pass.Config), h.pass.Now
	if r.firstSent.IsZero() {
		r.firstSent, h.work.removals[c.Pod.Key] = sent, r
		if len(c.Stagings) == 0 {
			h.work.breaker.count(h.roundOfPod(c), sent)
		}
	}
	r.of, r.method, r.running = *c, request.Method, true
	h.requests.removing++
	h.requests.start(func(ctx context.Context) error { return request.Send(ctx, h.Client) }, func(err error) {
		h.requests.removing--
		r.running, r.outdated = false, ""
		if err == nil {
			r.accepted = time.Now()
			h.reportRemoval(r)
			return
		}
		r.failed()
		r.trouble = pods.TroubleAfter(r.trouble, err, sent)
		if pods.Outdated(err) {
			// The informer will say what has become of the pod.
			r.outdated, r.retryAt = request.Pod.ResourceVersion, time.Now().Add(lastRetry)
			return
		}
		if pods.MayStillCommit(err) {
			r.inDoubtUntil = sent.Add(lateCommitTime)
		}
		if seconds, asked := apierrors.SuggestsClientDelay(err); asked {
			r.retryAt = policy.Latest(r.retryAt, time.Now().Add(min(time.Duration(seconds)*time.Second, maxRetryAfter)))
		}
		h.Reporter.Failed(err, r.failures == 1)
	})
}

func (h *Healer) reportRemoval(r *removal) {
	if r.reported.IsZero() {
		r.reported = time.Now()
		h.Reporter.Removed(r.of, r.method)
		if in := h.cases.incidents[r.of.Pod.Key]; in != nil {
			in.outcome = "" // a pod that was spared at first gets a second outcome
		}
	}
}

// removalPending reports whether a pod that seems to be running may yet turn out to be removed.
func (h *Healer) removalPending(pod *policy.Pod) bool {
	r := h.work.removals[pod.Key]
	if r == nil || pod.Terminating() {
		return false
	}
	return r.running || !h.pass.passed(policy.Latest(r.inDoubtUntil, r.accepted.Add(removalCheck)))
}
