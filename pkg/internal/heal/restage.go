package heal

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/incident"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// stagedRecord is what is remembered of a broken staged volume, for as long as it is broken or a job has it.
type stagedRecord struct {
	policy.Progress
	serial uint64
	// These are set while a job has it. staging is what the job set out to have unstaged.
	claim   *hold.Claim
	staging fault.Staging
	began   time.Time
}

// restage has kubelet unstage a volume, so that the next pod gets a new daemon.
type restage struct {
	*board
	*stagedRecord
	volume    fault.Volume
	users     map[fault.PodUID]*policy.Pod // all that there have been
	hadMounts bool                         // kubelet had the volume mounted for a pod
	clearErr  error
}

var (
	errRanOut = errors.New("the hold has run out")
	errHalted = errors.New("the agent is paused, a user is in the way, or the driver is down")
)

func (b *board) restage(ctx context.Context, key jobKey) {
	if _, planned := b.work[key]; !planned {
		return
	}
	r := b.newRestage(key.volume, b.staged[key.volume])
	if r.taintNode(ctx, key) != nil {
		r.release()
		return
	}
	b.rounds.Begin(b.scene.RoundOfVolume(r.planned()), time.Now())
	b.Reporter.Held()
	r.hold(ctx)
}

func (b *board) newRestage(volume fault.Volume, record *stagedRecord) *restage {
	record.claim, b.staged[volume] = b.Holder.Claim(volume), record
	return &restage{board: b, stagedRecord: record, volume: volume, users: map[fault.PodUID]*policy.Pod{}}
}

// taintNode is all that comes before the first deletion, so the plan can still drop the job.
func (r *restage) taintNode(ctx context.Context, key jobKey) error {
	ctx, stop := r.whilePlanned(ctx, key)
	defer stop()
	if !r.within(ctx, promptTurn, r.claim.HasTurn) {
		// Other nodes may use up a disruption budget meanwhile.
		if err := r.await(ctx, r.claim.HasTurn); err != nil {
			return err
		}
		if err := r.lookups.repeatTrials(r.board, r.work[key].Cases); err != nil {
			return err
		}
	}
	if err := r.await(ctx, func() bool { return hasAnswered(r.scene, r.planned()) }); err != nil {
		return err
	}
	if r.save(); ctx.Err() != nil {
		return context.Cause(ctx)
	}
	r.Deadline = r.planned().Verdict.Until
	r.claim.Taint(r.Deadline)
	if err := r.await(ctx, func() bool { return !r.claim.Seen().IsZero() }); err != nil {
		return err
	}
	// The hold's time counts from when the taint is on. If that has taken long, a second write makes up for it.
	r.Deadline = r.planned().Verdict.Until
	r.claim.Taint(r.Deadline)
	r.staging, r.began = r.planned().Staging, time.Now()
	r.save()
	return context.Cause(ctx)
}

// hasAnswered reports whether a volume's driver is known to work. A plugin that has stopped working can still accept connections.
func hasAnswered(s *incident.Scene, v *policy.StagedVolume) bool {
	answered := s.Snapshot.Drivers[v.Volume.Driver].Answered
	return v.AwaitsOnlyTheAPI() || !answered.Before(policy.Latest(v.Condition.Noticed, s.Now.Add(-answerAge)))
}

// hold goes on from the moment at which the node is tainted. The next agent begins here too.
func (r *restage) hold(ctx context.Context) {
	r.Stage, r.bared[r.volume] = policy.Holding, time.Now()
	holding, cancel := context.WithDeadlineCause(ctx, r.Deadline, errRanOut)
	defer cancel()
	holding, stop := r.endOn(holding, r.findObstacle)
	defer stop()

	err := r.unstage(holding)
	if errors.Is(err, errShutdown) {
		return // the taint and the journal's entry are for the next agent
	}
	defer r.release()
	r.Stage, r.Retained, r.Thorough = policy.Unstaged, fault.Staging{}, err != nil
	if err != nil {
		r.giveUp(ctx, err)
	}
	r.outlastRemovals(ctx)
}

// unstage is the manual's steps. It begins again if a pod lands, or another dead mount was beneath the first.
func (r *restage) unstage(ctx context.Context) error {
	if err := r.awaitPlan(ctx); err != nil {
		return err
	}
	for r.isBroken() {
		r.deleteUsers(ctx)
		r.clearIfLeft(ctx)
		if finished := r.awaitKubelet(ctx); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if finished {
			break
		}
	}
	return r.awaitDriver(ctx)
}

// planned is nil once the volume is no longer broken.
func (r *restage) planned() *policy.StagedVolume { return r.scene.Plan.StagedVolumes[r.volume] }

func (r *restage) isBroken() bool {
	_, broken := r.scene.Snapshot.Stagings[r.volume]
	return broken && r.planned() != nil
}

// isDeserted reports whether no pod has the volume, and the staging path offers some supply.
func (r *restage) isDeserted(supply fault.Supply) bool {
	return r.isBroken() && r.planned().Deserted() && r.planned().Supply == supply
}

// findObstacle also keeps the list of users, since it is asked after each pass.
func (r *restage) findObstacle() error {
	v := r.planned()
	if v == nil {
		return nil
	}
	for _, pod := range v.Users {
		r.users[pod.Key] = pod
	}
	r.hadMounts = r.hadMounts || len(v.Pods) > 0
	if r.scene.Paused() || v.Verdict.Action != policy.Delete {
		return errHalted
	}
	return nil
}

func (r *restage) allUsers() []*policy.Pod { return slices.Collect(maps.Values(r.users)) }

// deleteUsers waits while the plan has each user replaced, which it does for as long as the volume is Holding.
func (r *restage) deleteUsers(ctx context.Context) {
	_ = r.await(ctx, func() bool { return !r.isBroken() || r.planned().Deserted() })
}

