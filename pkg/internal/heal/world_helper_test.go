package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// helperStep is one thing that the mount helper does. The world moves on between any two.
type helperStep string

const (
	sealStep          helperStep = "seal"
	unstageStep       helperStep = "unstage"
	detachStagingStep helperStep = "detach staging"
	stageStep         helperStep = "stage"
	detachTargetStep  helperStep = "detach target"
	publishStep       helperStep = "publish"
	coverStep         helperStep = "cover"
	unsealStep        helperStep = "unseal"
	swapStep          helperStep = "swap"
)

var (
	directSteps = []helperStep{sealStep, detachTargetStep, publishStep, coverStep, unsealStep, swapStep}
	stagedSteps = slices.Insert(slices.Clone(directSteps), 1, unstageStep, detachStagingStep, stageStep)
)

func (s helperStep) callsTheDriver() bool {
	return s == unstageStep || s == stageStep || s == publishStep
}

// accident is what can happen to a step.
type accident string

const (
	fails        accident = "fails"
	failsForNow  accident = "fails for now"
	hangs        accident = "hangs"
	doesNothing  accident = "says OK and does nothing" // only a driver does that
	helperKilled accident = "is the helper's last"
	agentKilled  accident = "is the agent's last"
)

var accidents = []accident{fails, failsForNow, hangs, doesNothing, helperKilled, agentKilled}

// helperTrouble strikes a share of the steps.
type helperTrouble struct {
	rate     float64
	only     helperStep
	accident accident // or a random one, if none
	once     bool
	// These last.
	cannotRun, daemonsEndAtOnce, changesFail bool
	changeLag                                time.Duration
}

func (w *world) accidentAt(step helperStep) accident {
	trouble := w.helper
	if w.luck.Float64() >= trouble.rate || trouble.only != "" && trouble.only != step {
		return ""
	}
	what := cmp.Or(trouble.accident, accidents[w.luck.IntN(len(accidents))])
	if what == doesNothing && !step.callsTheDriver() {
		return ""
	}
	if trouble.once {
		w.helper = helperTrouble{}
	}
	w.repairs["step "+string(what)]++
	return what
}

// directory is what lies beneath a staging mount or a target.
type directory struct {
	sealed bool
	lock   *simHelper
	// emptied is when a remount has left the directory bare, for as long as it stays so.
	emptied time.Time
}

// simHelper is one process of hostmount's, and follows its order of steps. It has the world's lock except while it sleeps.
type simHelper struct {
	*simAgent
	ctx   context.Context
	ended bool

	// A remount's guard.
	volume  *simVolume
	guarded []guardedTarget
	had     map[*directory]*simConn // the dead mount of each path that may be bare, if it had one
}

type guardedTarget struct {
	pod *simPod
	*target
}

var (
	errKilled = errors.New("the mount helper gave no answer")
	errDown   = fmt.Errorf("the driver's plugin does not answer: %w", fault.ErrTryAgain)
)

func (h *simHelper) gone() bool { return h.ended || h.crashed }

func (a *simAgent) runHelper(ctx context.Context, job func(*simHelper) error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := &simHelper{simAgent: a, ctx: ctx, had: map[*directory]*simConn{}}
	err := job(h)
	if h.gone() {
		err = errKilled
	}
	h.ended = true
	return err
}

func (h *simHelper) sleep(ctx context.Context, period time.Duration) {
	h.mu.Unlock()
	defer h.mu.Lock()
	wake.Sleep(ctx, period)
}

// do takes a step. Only a call ends with the helper's context. A helper that hangs in any other step is killed.
func (h *simHelper) do(step helperStep, effect func() error) (err error) {
	if h.gone() {
		return errKilled
	}
	what, ctx, longest := h.accidentAt(step), context.Background(), 40*time.Millisecond
	if step.callsTheDriver() {
		ctx, longest = h.ctx, 1500*time.Millisecond
	}
	if what == hangs {
		if h.sleep(h.ctx, time.Hour); !step.callsTheDriver() {
			h.sleep(ctx, 2*time.Second)
			h.ended = true
		}
	}
	h.sleep(ctx, 1+time.Duration(h.luck.Int64N(int64(longest))))
	switch {
	case h.gone():
		return errKilled
	case ctx.Err() != nil:
		return fmt.Errorf("%s was not answered in time", step)
	case what == fails:
		return fmt.Errorf("%s has failed", step)
	case what == failsForNow, step.callsTheDriver() && h.driverDown:
		return errDown
	case what != doesNothing:
		err = effect()
	}
	if h.ended = what == helperKilled; what == agentKilled {
		h.crashed, h.doomed = true, true
	}
	h.lastStep = time.Now()
	h.publish()
	return err
}

func (h *simHelper) tryLock(d *directory) bool {
	if d.lock == nil || d.lock.gone() {
		d.lock = h
	}
	return d.lock == h
}

func (h *simHelper) awaitLock(d *directory) error {
	for !h.gone() && !h.tryLock(d) {
		if h.sleep(h.ctx, 20*time.Millisecond); h.ctx.Err() != nil {
			return fmt.Errorf("another helper is at work there: %w", fault.ErrTryAgain)
		}
	}
	return nil
}
