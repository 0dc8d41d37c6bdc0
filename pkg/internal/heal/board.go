package heal

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/incident"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// board is what the loop and the jobs share. One of them runs at a time: each has the lock, except while it is in await or unlocked.
type board struct {
	Options
	Charge
	mu sync.Mutex

	// scene is the last pass: what was seen, what is remembered, and the plan. Jobs write into its maps, which outlast it.
	scene     *incident.Scene
	taint     hold.Status
	work      map[jobKey]policy.Work
	incidents *incident.Tracker
	lookups   lookups
	rounds    policy.Rounds
	staged    map[fault.Volume]*stagedRecord
	// bared has the volumes whose paths a job may have left with nothing mounted, and when each was last seen broken.
	bared map[fault.Volume]time.Time

	planned   chan struct{} // is closed after the next pass
	replan    wake.Signal
	obstacles map[*obstacle]bool
	// surveyDue is the latest time after which a job wants the mounts looked at.
	surveyDue time.Time

	// requests outlasts the jobs' context, so that a request or a CSI call that is under way can end.
	requests                                        context.Context
	helpers, repairs, changes, removals, gateWrites chan struct{} // the limits on those that run at once
	saving                                          saving
}

// jobKey names a job. No two with one name run at once.
type jobKey struct {
	kind       policy.WorkKind
	pod        fault.PodUID
	volume     fault.Volume
	connection uint64
	path       string
}

// errShutdown is the cause with which the jobs' context ends.
var errShutdown = errors.New("the agent is stopping")

// unlocked lets the others run during a call that may block.
func (b *board) unlocked(call func()) {
	b.mu.Unlock()
	defer b.mu.Lock()
	call()
}

// await returns once a condition holds, which is asked after each pass. Its error is the cause with which ctx has ended.
func (b *board) await(ctx context.Context, condition func() bool) error {
	for ctx.Err() == nil && !condition() {
		planned := b.planned
		b.unlocked(func() {
			select {
			case <-planned:
			case <-ctx.Done():
			}
		})
	}
	return context.Cause(ctx)
}

// within is await for at most some time, and reports whether the condition has come to hold.
func (b *board) within(ctx context.Context, limit time.Duration, condition func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return b.await(ctx, condition) == nil
}

func (b *board) sleep(ctx context.Context, pause time.Duration) {
	b.unlocked(func() { wake.Sleep(ctx, pause) })
}

// awaitPlan returns once there is a plan that knows what the job has written.
func (b *board) awaitPlan(ctx context.Context) error {
	last := b.scene
	b.replan.Raise()
	return b.await(ctx, func() bool { return b.scene != last })
}

// look returns once the plan rests on a survey that began after the call. A job believes that, and no answer.
func (b *board) look(ctx context.Context) error {
	asked := time.Now()
	b.surveyDue = asked
	b.replan.Raise()
	return b.await(ctx, func() bool { return !b.scene.Snapshot.Surveyed.Before(asked) })
}

// obstacle ends a job's context as soon as a plan shows a reason to.
type obstacle struct {
	find func() error
	end  context.CancelCauseFunc
}

// endOn returns a context that ends with the first error that find returns after a pass.
func (b *board) endOn(ctx context.Context, find func() error) (_ context.Context, stop func()) {
	ctx, end := context.WithCancelCause(ctx)
	o := &obstacle{find, end}
	b.obstacles[o] = true
	return ctx, func() {
		delete(b.obstacles, o)
		end(nil)
	}
}

var errDropped = errors.New("the plan no longer has the work")

// whilePlanned is for the time until a job's first effect.
func (b *board) whilePlanned(ctx context.Context, key jobKey) (_ context.Context, stop func()) {
	dropped := func() error {
		if _, planned := b.work[key]; !planned {
			return errDropped
		}
		return nil
	}
	ctx, stop = b.endOn(ctx, dropped)
	if dropped() != nil {
		stop()
	}
	return ctx, stop
}

// request makes one request to the API server or the detector.
func (b *board) request(send func(context.Context) error) (err error) {
	b.unlocked(func() {
		ctx, cancel := context.WithTimeout(b.requests, requestTimeout)
		defer cancel()
		err = send(ctx)
	})
	return err
}

// acquire waits for a place within each of some limits. With no error, the caller must call release.
func (b *board) acquire(ctx context.Context, limits ...chan struct{}) (release func(), err error) {
	var taken []chan struct{}
	b.unlocked(func() {
		for _, limit := range limits {
			select {
			case limit <- struct{}{}:
				taken = append(taken, limit)
			case <-ctx.Done():
			}
		}
	})
	release = func() {
		for _, limit := range taken {
			<-limit
		}
	}
	if ctx.Err() != nil {
		release()
	}
	return release, context.Cause(ctx)
}

// changeMounts has one helper make the changes that are due once there is room for it, and tells the pods of those that were needed.
func (b *board) changeMounts(ctx context.Context, users []*policy.Pod, ifRoutine report.Audience, due func() []fault.MountChange) error {
	release, err := b.acquire(ctx, b.changes, b.helpers)
	if err != nil {
		return err
	}
	defer release()
	changes := due()
	if len(changes) == 0 {
		return nil
	}
	var made []fault.MountChange
	err = b.request(func(ctx context.Context) (err error) {
		made, err = b.Mounts.Change(ctx, changes)
		return err
	})
	for _, change := range made {
		b.Reporter.MountChanged(change, users, ifRoutine)
	}
	return err
}

// retryPause is how long to wait after a request has failed some times before.
func retryPause(failures int) time.Duration { return wake.Doubled(firstRetry, lastRetry, failures) }
