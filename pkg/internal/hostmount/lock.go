package hostmount

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// lock is on one of kubelet's folders, so that the helpers of two agents take turns. It ends with its helper.
type lock int

var errLocked = errors.New("another helper is at work there")

func tryLock(folder string) (lock, error) {
	fd, err := unix.Open(folder, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("lock %q: %w", folder, err)
	}
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = errLocked
		}
		return -1, fmt.Errorf("lock %q: %w", folder, err)
	}
	return lock(fd), nil
}

func awaitLock(ctx context.Context, folder string) (lock, error) {
	for {
		l, err := tryLock(folder)
		if !errors.Is(err, errLocked) {
			return l, err
		}
		wake.Sleep(ctx, lockPoll)
		if ctx.Err() != nil {
			return -1, fmt.Errorf("%w: %w", err, fault.ErrTryAgain)
		}
	}
}

func (l lock) release() { _ = unix.Close(int(l)) }
