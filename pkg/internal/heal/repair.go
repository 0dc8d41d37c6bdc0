package heal

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Repairs repairs mounts in place. See hostmount.Changer.
type Repairs interface {
	Reattach(context.Context, fault.Reattach) ([]fault.Holder, error)
	Remount(context.Context, fault.Remount) (fault.Remounted, error)
	Unseal(context.Context) error
}

// repair is what the agent remembers of one pod's repairs in place. It lasts as long as the pod.
type repair struct {
	policy.RepairProgress
	reattach *reattach
	// verified is when the pod's containers were last seen to have only live mounts.
	verified time.Time
	// doubted is when a fault was last added to Unverified, or the pod was last in the plan.
	doubted time.Time
	// repeats counts the reattaches in a row that have left the same fault.
	repeats int
	// failures counts the failed steps of this incident. passingSince is when the steps began to fail with fault.ErrTryAgain.
	failures     int
	passingSince time.Time
	// rounds counts the remounts whose daemon has not lasted, the last of which ended at lastRemount.
	rounds      int
	lastRemount time.Time
	// unswapped counts each volume's remounts since the last reattach.
	unswapped map[fault.Volume]int
}

// reattach is one run of the helper. Its result counts once the snapshot shows it.
type reattach struct {
	user         policy.RepairUser
	began, ended time.Time
	holders      []fault.Holder
	err          error
}

var errStillDead = errors.New("a container still has the dead mount after it was swapped")

func (h *Healer) repairOf(pod fault.PodUID) *repair {
	if h.work.repairs[pod] == nil {
		h.work.repairs[pod] = &repair{}
	}
	return h.work.repairs[pod]
}

// repairProgress takes the results of the steps that have ended, and tells the plan how far each repair has come.
func (h *Healer) repairProgress() (map[fault.PodUID]policy.RepairProgress, map[fault.Volume]bool) {
	h.concludeRemounts()
	maps.DeleteFunc(h.work.repairs, func(pod fault.PodUID, r *repair) bool { return h.Pods.Get(pod) == nil && r.reattach == nil })
	all, staging := map[fault.PodUID]policy.RepairProgress{}, map[fault.Volume]bool{}
	for pod, r := range h.work.repairs {
		if run := r.reattach; run != nil && !run.ended.IsZero() && h.seenSince(lookAgainAt(run.ended, run.err)) {
			r.reattach = nil
			h.concludeReattach(r, run)
		}
		if r.Stage == policy.Remounted && h.pass.passed(r.Since.Add(remountedTime)) {
			r.Stage = policy.Unrepaired
		}
		progress := r.RepairProgress
		h.pass.wakeAt(r.RetryAt)
		if r.reattach != nil {
			progress.Running = policy.Reattach
		}
		all[pod] = progress
	}
	for volume, m := range h.work.remounts {
		if !m.hasCalled() {
			continue
		}
		staging[volume] = m.plan.Stages
		for _, user := range m.plan.Users {
			progress := all[user.Pod.Key]
			progress.Running, progress.Stage = policy.Remount, policy.Unrepaired
			all[user.Pod.Key] = progress
		}
	}
	return all, staging
}

// lookAgainAt puts a pause after a failure that may pass.
func lookAgainAt(ended time.Time, err error) time.Time {
	if errors.Is(err, fault.ErrTryAgain) {
		return ended.Add(changePause)
	}
	return ended
}

// noteHoldups marks each pod whose deletion is refused or backed off, so that the next plan can repair the pod in place instead.
func (h *Healer) noteHoldups() {
	for _, w := range h.pass.plan.Work {
		for _, c := range w.Cases {
			if holdup := h.pass.holdups[c.Pod.Key]; holdup.NeedsPerson() && holdup.Reason != policy.DryRun && !h.repairOf(c.Pod.Key).HeldUp {
				h.repairOf(c.Pod.Key).HeldUp = true
				h.pass.soon()
			}
		}
	}
}

func (h *Healer) reattachPods(admitted []policy.Work) {
	running := 0
	for _, r := range h.work.repairs {
		if r.reattach != nil && r.reattach.ended.IsZero() {
			running++
		}
	}
	for _, w := range admitted {
		if w.Kind != policy.Reattach || running == maxHelpers {
			continue
		}
		r := h.repairOf(w.Repair.Reattach.Pod)
		if r.reattach != nil {
			continue
		}
		run := &reattach{user: w.Repair.Users[0], began: h.pass.Now}
		r.reattach, running = run, running+1
		var holders []fault.Holder
		h.requests.start(func(ctx context.Context) (err error) {
			holders, err = h.Repairs.Reattach(ctx, w.Repair.Reattach)
			return err
		}, func(err error) { run.ended, run.holders, run.err = time.Now(), holders, err })
	}
}

