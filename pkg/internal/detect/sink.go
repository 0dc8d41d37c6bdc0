package detect

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

// sink hands what the triggers find to the owner.
type sink struct {
	*owner
	tried map[fault.Trigger]bool // the owner's
}

// startTriggers runs on the owner, once fusectl is there.
func (o *owner) startTriggers(selfTest error) {
	o.updateHealth(func(h *fault.Health) { h.FUSE, h.SelfTest, h.Started = true, selfTest, len(o.opts.Triggers) == 0 })
	opts := trigger.Options{Methods: o.opts.Methods, SeesProcesses: o.seesContainers, Sink: sink{o, map[fault.Trigger]bool{}}, Log: o.opts.Log}
	for _, name := range o.opts.Triggers {
		keeper := trigger.NewKeeper(name, opts)
		o.keepers = append(o.keepers, keeper)
		o.tasks.Go(func() { keeper.Run(o.ctx) })
	}
}

func (s sink) Look(by fault.Trigger) bool { return call(s.owner, func() bool { return s.sweep(by) }) }

func (s sink) Teardown(teardown trigger.Teardown) {
	select {
	case s.teardowns <- teardown:
	case <-s.ctx.Done():
	}
}

func (s sink) Lost(events uint64) {
	s.post(func() { s.updateHealth(func(h *fault.Health) { h.LostEvents += events }) })
	s.Resurvey()
}

func (s sink) Tried(status fault.TriggerStatus) {
	s.post(func() {
		s.tried[status.Name] = true
		s.updateHealth(func(h *fault.Health) {
			h.Triggers[slices.Index(s.opts.Triggers, status.Name)] = status
			h.Started = len(s.tried) == len(h.Triggers)
		})
	})
}
