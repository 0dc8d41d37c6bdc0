package heal

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
)

// republish is the rest of a remount for a driver that has requiresRepublish. kubelet publishes the bare targets, with tokens
// and Secrets that the agent never sees, and each pod is reattached as soon as it has its mount. The seals stay meanwhile:
// after a publish that fails, kubelet would remove a bare target along with its record, and could then never unpublish it.
func (b *board) republish(ctx context.Context, what fault.Repair, result *fault.Repaired) {
	waiting := slices.DeleteFunc(slices.Clone(what.Remount.Targets), func(t fault.Target) bool {
		return !t.Republish || !result.Remounted.Worked(t.Pod)
	})
	result.Reattached = fault.Results{}
	isSettled := func(t fault.Target) bool { return b.isMounted(t) || b.isEnding(t) }
	hasNews := func() bool { return b.scene.Paused() || slices.ContainsFunc(waiting, isSettled) }
	// kubelet publishes a volume for one pod at a time, so the patience counts from the last that it has served.
	served, prompts := time.Now(), prompter{board: b}
	for len(waiting) > 0 && ctx.Err() == nil && !b.scene.Paused() {
		if !hasNews() && time.Since(served) >= prompts.patience() {
			break
		}
		prompts.repeat(waiting)
		if b.within(ctx, promptPause, hasNews) {
			settled := slices.DeleteFunc(slices.Clone(waiting), func(t fault.Target) bool { return !isSettled(t) })
			waiting = slices.DeleteFunc(waiting, isSettled)
			b.reattachRepublished(ctx, what, settled, result)
			served = time.Now()
		}
	}
	for _, t := range waiting {
		if b.scene.Paused() {
			delete(result.Remounted, t.Pod)
		} else {
			result.Remounted[t.Pod] = fault.Failure{Text: fmt.Sprintf("kubelet has not published the volume again within %v; the pod's FailedMount Events may say why", prompts.patience())}
		}
	}
}

// prompter makes kubelet sync pods at once.
type prompter struct {
	*board
	last      time.Time
	hasFailed bool
}

// patience is how long kubelet gets to publish.
func (p *prompter) patience() time.Duration {
	if p.hasFailed {
		return kubeletsLongestSync
	}
	return kubeletPatience
}

// repeat prompts every promptPause: a call of kubelet's that was under way may have found the dead mount, and used the last prompt up.
func (p *prompter) repeat(targets []fault.Target) {
	if time.Since(p.last) < promptPause {
		return
	}
	p.last = time.Now()
	for _, t := range targets {
		pod := p.Pods.Get(t.Pod)
		if pod == nil {
			continue
		}
		err := p.request(func(ctx context.Context) error { return pods.Prompt(ctx, p.Client, pod) })
		if err == nil || pods.Outdated(err) {
			continue
		}
		p.Reporter.Failed(err, !p.hasFailed)
		p.hasFailed = true
		// A pod's author can have a request refused, so that stops no other.
		if !pods.Refused(err) {
			return
		}
	}
}

// isMounted does not wait for the daemon's answer, since containers that follow the host have the mount already.
func (b *board) isMounted(t fault.Target) bool {
	isTarget := func(use fault.Use) bool { return use.Pod == t.Pod && use.IsTargetOf(t.Name) }
	return slices.ContainsFunc(b.scene.Snapshot.Connections, func(c *fault.Connection) bool {
		return c.State != fault.Dead && !c.Plug && slices.ContainsFunc(c.Uses, isTarget)
	})
}

func (b *board) isEnding(t fault.Target) bool {
	pod := b.Pods.Get(t.Pod)
	return pod == nil || pod.Terminating() || pod.Finished
}

// reattachRepublished gives the targets back to the guard afterwards, since a seal keeps a pod from ending.
func (b *board) reattachRepublished(ctx context.Context, what fault.Repair, settled []fault.Target, result *fault.Repaired) {
	defer b.unlocked(func() { b.Guard.Release(settled) })
	var next fault.Repair
	for _, t := range settled {
		if !b.isMounted(t) {
			delete(result.Remounted, t.Pod)
			continue
		}
		next.Republished = append(next.Republished, t)
		if i := slices.IndexFunc(what.Reattaches, func(r fault.Reattach) bool { return r.Pod == t.Pod }); i >= 0 {
			next.Reattaches = append(next.Reattaches, what.Reattaches[i])
		}
	}
	if len(next.Republished) == 0 {
		return
	}
	// A container that follows the host lacks its readOnly until this has run, so it does not queue behind drivers' calls.
	release, err := b.acquire(ctx, b.helpers)
	if err != nil {
		return
	}
	defer release()
	done, err := b.runHelper(next)
	maps.Copy(result.Remounted, done.Remounted)
	maps.Copy(result.Reattached, done.Reattached)
	for _, t := range next.Republished {
		if err != nil {
			result.Reattached[t.Pod] = fault.FailureOf(err)
		}
	}
}
