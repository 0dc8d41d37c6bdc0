package heal

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// act carries a plan out. Deletions start first, and the telling follows.
func (h *Healer) act(all patients) {
	h.steerHold()
	for _, p := range all {
		if p.verdict.Action == policy.Delete {
			p.verdict = h.gate(p, h.incident(p))
		}
	}
	for _, p := range all {
		if p.verdict.Action != policy.Ignore {
			h.tell(p, h.incident(p))
		}
	}
	h.followUp(all)
}

// gate is the one way to a pod's removal. It returns the verdict that stands.
func (h *Healer) gate(p *patient, in *incident) policy.Verdict {
	if in.running || !in.removedAt.IsZero() {
		return p.verdict
	}
	if verdict, wait := h.awaitHold(p); wait {
		return verdict
	}
	// Holds count their own rounds.
	this, direct := attempt{key: p.Pod.Workload(), born: p.Pod.Arrived, died: p.Ailments[0].Connection.Noticed}, len(p.restagings) == 0
	if verdict, open := h.breaker.open(this, h.now); open && direct {
		h.wakeAt(verdict.Until)
		return verdict
	}
	h.wakeAt(in.retryAt)
	due := !h.now.Before(in.retryAt) || in.outdated != "" && in.outdated != p.Pod.ResourceVersion
	if due && h.removing < h.Parallel {
		if direct {
			h.breaker.count(this, h.now)
		}
		h.remove(p, in)
	}
	if in.refusal != nil {
		return *in.refusal
	}
	return p.verdict
}

func (h *Healer) remove(p *patient, in *incident) {
	r := removal{pod: p.Pod, evict: h.cfg.Method == config.Evict, mark: p.Job == policy.JobIgnoresDisruption}
	if grace := policy.Grace(p.Pod, h.cfg); grace != p.Pod.Grace {
		r.grace = new(int64(grace / time.Second))
	}
	in.Case, in.running, in.evicted, in.staged = p.Case, true, r.evict, len(p.restagings) > 0
	if in.askedAt.IsZero() {
		in.askedAt = h.now
	}
	h.removing++
	h.request(func(ctx context.Context) error { return r.send(ctx, h.Client) }, func(err error) {
		h.removing--
		in.running, in.outdated, in.refusal = false, "", nil
		if err == nil {
			h.noteRemoved(in)
			return
		}
		in.failures++
		in.retryAt = time.Now().Add(retryPause(in.failures))
		switch {
		case apierrors.IsNotFound(err) || apierrors.IsConflict(err):
			// The pod has gone, changed or been replaced. The informer will say which.
			in.outdated, in.retryAt = r.pod.ResourceVersion, time.Now().Add(5*time.Second)
			return
		case r.evict && budgetRefused(err):
			in.refusal = &policy.Verdict{Action: policy.Spare, Reason: policy.EvictionRefused, Detail: quote(err)}
		case apierrors.IsForbidden(err) || apierrors.IsInvalid(err):
			in.refusal = &policy.Verdict{Action: policy.Spare, Reason: policy.APIRefused, Detail: quote(err)}
		case !apierrors.IsTooManyRequests(err):
			in.unsure = true
		}
		if seconds, asked := apierrors.SuggestsClientDelay(err); asked && seconds > 0 {
			in.retryAt = time.Now().Add(max(retryPause(in.failures), time.Duration(min(seconds, 30))*time.Second))
		}
		h.Reporter.Failed(fmt.Errorf("remove pod %s: %w", r.pod, err), in.failures == 1)
	})
}

func (h *Healer) noteRemoved(in *incident) {
	in.removedAt, in.outcome = time.Now(), ""
	h.Reporter.Removed(in.Case, in.evicted, in.staged)
}

// budgetRefused tells a disruption budget from a busy API server. Two budgets on one pod give a 500.
func budgetRefused(err error) bool {
	return apierrors.HasStatusCause(err, "DisruptionBudget") || err != nil && strings.Contains(err.Error(), "PodDisruptionBudget")
}

