package heal

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// repair gives the running pods of one volume a live mount: it has the driver remount if the host has none, and then swaps.
// Once its helper has started, only its time limit ends it: a volume that is left halfway is worse off than before.
func (b *board) repair(ctx context.Context, key jobKey) {
	// The longer a driver has been failing, the less likely it is to be ready in the next moment.
	if tryingSince := b.tryRepair(ctx, key); !tryingSince.IsZero() {
		b.sleep(ctx, min(max(time.Since(tryingSince)/repairShare, firstRetry), repairPause))
	}
}

// attempt is one try at the repair of a volume, and what has come of it.
type attempt struct {
	fault.Repaired
	kind  policy.WorkKind
	began time.Time
	// ofAll is for the pods that have no result of their own.
	ofAll fault.Failure
	// quiet is set if a failure gets no Event of its own.
	quiet bool
}

// tryRepair returns since when pods have met failures that may pass, or zero if none has.
func (b *board) tryRepair(ctx context.Context, key jobKey) (tryingSince time.Time) {
	plan, what, release, err := b.prepareRepair(ctx, key)
	if plan == nil {
		return tryingSince
	}
	b.markRunning(plan, 1)
	defer b.markRunning(plan, -1)

	a, unsent := attempt{kind: key.kind, began: time.Now()}, err != nil
	if !unsent {
		a.Repaired, err = b.mend(ctx, what, release)
	}
	a.ofAll = fault.FailureOf(err)
	// A Secret that is not granted is worth no warning if the driver heals the pods by itself. If it does not, their Events name that.
	a.quiet = unsent && b.scene.Config.DriverSettings.Of(key.volume.Driver).Wait > 0
	for _, change := range a.SetAside {
		b.Reporter.MountChanged(change, plan.Pods(), report.PodsAndOwners)
	}
	if b.look(ctx) != nil {
		return tryingSince
	}
	if _, stillBroken := b.scene.Snapshot.Stagings[plan.Volume]; plan.Stages && !unsent && !stillBroken {
		b.scene.StagedAgain[plan.Volume] = time.Now()
	}
	for _, user := range plan.Users {
		if b.concludeRepair(user, a) {
			tryingSince = cmp.Or(b.scene.Repairs[user.Pod.Key].TryingSince, a.began)
		}
	}
	return tryingSince
}

// prepareRepair builds kubelet's requests, and waits for room for a helper. The plan is nil if the job has been dropped.
func (b *board) prepareRepair(ctx context.Context, key jobKey) (plan *policy.Repair, what fault.Repair, release func(), err error) {
	ctx, stop := b.whilePlanned(ctx, key)
	defer stop()
	if ctx.Err() != nil {
		return nil, what, nil, nil
	}
	read := b.work[key].Repair
	if key.kind == policy.Remount {
		what.Remount = &fault.Remount{}
		err = b.request(func(ctx context.Context) (err error) {
			*what.Remount, err = pods.Requests(ctx, b.Client, b.Node, read)
			return err
		})
	}
	if err == nil {
		release, _ = b.acquire(ctx, b.repairs, b.helpers)
	}
	if ctx.Err() != nil {
		return nil, what, nil, nil
	}
	if plan = b.work[key].Repair; err != nil {
		return plan, what, nil, err
	}
	// The requests were made for one kind of remount. A pod that the plan has added since gets the next one.
	if plan.Stages != read.Stages {
		release()
		return nil, what, nil, nil
	}
	if what.Remount != nil {
		isNew := func(user policy.RepairUser) bool { return !read.Has(user.Pod.Key) }
		plan = &policy.Repair{Volume: plan.Volume, Stages: plan.Stages, Users: slices.DeleteFunc(slices.Clone(plan.Users), isNew)}
		what.Remount.Endpoint = b.scene.Snapshot.Drivers[key.volume.Driver].Endpoint
		what.Remount.Targets = slices.DeleteFunc(what.Remount.Targets, func(t fault.Target) bool { return !plan.Has(t.Pod) })
	}
	for _, user := range plan.Users {
		if len(user.Reattach.Swaps) > 0 {
			what.Reattaches = append(what.Reattaches, user.Reattach)
		}
	}
	return plan, what, release, nil
}

// markRunning keeps the plan from giving the pods, or a volume that is being staged, to another job.
func (b *board) markRunning(plan *policy.Repair, change int) {
	for _, user := range plan.Users {
		b.updateRepair(user.Pod.Key, func(p *policy.RepairProgress) { p.Running += change })
	}
	if plan.Stages && change > 0 {
		b.scene.Remounting[plan.Volume] = true
	} else if plan.Stages {
		delete(b.scene.Remounting, plan.Volume)
	}
}

func (b *board) updateRepair(pod fault.PodUID, change func(*policy.RepairProgress)) {
	progress := b.scene.Repairs[pod]
	change(&progress)
	b.scene.Repairs[pod] = progress
	b.replan.Raise()
}

