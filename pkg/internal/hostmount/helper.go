// Package hostmount changes mounts: it clears and plugs them on the host, has drivers
// make them again, and swaps them inside containers. It never removes a file.
//
// Each job runs in a helper process: it enters other namespaces, and a path can lead through a hung daemon.
package hostmount

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// HelperCommand is the argument with which the agent's binary must call Serve.
const HelperCommand = "mount-helper"

// request has one job, and goes through a pipe: a remount's has Secrets.
type request struct {
	Dir      kubelet.Dir
	Change   *fault.MountChange
	Reattach *fault.Reattach
	Remount  *fault.Remount
	Unseal   bool
}

type reply struct {
	Changed              bool
	Holders              []fault.Holder
	Remounted            fault.Remounted
	Error                string
	TryAgain, Unanswered bool
}

// helperError is an error that has come through the pipe.
type helperError struct {
	text                 string
	tryAgain, unanswered bool
}

func (e helperError) Error() string { return e.text }

func (e helperError) Is(target error) bool {
	return e.tryAgain && target == fault.ErrTryAgain || e.unanswered && target == fault.ErrUnanswered
}

// Changer changes the mounts of kubelet's pods. It needs hostPID, CAP_SYS_ADMIN and CAP_SYS_CHROOT.
// All of its methods except Remount return as soon as ctx ends.
type Changer struct{ Dir kubelet.Dir }

// Change reports whether it has changed anything.
func (c Changer) Change(ctx context.Context, change fault.MountChange) (changed bool, err error) {
	r, err := run(ctx, request{Dir: c.Dir, Change: &change}, 0)
	return r.Changed, err
}

// Reattach returns the processes that keep a dead mount all the same. With none and no error, each
// of the pod's containers has been seen to have only live mounts of the volumes. It may be repeated.
func (c Changer) Reattach(ctx context.Context, what fault.Reattach) ([]fault.Holder, error) {
	r, err := run(ctx, request{Dir: c.Dir, Reattach: &what}, 0)
	return r.Holders, err
}

// Remount takes up to tidyTime after ctx has ended, to leave no path bare. Call Unseal afterwards in any case.
func (c Changer) Remount(ctx context.Context, what fault.Remount) (fault.Remounted, error) {
	r, err := run(ctx, request{Dir: c.Dir, Remount: &what}, tidyTime)
	if replied := errors.As(err, new(helperError)); err != nil && !replied {
		err = fmt.Errorf("%w; %w", err, fault.ErrUnanswered)
	}
	return r.Remounted, err
}

// Unseal finishes what remounts have left, whichever agent began them. It fails with ErrTryAgain if a seal has to stay for now.
func (c Changer) Unseal(ctx context.Context) error {
	_, err := run(ctx, request{Dir: c.Dir, Unseal: true}, 0)
	return err
}

// run asks the helper to stop when ctx ends, and kills it after grace.
func run(ctx context.Context, job request, grace time.Duration) (reply, error) {
	var in bytes.Buffer
	if err := gob.NewEncoder(&in).Encode(job); err != nil {
		return reply{}, err
	}
	answers, out, err := os.Pipe()
	if err != nil {
		return reply{}, err
	}
	defer answers.Close()
	cmd := exec.Command("/proc/self/exe", HelperCommand)
	cmd.Args[0], cmd.Stdin, cmd.Stdout = "fusewatch", &in, out
	err = cmd.Start()
	_ = out.Close()
	if err != nil {
		return reply{}, fmt.Errorf("start the mount helper: %w", err)
	}
	defer context.AfterFunc(ctx, func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = answers.SetReadDeadline(time.Now().Add(grace))
	})()
	var r reply
	err = gob.NewDecoder(answers).Decode(&r)
	reap(cmd, err == nil)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return reply{}, fmt.Errorf("the mount helper has not finished: %w", ctx.Err())
	case err != nil:
		return reply{}, fmt.Errorf("the mount helper gave no answer: %w", err)
	case r.Error != "":
		return r, helperError{r.Error, r.TryAgain, r.Unanswered}
	default:
		return r, nil
	}
}

// reap does not wait for long: a helper that is stuck in a hung daemon survives SIGKILL.
func reap(cmd *exec.Cmd, answered bool) {
	if !answered {
		_ = cmd.Process.Kill()
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	select {
	case <-exited:
	case <-time.After(exitTime):
	}
}