// quote keeps an error from outside on one line.
func quote(err error) string { return fmt.Sprintf("%.300q", err.Error()) }

// tell reports a verdict when it differs from the last one on the pod.
func (h *Healer) tell(p *patient, in *incident) {
	if !in.removedAt.IsZero() {
		return
	}
	in.Case, in.verdict, in.clearSince = p.Case, p.verdict, time.Time{}
	for _, a := range p.Ailments {
		if a.Dead() && !h.counted[a.Connection.ID] && !a.Staged && !p.Pod.Finished && p.verdict.Reason != policy.MayFinish {
			h.counted[a.Connection.ID] = true
			h.Reporter.Died(a.Connection, a.Volume.Driver)
		}
	}
	if p.verdict.Action == policy.Delete || in.told[told{p.verdict.Action, p.verdict.Reason}] {
		return
	}
	in.told[told{p.verdict.Action, p.verdict.Reason}] = true
	if p.verdict.Action == policy.Wait {
		h.Reporter.Waiting(p.Case, p.verdict)
		return
	}
	h.Reporter.Spared(p.Case, p.verdict, len(p.restagings) > 0)
	if p.verdict.NeedsPerson() {
		h.end(in, report.NeedsPerson, h.now, "")
	}
}

// removal is one graceful deletion or eviction.
type removal struct {
	pod   *policy.Pod
	grace *int64 // nil for the pod's own
	evict bool
	mark  bool // as a target of disruption, which an eviction does by itself
	trial bool // the API server only says whether it would evict
}

// send removes the pod only if it is still the one that was decided on. The UID
// spares a new pod of the same name; the resource version spares one that was
// annotated, finished or deleted while the informer lagged.
func (r removal) send(ctx context.Context, client rest.Interface) error {
	pod := r.pod
	options := &metav1.DeleteOptions{GracePeriodSeconds: r.grace, Preconditions: metav1.NewUIDPreconditions(pod.UID)}
	if pod.ResourceVersion != "" {
		options.Preconditions.ResourceVersion = &pod.ResourceVersion
	}
	switch {
	case r.evict:
		// The version is checked in a trial: a conflict in earnest would still use up the disruption budget.
		options.DryRun = []string{metav1.DryRunAll}
		if err := r.postEviction(ctx, client, options); err != nil || r.trial {
			return err
		}
		options.DryRun, options.Preconditions.ResourceVersion = nil, nil
		return r.postEviction(ctx, client, options)
	case r.mark:
		patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"resourceVersion":%q},"status":{"conditions":[{"type":"DisruptionTarget","status":"True",`+
			`"reason":"FuseMountDead","message":"fusewatch is deleting the pod: a FUSE volume of its is dead","lastTransitionTime":%q}]}}`,
			pod.UID, pod.ResourceVersion, time.Now().UTC().Format(time.RFC3339))
		if err := r.on(client.Patch(types.StrategicMergePatchType)).SubResource("status").Body(patch).Do(ctx).Error(); err != nil {
			return err
		}
		options.Preconditions.ResourceVersion = nil
	}
	return r.on(client.Delete()).Body(options).Do(ctx).Error()
}

// on switches client-go's own retries off: they would act on a verdict that is no longer current.
func (r removal) on(request *rest.Request) *rest.Request {
	return request.Namespace(r.pod.Namespace).Resource("pods").Name(r.pod.Name).MaxRetries(0)
}

func (r removal) postEviction(ctx context.Context, client rest.Interface, options *metav1.DeleteOptions) error {
	body, err := json.Marshal(options)
	if err != nil {
		return err
	}
	eviction := fmt.Appendf(nil, `{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":%q},"deleteOptions":%s}`, r.pod.Name, body)
	return r.on(client.Post()).SubResource("eviction").SetHeader("Content-Type", runtime.ContentTypeJSON).Body(eviction).Do(ctx).Error()
}
