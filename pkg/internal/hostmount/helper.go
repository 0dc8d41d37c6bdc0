// Package hostmount clears and plugs mounts in the host's mount namespace. It never removes a file.
//
// Each change runs in a helper process: it enters another namespace, and a path can lead through a hung daemon.
package hostmount

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// HelperCommand is the argument with which the agent's binary must call Serve.
const HelperCommand = "mount-helper"

// pipeWait bounds the wait for the output of a helper that has been killed.
const pipeWait = 100 * time.Millisecond

type request struct {
	Dir    kubelet.Dir
	Change fault.MountChange
}

type reply struct {
	Changed bool
	Error   string
}

// Changer changes mounts below kubelet's directory.
type Changer struct{ Dir kubelet.Dir }

// Change reports whether it has changed anything, and returns when ctx ends
// at the latest. It needs hostPID, CAP_SYS_ADMIN and CAP_SYS_CHROOT.
func (c Changer) Change(ctx context.Context, change fault.MountChange) (changed bool, err error) {
	var in, out bytes.Buffer
	if err := gob.NewEncoder(&in).Encode(request{c.Dir, change}); err != nil {
		return false, err
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", HelperCommand)
	cmd.Args[0], cmd.Stdin, cmd.Stdout, cmd.WaitDelay = "fusewatch", &in, &out, pipeWait
	if err := cmd.Start(); err != nil {
		return false, fmt.Errorf("start the mount helper: %w", err)
	}
	// A helper that is stuck in a hung daemon survives SIGKILL, so this wait may outlast the call.
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	select {
	case <-ctx.Done():
		return false, ctx.Err()
	case err = <-exited:
	}
	var r reply
	if garbled := gob.NewDecoder(&out).Decode(&r); garbled != nil {
		return false, fmt.Errorf("the mount helper gave no answer: %w", cmp.Or(err, garbled))
	}
	if r.Error != "" {
		return false, errors.New(r.Error)
	}
	return r.Changed, nil
}

// Serve is the helper process's main function. It makes one change.
func Serve(in io.Reader, out io.Writer) error {
	var r request
	if err := gob.NewDecoder(in).Decode(&r); err != nil {
		return fmt.Errorf("%s is for the agent's own use: %w", HelperCommand, err)
	}
	var answer reply
	switch err := serve(r); {
	case err == nil:
		answer.Changed = true
	case !errors.Is(err, errNotNeeded):
		answer.Error = err.Error()
	}
	return gob.NewEncoder(out).Encode(answer)
}

func serve(r request) error {
	if !r.Dir.Contains(r.Change.Path) {
		return fmt.Errorf("%q is outside kubelet's directory", r.Change.Path)
	}
	// The thread stays locked, so that nothing else ever runs in the other namespace.
	runtime.LockOSThread()
	if err := enterHost(r.Dir); err != nil {
		return err
	}
	return apply(r.Change)
}

// enterHost moves this thread to the mount namespace of PID 1. What is mounted
// or unmounted in the agent's own namespace would not reach kubelet.
func enterHost(dir kubelet.Dir) error {
	var here, there unix.Stat_t
	if err := unix.Stat(string(dir), &here); err != nil {
		return fmt.Errorf("stat %q: %w", dir, err)
	}
	if err := mounts.EnterHost(); err != nil {
		return err
	}
	if unix.Stat(string(dir), &there) != nil || here.Dev != there.Dev || here.Ino != there.Ino {
		return fmt.Errorf("PID 1 does not have kubelet's directory at %q", dir)
	}
	return nil
}
