package detect

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

const selfTestTimeout = 2 * time.Second

var errSilent = errors.New("it attached, but did not fire in the self-test")

// keepTriggers starts the triggers, and goes over them again when a FUSE mount
// appears: to retry those that failed, and to mark the new daemon's device node.
func (d *Detector) keepTriggers(ctx context.Context) {
	var fanotify *trigger.Fanotify
	var retryAt time.Time
	var retryPause time.Duration
	pace := budget{share: 10, burst: 50 * time.Millisecond}
	for ctx.Err() == nil {
		if health := d.Health(); !time.Now().Before(retryAt) {
			for i, status := range health.Triggers {
				if status.Live {
					continue
				}
				var err error
				if status.Name == fault.EBPF {
					status.Hook, err = d.startEBPF(ctx)
					debug.FreeOSMemory() // the kernel's type information is large
				} else {
					fanotify, err = d.startFanotify(ctx)
					status.Hook = "/dev/fuse"
				}
				d.setTrigger(i, status, err)
			}
			retryAt, retryPause = time.Now().Add(retryPause), min(2*retryPause+time.Second, 10*time.Minute)
		}
		started := time.Now()
		if fanotify != nil {
			d.markDaemons(fanotify)
		}
		// A daemon may have died before its trigger was in place.
		d.sweep(ctx, fault.Scan)
		d.updateHealth(func(h *fault.Health) { h.Started = true })
		pace.spend(ctx, time.Since(started))
		select {
		case <-ctx.Done():
		case <-d.newConnection:
		}
	}
}

func (d *Detector) setTrigger(i int, status fault.TriggerStatus, err error) {
	next := fault.TriggerStatus{Name: status.Name, Live: true, Hook: status.Hook}
	if err != nil {
		next = fault.TriggerStatus{Name: status.Name, Reason: err.Error()}
	}
	if next.Live {
		d.opts.Log.Info("trigger is live", "trigger", next.Name, "hook", next.Hook)
	} else if next.Reason != status.Reason {
		d.opts.Log.Warn("trigger is unavailable", "trigger", next.Name, "reason", next.Reason)
	}
	d.updateHealth(func(h *fault.Health) {
		h.Triggers = slices.Clone(h.Triggers)
		h.Triggers[i] = next
	})
}

func (d *Detector) lostEvents(n uint64) {
	d.updateHealth(func(h *fault.Health) { h.LostEvents += n })
	d.resurvey.Raise()
}

func (d *Detector) startEBPF(ctx context.Context) (hook string, err error) {
	var reasons []string
	for _, method := range d.opts.Methods {
		ebpf, err := trigger.AttachEBPF(method)
		if errors.Is(err, os.ErrPermission) && len(reasons) == 0 {
			return "", err // a refusal holds for every method
		}
		if err != nil {
			reasons = append(reasons, err.Error())
			continue
		}
		if err := testEBPF(ebpf); err != nil {
			ebpf.Close()
			reasons = append(reasons, fmt.Sprintf("%s: %v", ebpf.Hook, err))
			continue
		}
		d.tasks.Go(func() { d.followEBPF(ctx, ebpf) })
		return ebpf.Hook, nil
	}
	return "", errors.New(strings.Join(reasons, "; "))
}

func testEBPF(ebpf *trigger.EBPF) error {
	throwaway, err := probe.NewThrowaway()
	if err != nil {
		return err
	}
	defer throwaway.Close()
	throwaway.End()
	timeout := time.AfterFunc(selfTestTimeout, ebpf.Interrupt)
	for {
		teardown, err := ebpf.Next()
		if err != nil {
			return errSilent
		}
		if teardown.Device == throwaway.Device && timeout.Stop() {
			return nil
		}
	}
}

func (d *Detector) followEBPF(ctx context.Context, ebpf *trigger.EBPF) {
	defer ebpf.Close()
	defer context.AfterFunc(ctx, ebpf.Interrupt)()
	for {
		teardown, err := ebpf.Next()
		if err != nil {
			return
		}
		d.mu.Lock()
		d.teardowns[teardown.Device] = teardown
		c := d.conns[teardown.Device]
		// The event is this connection's only if that had the number both before
		// and after it. If it has gone since, no probe's result is recorded for it.
		ours := c != nil && !c.ended && c.opened.Before(teardown.Time)
		if ours {
			d.markEnded(c, fault.EBPF, teardown.Time)
		} else {
			d.surveySoon.Reset(10 * time.Millisecond)
		}
		d.mu.Unlock()
		if ours {
			d.confirm(ctx, c)
		}
		if lost := ebpf.Lost(); lost > 0 {
			d.lostEvents(lost)
		}
	}
}

func (d *Detector) startFanotify(ctx context.Context) (*trigger.Fanotify, error) {
	if !d.seesContainers {
		return nil, errors.New("without hostPID the daemons' device nodes cannot be found")
	}
	if err := d.Health().SelfTest; err != nil {
		return nil, fmt.Errorf("it relies on fusectl: %w", err)
	}
	fanotify, err := trigger.NewFanotify(probe.FUSEDevice)
	if err != nil {
		return nil, err
	}
	if err := testFanotify(fanotify); err != nil {
		fanotify.Close()
		return nil, err
	}
	d.tasks.Go(func() { d.followFanotify(ctx, fanotify) })
	return fanotify, nil
}

func testFanotify(fanotify *trigger.Fanotify) error {
	throwaway, err := probe.NewThrowaway()
	if err != nil {
		return err
	}
	defer throwaway.Close()
	if err := fanotify.Mark("self"); err != nil {
		return err
	}
	throwaway.End()
	if _, err := fanotify.Next(time.Now().Add(selfTestTimeout)); err != nil {
		return errSilent
	}
	return nil
}

func (d *Detector) markDaemons(fanotify *trigger.Fanotify) {
	for _, pid := range kubelet.Processes() {
		if err := fanotify.Mark(pid); err != nil {
			d.opts.Log.Debug("only the scan will see this daemon die", "error", err)
		}
	}
}

func (d *Detector) followFanotify(ctx context.Context, fanotify *trigger.Fanotify) {
	defer fanotify.Close()
	// The event comes just before the connection ends, so each is followed by
	// looks at growing intervals. Any process can send events, hence the budget.
	pace := budget{share: 20, burst: 50 * time.Millisecond}
	defer context.AfterFunc(ctx, fanotify.Close)()
	var pause time.Duration
	for ctx.Err() == nil {
		var deadline time.Time
		if pause > 0 && pause < 2*time.Second {
			deadline = time.Now().Add(pause)
		}
		overflow, err := fanotify.Next(deadline)
		event := err == nil
		if !event && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		if overflow {
			d.lostEvents(1)
		}
		if event && d.Health().Live(fault.EBPF) {
			sleep(ctx, 50*time.Millisecond) // stay out of its way
		}
		started := time.Now()
		found := d.sweep(ctx, fault.Fanotify)
		if event && !found {
			nap(50 * time.Microsecond)
			found = d.sweep(ctx, fault.Fanotify)
		}
		switch {
		case found:
			pause = 16 * time.Millisecond
			continue
		case event:
			pause = time.Millisecond
		default:
			pause *= 4
		}
		pace.spend(ctx, time.Since(started)+100*time.Microsecond)
	}
}
