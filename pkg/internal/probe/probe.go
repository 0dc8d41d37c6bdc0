// Package probe finds out one connection's state, without ever being held by it.
package probe

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// A name under "security." reaches the daemon whatever the mount's options are.
const attribute = "security.fusewatch"

// Outcome is how a probe went.
type Outcome int

// The outcomes of a probe.
const (
	Unreachable Outcome = iota // the path did not lead to the connection
	Answered
	Failed
	Late // no answer yet
)

// Result is a probe's outcome, with the error behind it.
type Result struct {
	Outcome Outcome
	Detail  string
}

// Clone is a private copy of one mount. It keeps the connection alive until it is closed.
type Clone struct {
	tree, fd int
	owner    *mounts.Owner
}

const cloneFlags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_NO_AUTOMOUNT | unix.AT_SYMLINK_NOFOLLOW

// Open copies a mount, so that using it never makes an unmount fail.
//
// Even looking a mount point up holds the mount for a moment, and an unmount in
// that moment gets EBUSY. So the copy is taken from the directory above, and is
// cut off from unmount propagation before anything steps onto it.
func Open(m mounts.Mount) (*Clone, error) {
	above := filepath.Dir(m.Entry)
	tree, err := OpenTree(above)
	if errors.Is(err, errNoSetattr) {
		return openAlone(m)
	} else if err != nil {
		return nil, err
	}
	c, err := tree.Open(m)
	if err != nil {
		tree.Close()
		return nil, err
	}
	c.tree = tree.fd
	return c, nil
}

// Tree is a private copy of a folder with all of its mounts, which it keeps in use until it is closed.
// For each copy the kernel walks all mounts beside the folder's own, so many probes are quicker with one.
type Tree struct {
	folder string
	fd     int
}

var errNoSetattr = errors.New("a copy cannot be made private before Linux 5.12")

// OpenTree makes one.
func OpenTree(folder string) (*Tree, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, folder, cloneFlags|unix.AT_RECURSIVE)
	if err != nil {
		return nil, fmt.Errorf("open_tree: %w", err)
	}
	tree := &Tree{folder, fd}
	switch err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Propagation: unix.MS_PRIVATE}); {
	case errors.Is(err, unix.ENOSYS):
		tree.Close()
		return nil, errNoSetattr
	case err != nil:
		tree.Close()
		return nil, fmt.Errorf("open the mount point: %w", err)
	default:
		return tree, nil
	}
}

// Has reports whether a mount lies in the tree's folder. It is false for nil.
func (t *Tree) Has(m mounts.Mount) bool { return t != nil && fault.Within(m.Entry, t.folder) }

// Open returns the tree's copy of a mount.
func (t *Tree) Open(m mounts.Mount) (*Clone, error) {
	fd, err := unix.Openat(t.fd, "./"+strings.TrimPrefix(m.Path, t.folder), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the mount point: %w", err)
	}
	return (&Clone{tree: -1, fd: fd, owner: m.Owner}).ifOf(m)
}

// Close releases the copies that are not open.
func (t *Tree) Close() { _ = unix.Close(t.fd) }

// openAlone copies just the mount, which holds that for some microseconds.
func openAlone(m mounts.Mount) (*Clone, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, m.Path, cloneFlags)
	if err != nil {
		return nil, fmt.Errorf("open the mount point: %w", err)
	}
	return (&Clone{tree: -1, fd: fd, owner: m.Owner}).ifOf(m)
}

func (c *Clone) ifOf(m mounts.Mount) (*Clone, error) {
	if device, err := mounts.DeviceOf(c.fd); err != nil || device != m.Device {
		c.Close()
		return nil, errors.New("the path does not lead to the mount, or the mount is unbindable")
	}
	return c, nil
}

// dropTree lets go of the neighbouring mounts that were copied along.
func (c *Clone) dropTree() {
	if c.tree >= 0 {
		_ = unix.Close(c.tree)
		c.tree = -1
	}
}

// Close releases the copy.
func (c *Clone) Close() {
	_ = unix.Close(c.fd)
	c.dropTree()
}

// Ask sends the daemon a request. Unless the connection has ended, it can block
// for ever, beyond even SIGKILL: see Helper.
func (c *Clone) Ask() Result {
	// fgetxattr refuses an O_PATH descriptor.
	_, err := unix.Getxattr(fmt.Sprintf("/proc/self/fd/%d", c.fd), attribute, nil)
	switch {
	case err == nil, errors.Is(err, unix.ENODATA):
		return Result{Outcome: Answered}
	case !disconnected(err):
		// Daemons have odd answers to getxattr. And once one has said ENOSYS, the kernel answers EOPNOTSUPP for it, dead or not.
		err = c.asOwner(c.askMore)
	}
	switch {
	case errors.Is(err, errIdentity):
		return Result{Unreachable, err.Error()}
	case err != nil:
		return Result{Failed, err.Error()}
	default:
		return Result{Outcome: Answered}
	}
}

// askMore allows for a daemon that lacks statfs. None can do without getattr.
func (c *Clone) askMore() error {
	err := unix.Fstatfs(c.fd, &unix.Statfs_t{})
	if err == nil || disconnected(err) || errors.Is(err, unix.EIO) {
		return err
	}
	return unix.Statx(c.fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_MODE, &unix.Statx_t{})
}

// AskEnded is Ask for a connection that the kernel is ending, so it cannot block.
// eBPF reports the start of a teardown, and the daemon can answer until its end.
func (c *Clone) AskEnded() Result {
	const firstPause, lastPause = 100 * time.Microsecond, 10 * time.Millisecond
	result := c.Ask()
	for pause := firstPause; result.Outcome == Answered && pause < lastPause; pause *= 4 {
		Nap(pause)
		result = c.Ask()
	}
	return result
}

// Nap sleeps for less than the millisecond to which Go's timers round up.
func Nap(d time.Duration) {
	pause := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&pause, nil)
}

// ECONNABORTED is for a request that was in flight when the connection ended.
func disconnected(err error) bool {
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED) || errors.Is(err, unix.ECONNREFUSED)
}

var errIdentity = errors.New("cannot act as the mount's owner")

// asOwner asks as the mount's owner if it has one: for anyone else the kernel makes up a success of statfs.
func (c *Clone) asOwner(ask func() error) error {
	if c.owner == nil {
		return ask()
	}
	var err error
	mounts.OnSpareThread(func() {
		// Raw calls change this thread alone. They need CAP_SETGID and CAP_SETUID.
		uid, gid := uintptr(c.owner.UID), uintptr(c.owner.GID)
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, gid, gid, gid)
		if errno == 0 {
			_, _, errno = unix.RawSyscall(unix.SYS_SETRESUID, uid, uid, uid)
		}
		if errno != 0 {
			err = fmt.Errorf("%w: %w", errIdentity, errno)
			return
		}
		err = ask()
	})
	return err
}

// Permitted reports why this process may not probe, if so.
func Permitted() error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	switch {
	case err == nil:
		return unix.Close(fd)
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("too few privileges: probing a mount needs CAP_SYS_ADMIN; run as root, or set securityContext.privileged: true (open_tree: %w)", err)
	case errors.Is(err, unix.ENOSYS):
		return fmt.Errorf("probing a mount needs Linux 5.2 or later, and no seccomp filter on the mount API (open_tree: %w)", err)
	default:
		return nil
	}
}
