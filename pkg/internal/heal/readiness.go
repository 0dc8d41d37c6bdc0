package heal

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/incident"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var errGateUnchanged = errors.New("the write was accepted, but the pod's condition has not changed")

// readinessFor returns what a pod's gate should say. In a dry run that is True: otherwise a new pod
// that declares the gate would never be Ready, and pausing the agent would not put a pod back in its Service.
func (b *board) readinessFor(pod *policy.Pod) policy.Readiness {
	c := b.scene.Plan.Cases[pod.Key]
	switch {
	case pod.Readiness == policy.NoGate, pod.Terminating(), pod.Finished:
		return pod.Readiness
	// An agent that someone runs with --dry-run must not fight the node's own.
	case b.scene.Config.DryRun && (!b.Config.AlwaysDryRun() || pod.Readiness != policy.GateFalse):
		return policy.GateTrue
	case c != nil && c.Broken():
		return policy.GateFalse
	case pod.Readiness == policy.GateFalse && (incident.AwaitsFirstProbe(b.scene.Snapshot, pod.Key) || c == nil && b.incidents.IsOpen(pod.Key)):
		return policy.GateFalse // its repair is yet to be verified
	default:
		return policy.GateTrue
	}
}

// setGate writes a pod's readiness gate until the informer shows it as wanted. So it also undoes a write that was committed late.
func (b *board) setGate(ctx context.Context, key jobKey) {
	pod := b.Pods.Get(key.pod)
	if pod == nil {
		return
	}
	want := b.readinessFor(pod)
	ctx, stop := b.endOn(ctx, func() error {
		if now := b.Pods.Get(key.pod); now == nil || now.Readiness == want || b.readinessFor(now) != want {
			return errDropped
		}
		return nil
	})
	defer stop()
	// Most broken pods are deleted or repaired sooner. And an agent that has just started may not have read the containers' mounts yet.
	if want == policy.GateFalse || pod.Readiness == policy.GateFalse {
		b.sleep(ctx, gateDelay)
		_ = b.look(ctx)
	}
	var trouble policy.Trouble
	for failures, told := 0, false; want != pod.Readiness; {
		release, err := b.acquire(ctx, b.gateWrites)
		if err != nil {
			return
		}
		sent, pause := time.Now(), lastRetry
		err = b.request(func(ctx context.Context) error { return pods.SetReadiness(ctx, b.Client, pod, want) })
		if release(); err != nil {
			b.Reporter.Failed(err, failures == 0)
			pause, failures = retryPause(failures), failures+1
		}
		b.sleep(ctx, pause)
		trouble = pods.TroubleAfter(trouble, cmp.Or(err, errGateUnchanged), sent)
		if ctx.Err() == nil && !told && trouble.Verdict(policy.LookingUp, time.Now()).NeedsPerson() {
			told = true
			b.Reporter.GateFailed(pod, want, trouble)
		}
	}
}
