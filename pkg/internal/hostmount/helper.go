// Package hostmount changes mounts: it clears and plugs them on the host, has drivers
// make them again, and swaps them inside containers, or stops those. It never removes a file.
//
// Each job runs in a helper process: it enters other namespaces, and a path can lead through a hung daemon.
package hostmount

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// HelperCommand is the argument with which the agent's binary must call Serve.
const HelperCommand = "mount-helper"

// request has one job, and goes through a pipe: a remount's has Secrets.
type request struct {
	Dir     kubelet.Dir
	Changes []fault.MountChange
	Repair  *fault.Repair
	Stop    *fault.Stop
}

type reply struct {
	Made     []fault.MountChange
	Repaired fault.Repaired
	Stopped  []fault.Container
	Failure  fault.Failure
}

// Changer changes the mounts of kubelet's pods. It needs hostPID, CAP_SYS_ADMIN and CAP_SYS_CHROOT.
// Its methods kill their helper and return as soon as ctx ends.
type Changer struct {
	dir   kubelet.Dir
	spare chan *helper
}

// NewChanger returns one that starts a helper for each job, unless KeepSpare has one waiting.
func NewChanger(dir kubelet.Dir) Changer { return Changer{dir, make(chan *helper)} }

// KeepSpare has a helper wait for the next job until ctx ends. Starting one takes longer than most jobs do.
func (c Changer) KeepSpare(ctx context.Context) {
	runtime.LockOSThread() // see startHelper
	defer runtime.UnlockOSThread()
	for ; ctx.Err() == nil; wake.Sleep(ctx, sparePause) {
		h, err := startHelper()
		if err != nil {
			continue // a job that meets the same error reports it
		}
		select {
		case c.spare <- h:
			<-h.ended
		case <-h.exited:
			h.end()
		case <-ctx.Done():
			h.end()
		}
	}
}

// Change returns the changes that were needed, and were made.
func (c Changer) Change(ctx context.Context, changes []fault.MountChange) (made []fault.MountChange, err error) {
	r, err := c.run(ctx, request{Dir: c.dir, Changes: changes})
	return r.Made, err
}

// Repair leaves the targets of its remount sealed, and perhaps bare: the guard sees to those. An error is for all pods.
func (c Changer) Repair(ctx context.Context, what fault.Repair) (fault.Repaired, error) {
	r, err := c.run(ctx, request{Dir: c.dir, Repair: &what})
	return r.Repaired, err
}

// Stop returns the containers that it has signalled.
func (c Changer) Stop(ctx context.Context, what fault.Stop) ([]fault.Container, error) {
	r, err := c.run(ctx, request{Dir: c.dir, Stop: &what})
	return r.Stopped, err
}

func (c Changer) run(ctx context.Context, job request) (r reply, err error) {
	if ctx.Err() != nil {
		return reply{}, ctx.Err()
	}
	var h *helper
	select {
	case h = <-c.spare:
	default:
		runtime.LockOSThread() // see startHelper
		defer runtime.UnlockOSThread()
		if h, err = startHelper(); err != nil {
			return reply{}, fmt.Errorf("start the mount helper: %w", err)
		}
	}
	defer h.end()
	switch r, err = h.ask(ctx, job); {
	case err != nil && ctx.Err() != nil:
		return reply{}, fmt.Errorf("the mount helper has not finished: %w", ctx.Err())
	case err != nil:
		return reply{}, fmt.Errorf("the mount helper gave no answer: %w", err)
	case r.Failure.Text != "":
		return r, errors.New(r.Failure.Text)
	default:
		return r, nil
	}
}