func (h *Healer) concludeReattach(r *repair, run *reattach) {
	now := h.pass.Now
	sameDeath := fault.NoNewConnection(run.user.Broken, r.Faults)
	r.repeats++
	if r.verified.IsZero() || r.Stage != policy.Unrepaired || !sameDeath {
		r.repeats = 0
	}
	if run.err == nil {
		r.Unverified, r.unswapped = without(r.Unverified, run.user.Broken), nil
	}
	r.Looked = run.began
	wasLingering := r.Stage == policy.Lingering && sameDeath
	switch {
	case wasLingering && (run.err != nil || len(run.holders) > 0):
		r.RetryAt = now.Add(min(max(now.Sub(r.Since)/2, holderPoll), slowPoll))
	case run.err != nil:
		r.doubt(run.user.Broken, now) // the helper may have got as far as its swaps
		h.stepFailed(r, run.user, policy.Reattach, run.err)
	case len(run.holders) > 0:
		r.Stage, r.Since, r.RetryAt = policy.Lingering, now, now.Add(holderPoll)
		r.Faults, r.Why = inContainers(run.user.Broken), describeHolders(run.holders)
		h.Reporter.RepairStep(policy.Reattach)
	case r.repeats >= promptRounds:
		h.stepFailed(r, run.user, policy.Reattach, errStillDead)
	default:
		r.Stage, r.Faults, r.verified, r.passingSince = policy.Unrepaired, run.user.Broken, run.ended, time.Time{}
		if !wasLingering {
			h.Reporter.RepairStep(policy.Reattach)
		}
	}
}

// doubt adds faults to Unverified, where they stay until a reattach has looked at the pod's processes.
// If a process is known to keep an earlier dead mount, that fault is added too.
func (r *repair) doubt(faults []fault.Fault, now time.Time) {
	if r.Stage == policy.Lingering {
		faults = slices.Concat(faults, without(r.Faults, faults))
	}
	if len(faults) > 0 {
		r.Unverified, r.doubted = slices.Concat(inContainers(faults), without(r.Unverified, faults)), now
	}
}

// dropDoubts forgets the unverified faults of a pod that has been out of the plan for remountedTime.
// No reattach has confirmed that pod's repair, so it is not reported as repaired in place.
func (h *Healer) dropDoubts() {
	for pod, r := range h.work.repairs {
		if h.pass.plan.Cases[pod] != nil {
			r.doubted = h.pass.Now
		}
		if len(r.Unverified) > 0 && h.pass.passed(policy.Latest(r.doubted, r.RetryAt).Add(remountedTime)) {
			r.Unverified, r.verified = nil, time.Time{}
			h.pass.soon()
		}
	}
}

func without(these, those []fault.Fault) []fault.Fault {
	return slices.DeleteFunc(slices.Clone(these), func(f fault.Fault) bool { return slices.ContainsFunc(those, f.Same) })
}

// inContainers returns faults as they are once the host has a live mount.
func inContainers(faults []fault.Fault) []fault.Fault {
	faults = slices.Clone(faults)
	for i := range faults {
		faults[i].Where, faults[i].Supply = fault.InContainer, fault.Fresh
	}
	return faults
}

func describeHolders(holders []fault.Holder) string {
	var all []string
	for _, holder := range holders {
		all = append(all, holder.String())
	}
	return strings.Join(all, "; ")
}

// stepFailed hands a pod to the other remedies, unless the failure may pass and has not lasted.
func (h *Healer) stepFailed(r *repair, user policy.RepairUser, step policy.WorkKind, err error) {
	now := h.pass.Now
	if errors.Is(err, fault.ErrTryAgain) {
		if r.passingSince.IsZero() {
			r.passingSince = now
		}
		if now.Sub(r.passingSince) < repairPatience {
			return
		}
	}
	why := "the " + string(step) + " failed: " + err.Error()
	h.Reporter.RepairFailed(*user.Case, step, why, r.failures == 0 || r.Failed != step)
	r.doubt(nil, now)
	r.Stage, r.Since, r.Failed, r.Why = policy.RepairFailed, now, step, why
	r.RetryAt, r.passingSince = now.Add(wake.Doubled(firstBackoff, maxBackoff, r.failures)), time.Time{}
	r.failures++
}

// repairUnderWay reports whether a pod that has no fault in the snapshot may yet turn out to have one.
func (h *Healer) repairUnderWay(pod fault.PodUID) bool {
	progress := h.pass.Repairs[pod]
	return progress.Running != "" || len(progress.Unverified) > 0
}

// forgetIncident keeps only what backs off the next remount.
func (h *Healer) forgetIncident(pod fault.PodUID) {
	if r := h.work.repairs[pod]; r != nil && r.reattach == nil {
		*r = repair{RepairProgress: policy.RepairProgress{BackOffUntil: r.BackOffUntil}, rounds: r.rounds, lastRemount: r.lastRemount}
	}
}