// clearIfLeft detaches a dead staging mount that kubelet and the driver have had their time to remove.
func (r *restage) clearIfLeft(ctx context.Context) {
	gone := func() bool { return !r.isDeserted(fault.DeadShared) }
	if r.within(ctx, unstageTime, gone) {
		return
	}
	// The path is bare from the clear until kubelet has unstaged, so it must be certain that no pod waits for the volume.
	r.Thorough = true
	mayClear := func() bool {
		tainted := r.scene.Now.Sub(r.TaintSeen) < policy.LateCommitTime
		return !gone() && r.scene.MayChangeMounts() && r.planned().Unused && tainted && !r.Pods.Trouble().Failing()
	}
	if r.look(ctx) != nil || r.await(ctx, func() bool { return gone() || mayClear() }) != nil {
		return
	}
	err := r.changeMounts(ctx, r.allUsers(), report.OnlyOwners, func() []fault.MountChange {
		if !mayClear() {
			return nil
		}
		return []fault.MountChange{{Action: fault.Clear, Path: r.planned().Path, Device: r.planned().Condition.Device}}
	})
	if ctx.Err() != nil {
		return
	}
	if err != nil && r.clearErr == nil {
		r.Log.Warn("cannot clear a dead staging mount; trying again", "volume", r.volume.Handle, "error", err)
	}
	r.clearErr = err
	_ = r.look(ctx)
}

// awaitKubelet waits for the next change at the staging path. It reports whether kubelet has finished although its record is still there.
//
// kubelet counts a volume as unstaged, and yet keeps the record, if stat of the dead mount was answered
// from the kernel's cache or a new pod has failed on that mount. It then makes no further attempt.
func (r *restage) awaitKubelet(ctx context.Context) (finished bool) {
	if !r.isBroken() || r.planned().Supply == fault.DeadShared {
		return false
	}
	since, supply := time.Now(), r.planned().Supply
	changed := func() bool { return !r.isDeserted(supply) }
	quiet := min(since.Sub(r.planned().Vacant)+retryMargin, maxQuiet)
	if r.planned().Watched.After(r.began) {
		quiet = since.Sub(r.began) + retryMargin // kubelet may have been failing since before this agent could see it
	}
	if r.within(ctx, quiet, changed) || ctx.Err() != nil {
		return false
	}
	v := r.planned()
	failsStill, notBegun := v != nil && v.Tried.After(since), v != nil && r.hadMounts && v.Tried.Before(r.began)
	if r.isDeserted(fault.Bare) && !v.Watched.IsZero() && !failsStill && !notBegun {
		return true
	}
	_ = r.await(ctx, changed)
	return false
}

// awaitDriver is for a driver that keeps a mount for as long as the API server shows a use of the volume on this node.
func (r *restage) awaitDriver(ctx context.Context) error {
	settings := r.scene.Config.DriverSettings.Of(r.volume.Driver)
	if !settings.KeepsMount() {
		return nil
	}
	lingers := func(user *policy.Pod) bool {
		pod := r.Pods.Get(user.Key)
		return pod != nil && pod.Terminating() && !pod.Finished
	}
	r.Retained = fault.Staging{Volume: r.volume, Condition: r.staging.Condition, Supply: fault.Retained, DriversOwn: true}
	r.replan.Raise()
	return r.await(ctx, func() bool {
		attached := settings.HoldUntil == profile.Detach && (!r.taint.On() || slices.Contains(r.taint.Attached, r.volume))
		return isMountedLive(r.scene.Snapshot, r.volume) || !attached && !slices.ContainsFunc(r.allUsers(), lingers)
	})
}

// giveUp is for a hold that ends with its volume still broken.
func (r *restage) giveUp(ctx context.Context, cause error) {
	r.Stage = policy.Ended
	v := r.planned()
	if v == nil {
		return
	}
	notDeleted := func(pod *policy.Pod) bool { return !pod.Terminating() && pod.Arrived.Before(r.began) }
	if past := r.rounds[policy.Subject{Volume: r.volume}]; past != nil {
		if errors.Is(cause, errRanOut) {
			past.Last = time.Now() // the pause before the next round counts from here
		}
		if errors.Is(cause, errHalted) || slices.ContainsFunc(v.Users, notDeleted) {
			past.Connection = 0
		}
	}
	if errors.Is(cause, errRanOut) {
		r.Reporter.RestageFailed(report.Restage{Staging: v.Staging, Users: r.allUsers(), Left: v.Users, MayChange: r.scene.MayChangeMounts(), Err: r.clearErr})
	}
	if r.scene.Paused() && v.Supply != fault.DeadShared {
		if err := r.plugStaging(ctx, r.volume, r.allUsers()); err != nil {
			r.Log.Warn("cannot plug a bare staging directory", "volume", r.volume.Handle, "error", err)
		}
	}
}

// outlastRemovals keeps the taint on while a deletion can still arrive. An uninstall cannot wait for that.
func (r *restage) outlastRemovals(ctx context.Context) {
	pending := func(user *policy.Pod) bool {
		return r.scene.Removals[user.Key].Pending(r.Pods.Get(user.Key), time.Now())
	}
	if r.awaitPlan(ctx) == nil {
		r.within(ctx, policy.LateCommitTime, func() bool { return r.scene.Uninstalling || !slices.ContainsFunc(r.allUsers(), pending) })
	}
}

// release first takes the job out of the journal. A successor that resumed it would delete the pods that have landed since.
func (r *restage) release() {
	r.began, r.Deadline = time.Time{}, time.Time{}
	r.save()
	r.claim.Release()
	r.claim = nil
}
