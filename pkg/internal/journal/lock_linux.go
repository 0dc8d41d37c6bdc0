package journal

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// lockPoll is how long a node may be without an acting agent in an upgrade. A call that waits for the lock could not be cancelled.
const lockPoll = 20 * time.Millisecond

// Lock waits until this is the only agent on the node that acts. It calls waiting once if another has the lock.
// The lock is on kubelet's directory itself, which needs no file, and no right to write.
func Lock(ctx context.Context, dir kubelet.Dir, waiting func()) (unlock func(), err error) {
	folder, err := os.Open(string(dir))
	if err != nil {
		return nil, err
	}
	// A child that has not yet replaced its program shares the lock, so closing would not be enough.
	unlock = func() { _, _ = unix.Flock(int(folder.Fd()), unix.LOCK_UN), folder.Close() }
	for first := true; ctx.Err() == nil; first = false {
		switch err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB); {
		case err == nil:
			return unlock, nil
		case !errors.Is(err, unix.EWOULDBLOCK):
			unlock()
			return nil, fmt.Errorf("lock %q: %w", dir, err)
		case first:
			waiting()
		}
		wake.Sleep(ctx, lockPoll)
	}
	unlock()
	return nil, ctx.Err()
}
