package trigger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Fanotify reports that some process has closed a fuse device node. The kernel
// does not say which connection that was, and reports it just before ending it.
type Fanotify struct {
	raw    syscall.RawConn
	file   *os.File
	device uint64
	buffer [16 << 10]byte
}

// NewFanotify watches no node until Mark is called. It needs CAP_SYS_ADMIN.
func NewFanotify(fuseDevice uint64) (*Fanotify, error) {
	// Without FAN_REPORT_FID the kernel sends no events for device nodes.
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_REPORT_FID|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY)
	if err != nil {
		return nil, fmt.Errorf("fanotify_init: %w", err)
	}
	f := &Fanotify{file: os.NewFile(uintptr(fd), "fanotify"), device: fuseDevice}
	f.raw, err = f.file.SyscallConn()
	return f, err
}

// Mark watches every fuse device node that a process has open. A mark is on an
// inode, and each container has a /dev/fuse of its own.
func (f *Fanotify) Mark(pid string) error {
	dir, err := os.Open("/proc/" + pid + "/fd")
	if err != nil {
		return nil // the process has ended
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	var target [256]byte
	for _, name := range names {
		// Reading the link, unlike following it, never touches the file's own file system.
		n, err := unix.Readlinkat(int(dir.Fd()), name, target[:])
		if err != nil || !strings.HasSuffix(strings.TrimSuffix(string(target[:n]), " (deleted)"), "/fuse") {
			continue
		}
		if err := f.markOpenFile(int(dir.Fd()), name); err != nil {
			return fmt.Errorf("mark the fuse device of process %s: %w", pid, err)
		}
	}
	return nil
}

func (f *Fanotify) markOpenFile(dir int, name string) error {
	// The process can reuse its descriptor at any time; this one stays put.
	fd, err := unix.Openat(dir, name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil // it has been closed
	}
	defer unix.Close(fd)
	var stat unix.Statx_t
	_ = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	if stat.Mode&unix.S_IFMT != unix.S_IFCHR || unix.Mkdev(stat.Rdev_major, stat.Rdev_minor) != f.device {
		return nil
	}
	var markErr error
	err = f.raw.Control(func(group uintptr) {
		markErr = unix.FanotifyMark(int(group), unix.FAN_MARK_ADD, unix.FAN_CLOSE_WRITE, unix.AT_FDCWD, fmt.Sprintf("/proc/self/fd/%d", fd))
	})
	return errors.Join(err, markErr)
}

// Next waits for one close or more, and says whether the kernel has dropped any.
// It returns os.ErrDeadlineExceeded at a deadline that is not zero, and another error after Close.
func (f *Fanotify) Next(deadline time.Time) (overflow bool, err error) {
	_ = f.file.SetReadDeadline(deadline)
	n, err := f.file.Read(f.buffer[:])
	if err != nil {
		return false, err
	}
	return overflowed(f.buffer[:n]), nil
}

func overflowed(events []byte) bool {
	for {
		var event unix.FanotifyEventMetadata
		size, err := binary.Decode(events, binary.NativeEndian, &event)
		if err != nil || int(event.Event_len) < size || int(event.Event_len) > len(events) {
			return false
		}
		if event.Mask&unix.FAN_Q_OVERFLOW != 0 {
			return true
		}
		events = events[event.Event_len:]
	}
}

// Close removes the marks and ends Next.
func (f *Fanotify) Close() { _ = f.file.Close() }
