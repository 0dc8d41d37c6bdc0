package heal

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// teardown frees a stopped pod that kubelet cannot unmount. Some drivers fail on a dead mount, some on none, and some on both.
type teardown struct {
	*board
	pod *policy.Pod
}

var errSpared = errors.New("the pod's mounts may no longer be changed")

func (b *board) tearDown(ctx context.Context, key jobKey) {
	if _, planned := b.work[key]; !planned {
		return
	}
	t := teardown{b, b.work[key].Teardown.Pod}
	ctx, stop := b.endOn(ctx, func() error {
		if plan := t.planned(); plan != nil && plan.Verdict.Action != policy.Clear {
			return errSpared
		}
		return nil
	})
	defer stop()

	if !t.isStuckAfter(ctx, unmountTime) {
		return
	}
	t.remedy(ctx, fault.DeadMount, fault.Clear)
	if !t.isStuckAfter(ctx, unmountTime+retryMargin) || t.has(fault.DeadMount) {
		return
	}
	t.remedy(ctx, fault.EmptyTarget, fault.Fill)
	// The driver has not taken the plug by kubelet's slowest retry, so the plug must not stay.
	if t.within(ctx, kubeletsLongestPause, t.hasNews) || !t.isStuckAfter(ctx, 0) {
		return
	}
	t.remedy(ctx, fault.TargetPlug, fault.Clear)
	t.within(ctx, teardownPause, t.hasNews)
}

// planned is nil while the pod has nothing left over.
func (t teardown) planned() *policy.Teardown { return t.scene.Plan.Teardowns[t.pod.Key] }

func (t teardown) has(kind fault.LeftoverKind) bool {
	return t.planned() != nil && len(t.planned().Of(kind)) > 0
}

// hasNews reports whether the pod has gone, or has another dead mount, which gets a job of its own.
func (t teardown) hasNews() bool {
	return t.has(fault.DeadMount) || t.planned() == nil && t.Pods.Get(t.pod.Key) == nil
}

// isStuckAfter gives kubelet some time, and reports whether a new look still shows something in its way.
func (t teardown) isStuckAfter(ctx context.Context, patience time.Duration) bool {
	t.sleep(ctx, patience)
	// Any pod that stops can come this far, so one that has gone costs no survey.
	if t.planned() == nil {
		return false
	}
	asked := time.Now()
	for t.look(ctx) == nil && t.planned() != nil {
		// Not every survey reads the running containers.
		if !t.scene.Snapshot.Containers.Read.Before(asked) {
			return true
		}
		t.sleep(ctx, foldersPoll)
	}
	return false
}

// remedy changes all of the pod's leftovers of one kind, and tries again for a while if that fails.
func (t teardown) remedy(ctx context.Context, kind fault.LeftoverKind, action fault.MountAction) {
	t.scene.Helped[t.pod.Key] = nil
	for tries := 0; t.has(kind) && tries < changeTries; tries++ {
		err := t.changeMounts(ctx, []*policy.Pod{t.pod}, t.audience(action), func() []fault.MountChange { return t.changes(kind, action) })
		if ctx.Err() != nil {
			return
		}
		if t.scene.Helped[t.pod.Key] = err; err != nil {
			if tries == 0 {
				t.Log.Warn("cannot change a stopped pod's mounts; trying again", "pod", t.pod.String(), "error", err)
			}
			t.sleep(ctx, changePause)
		}
		// Another dead mount may have been beneath the first. A directory that was set aside needs no plug.
		if t.look(ctx) != nil || err == nil && action == fault.Fill {
			return
		}
	}
}

// audience has no Event for a clear from a pod that the agent has removed: a busy kubelet is helped so with every pod.
func (t teardown) audience(action fault.MountAction) report.Audience {
	if action == fault.Clear && t.scene.Removals[t.pod.Key] != nil {
		return report.OnlyLog
	}
	return report.OnlyPods
}

// changes leaves out a mount inside another, which cannot be reached and goes along.
func (t teardown) changes(kind fault.LeftoverKind, action fault.MountAction) (changes []fault.MountChange) {
	if !t.has(kind) {
		return nil
	}
	leftovers := t.planned().Of(kind)
	for _, l := range leftovers {
		encloses := func(other fault.Leftover) bool { return other.Path != l.Path && fault.Within(l.Path, other.Path) }
		if !slices.ContainsFunc(leftovers, encloses) {
			changes = append(changes, fault.MountChange{Action: action, Path: l.Path, Device: l.Device})
		}
	}
	return changes
}
