package trigger

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"runtime/debug"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// A trigger that is not live is tried again after a pause that doubles between these two.
	firstRetry = time.Second
	lastRetry  = 10 * time.Minute
	// selfTestTimeout is how long a trigger gets to report the end of a throwaway connection.
	selfTestTimeout = 2 * time.Second
	// fanotify's event comes just before the connection ends. The first look is repeated
	// after secondLook, and then at pauses that grow from firstFollowUp to lastFollowUp.
	secondLook    = 50 * time.Microsecond
	firstFollowUp = time.Millisecond
	lastFollowUp  = 2 * time.Second
	// After a look that has found a death, the next waits for burstFollowUp, to leave the processor to the deletions.
	burstFollowUp = 16 * time.Millisecond
	// Where eBPF knows the cause of a death, fanotify gives it ebpfLead to report first.
	ebpfLead = 50 * time.Millisecond
	// Any process can cause fanotify's events and eBPF's hints, so the looks get one part in lookShare of the time at most.
	lookShare = 20
	// eventCost is charged for each such event on top of its look, for the wake-up itself.
	eventCost = 100 * time.Microsecond
	// paceBurst is the marking or looking that may be done without a pause.
	paceBurst = 50 * time.Millisecond
)

// Sink takes what the triggers find. Its methods are called from several goroutines.
type Sink interface {
	// Look reads fusectl, and reports whether a connection has newly ended.
	Look(by fault.Trigger) bool
	Teardown(Teardown)
	Lost(events uint64)
	// Tried reports a trigger's status after each attempt to start it, and after it has failed.
	Tried(fault.TriggerStatus)
	Health() fault.Health
}

// Options is what the triggers need.
type Options struct {
	Methods []Method
	// SeesProcesses is false without hostPID.
	SeesProcesses bool
	Sink          Sink
	Log           *slog.Logger
}

// source is a trigger that has passed its self-test.
type source struct {
	hook string
	// confirms is set if it sends teardowns, and not just requests to look.
	confirms bool
	// follow reports events until ctx ends or it fails, and then releases the trigger.
	follow func(ctx context.Context) error
}

// Keeper keeps one trigger running.
type Keeper struct {
	opts     Options
	name     fault.Trigger
	start    func() (source, error)
	newMount wake.Signal
}

// NewKeeper returns the keeper of the eBPF or the fanotify trigger.
func NewKeeper(name fault.Trigger, opts Options) *Keeper {
	k := &Keeper{opts: opts, name: name, newMount: wake.New()}
	if k.start = k.startFanotify; name == fault.EBPF {
		k.start = func() (source, error) {
			defer debug.FreeOSMemory() // the kernel's type information is large
			return k.startEBPF()
		}
	}
	return k
}

// NewMount says that a FUSE connection has been mounted. It does not block.
func (k *Keeper) NewMount() { k.newMount.Raise() }

// Run follows the trigger until ctx ends. One that has worked and then fails is started
// again after a pause. One that has never worked also waits for a new mount, which may have loaded what it lacked.
func (k *Keeper) Run(ctx context.Context) {
	var reason string
	worked := false
	for pause := firstRetry; ctx.Err() == nil; pause = min(2*pause, lastRetry) {
		s, err := k.start()
		if err == nil {
			k.opts.Log.Info("trigger is live", "trigger", k.name, "hook", s.hook)
			// A daemon may have died before the trigger was in place.
			k.opts.Sink.Look(fault.Scan)
			k.opts.Sink.Tried(fault.TriggerStatus{Name: k.name, Live: true, Hook: s.hook, Confirms: s.confirms})
			started := time.Now()
			if err = s.follow(ctx); ctx.Err() != nil {
				return
			}
			if worked, reason = true, ""; time.Since(started) > pause {
				pause = firstRetry
			}
		}
		if err.Error() != reason {
			reason = err.Error()
			k.opts.Log.Warn("trigger is unavailable", "trigger", k.name, "reason", reason)
		}
		k.opts.Sink.Tried(fault.TriggerStatus{Name: k.name, Reason: reason})
		if errors.Is(err, os.ErrPermission) {
			pause = lastRetry // the kernel's policy seldom changes, and an attempt to load eBPF is costly
		}
		if wake.Sleep(ctx, pause); !worked {
			select {
			case <-ctx.Done():
			case <-k.newMount:
			}
		}
	}
}
