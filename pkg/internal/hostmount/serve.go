package hostmount

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// Serve is the helper process's main function. It does one job. ctx must end on SIGTERM.
func Serve(ctx context.Context, in io.Reader, out io.Writer) error {
	var r request
	if err := gob.NewDecoder(in).Decode(&r); err != nil {
		return fmt.Errorf("%s is for the agent's own use: %w", HelperCommand, err)
	}
	var answer reply
	switch err := serve(ctx, r, &answer); {
	case err == nil:
		answer.Changed = true
	case !errors.Is(err, errNotNeeded):
		answer.Error, answer.TryAgain, answer.Unanswered = err.Error(), errors.Is(err, fault.ErrTryAgain), errors.Is(err, fault.ErrUnanswered)
	}
	return gob.NewEncoder(out).Encode(answer)
}

func serve(ctx context.Context, r request, answer *reply) (err error) {
	// The thread stays locked, so that nothing else ever runs in the other namespace.
	runtime.LockOSThread()
	if err := enterHost(r.Dir); err != nil {
		return err
	}
	switch {
	case r.Reattach != nil:
		answer.Holders, err = reattach(ctx, r.Dir, *r.Reattach)
	case r.Remount != nil:
		answer.Remounted, err = remount(ctx, r.Dir, *r.Remount)
	case r.Unseal:
		err = unsealAbandoned(r.Dir)
	case r.Change == nil:
		err = errors.New("the request has no job")
	case !r.Dir.Contains(r.Change.Path):
		err = fmt.Errorf("%q is outside kubelet's directory", r.Change.Path)
	default:
		err = apply(ctx, *r.Change)
	}
	return err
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
