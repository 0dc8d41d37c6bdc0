//go:build linux

package cli

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/guard"
	"github.com/fusewatch/fusewatch/pkg/internal/heal"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/hostmount"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// office is all that only the one agent runs that acts on a node: the guard, the taint's holder, the journal and the spare helper.
type office struct {
	dir     kubelet.Dir
	waiting atomic.Pointer[time.Time]
	guard   *guard.Guard
	changer hostmount.Changer
}

// waitingSince is zero unless another agent has the node.
func (o *office) waitingSince() (since time.Time) {
	if waiting := o.waiting.Load(); waiting != nil {
		since = *waiting
	}
	return since
}

// hold waits for the node's lock, puts the healer in charge, and keeps the lock until ctx ends and all is at rest.
func (o *office) hold(ctx context.Context, healer *heal.Healer, holder *hold.Holder, reporter *report.Reporter, log *slog.Logger) error {
	unlock, err := journal.Lock(ctx, o.dir, func() {
		o.waiting.Store(new(time.Now()))
		log.Info("another agent acts on this node; watching until it stops")
	})
	if ctx.Err() != nil && err != nil {
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	if o.waiting.Swap(nil) != nil {
		log.Info("the other agent has stopped; taking over")
	}

	file := journal.At(o.dir)
	earlier, err := file.Load()
	if errors.Is(err, fs.ErrNotExist) {
		log.Info("there is no journal, as on a node's first start", "path", file.Path())
	} else if err != nil {
		reporter.JournalFailed("The journal cannot be read, so this agent does not know what the last one has done", err)
	}
	healer.TakeCharge(heal.Charge{Guard: o.guard, Journal: file, Earlier: earlier})

	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { holder.Run(ctx) })
	if !kubelet.SeesHostProcesses() {
		return nil // the detector has said what that costs
	}
	tasks.Go(func() { o.changer.KeepSpare(ctx) })
	// The healer's next write tries again, and reports a failure.
	remember := func(volumes []fault.KnownVolume) { _ = file.SaveVolumes(volumes) }
	if err := o.guard.Run(ctx, earlier.Volumes, remember); err != nil {
		log.Error("the guard cannot run, so a container may write to the node's disk in place of a FUSE volume", "error", err)
	}
	if <-ctx.Done(); !healer.HasSuccessor() {
		reporter.Leaves(ctx, o.leftBehind())
	}
	return nil
}

// leftBehind is for when the guard has ended.
func (o *office) leftBehind() fault.LeftBehind {
	left := fault.LeftBehind{SetAside: bare.Stranded(o.dir)}
	for _, seal := range o.guard.Report().Seals {
		left.Seals = append(left.Seals, seal.Use)
	}
	table, err := o.guard.Tables.Table()
	if err != nil {
		return left // the guard has said so
	}
	for m := range table.Visible(func(_ bool, path string) bool { return o.dir.Contains(path) }) {
		if place, known := o.dir.Locate(m.Path); known && m.Plug && place.Kind != fault.SubPath {
			left.Plugs = append(left.Plugs, fault.Use{Pod: place.Pod, Name: place.Name, Path: m.Path})
		}
	}
	return left
}

// tellPod has the guard's changes told to the pod, or to the Node if the pod is not known.
func tellPod(pods policy.Pods, reporter *report.Reporter) func(fault.MountChange, fault.PodUID) {
	return func(change fault.MountChange, key fault.PodUID) {
		var users []*policy.Pod
		if pod := pods.Get(key); pod != nil {
			users = append(users, pod)
		}
		reporter.MountChanged(change, users, report.PodsAndOwners)
	}
}