// mend leaves the guard to plug what a remount has left bare, and to lift its seals, however that ends. It releases the helper's place.
func (b *board) mend(ctx context.Context, what fault.Repair, release func()) (result fault.Repaired, err error) {
	release = sync.OnceFunc(release)
	defer release()
	if what.Remount == nil {
		return b.runHelper(what)
	}
	targets := what.Remount.Targets
	if len(targets) == 0 {
		return result, fmt.Errorf("the API server no longer has the volume's pods as the agent knows them: %w", fault.ErrTryAgain)
	}
	b.bared[what.Remount.Volume] = time.Now()
	b.unlocked(func() { b.Guard.Claim(targets) })
	defer b.unlocked(func() { b.Guard.Release(targets) })
	b.orderGuard()
	if b.save(); ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	if !what.Remount.IsByKubelet() {
		return b.runHelper(what)
	}
	result, err = b.runHelper(fault.Repair{Remount: what.Remount})
	if release(); err == nil {
		b.republish(ctx, what, &result)
	}
	return result, err
}

func (b *board) runHelper(what fault.Repair) (result fault.Repaired, err error) {
	b.unlocked(func() {
		defer b.Faults.Yield()()
		ctx, cancel := context.WithTimeout(b.requests, repairTime)
		defer cancel()
		result, err = b.Mounts.Repair(ctx, what)
	})
	return result, err
}

// concludeRepair records what has come of one pod, and reports whether it has met a failure that may pass.
func (b *board) concludeRepair(user policy.RepairUser, a attempt) (tryAgain bool) {
	key, now := user.Pod.Key, time.Now()
	progress := b.scene.Repairs[key]
	defer func() { b.scene.Repairs[key] = progress }()

	step, failure := a.kind, a.ofAll
	if remounted, tried := a.Remounted[key]; tried && remounted.Text == "" {
		b.Reporter.RepairStep(policy.Remount)
		countRemount(&progress, user, now)
	} else if tried {
		failure = remounted
	}
	if reattached, tried := a.Reattached[key]; tried {
		if step, failure = policy.Reattach, reattached; failure.Text == "" && b.stillHasDeadMount(user) {
			failure = fault.Failure{Text: "a container still has the dead mount after it was swapped", TryAgain: true}
			progress.Worked = now // a later look may show that it has, and then no second try follows
		} else if failure.Text == "" {
			b.Reporter.RepairStep(policy.Reattach)
		}
	}

	_, remounted := a.Remounted[key]
	switch {
	case failure.Text == "" && !remounted && a.kind == policy.Remount:
		return true // the helper has not got round to it, or the API server has it as ending
	case failure.Text == "":
		if progress.TryingSince = (time.Time{}); !user.Replaced {
			progress.Worked = now
		}
	case failure.TryAgain && now.Sub(cmp.Or(progress.TryingSince, a.began)) < repairPatience:
		progress.TryingSince = cmp.Or(progress.TryingSince, a.began)
		return true
	default:
		why := "the " + string(step) + " failed: " + failure.Text
		if !a.quiet {
			b.Reporter.RepairFailed(*user.Case, step, why, progress.Failures == 0 || progress.Failed != step)
		}
		pause := policy.BackOff(progress.Failures)
		if progress.Ungranted = failure.Ungranted; failure.Ungranted.Name != "" {
			pause = min(pause, grantPause)
		}
		progress.Failed, progress.Why, progress.RetryAt = step, why, now.Add(pause)
		progress.Failures, progress.TryingSince = progress.Failures+1, time.Time{}
		progress.RestartIsFutile = progress.RestartIsFutile || failure.NeedsNewPod
	}
	return false
}

func (b *board) stillHasDeadMount(user policy.RepairUser) bool {
	c := b.scene.Plan.Cases[user.Pod.Key]
	return c != nil && slices.ContainsFunc(c.Faults, func(f fault.Fault) bool {
		return f.Kept.By == "" && slices.ContainsFunc(user.Broken, f.Same)
	})
}

// countRemount backs off the next one if the daemons do not last.
func countRemount(progress *policy.RepairProgress, user policy.RepairUser, now time.Time) {
	died := slices.MaxFunc(user.Broken, func(a, b fault.Fault) int { return a.Noticed.Compare(b.Noticed) }).Noticed
	if died.Sub(progress.LastRemount) > policy.StableTime {
		progress.Remounts = 0
	}
	// One death that takes several of a pod's volumes is one round.
	if len(user.Reattach.Swaps) > 0 || died.After(progress.LastRemount) {
		progress.Remounts++
	}
	if progress.LastRemount = now; progress.Remounts >= promptRemounts {
		progress.BackOffUntil = now.Add(wake.Doubled(firstRemountPause, lastRemountPause, progress.Remounts-promptRemounts))
	}
}
