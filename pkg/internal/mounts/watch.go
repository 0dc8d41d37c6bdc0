package mounts

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// Watch follows changes to a mount table.
type Watch struct {
	// Polling mountinfo consumes the change, so each of the two uses has its own descriptor.
	waitFD, versionFD int
	stopFD            int

	mu      sync.Mutex
	version uint64

	reading      sync.Mutex // for the rest
	path         string
	table        *Table
	tableVersion uint64
}

// NewWatch starts following changes to a mountinfo file.
func NewWatch(table string) (*Watch, error) {
	w := Watch{path: table}
	var errs [3]error
	w.waitFD, errs[0] = unix.Open(table, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	w.versionFD, errs[1] = unix.Open(table, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	w.stopFD, errs[2] = unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err := errors.Join(errs[:]...); err != nil {
		w.Close()
		return nil, fmt.Errorf("watch %s: %w", table, err)
	}
	return &w, nil
}

// Version returns a number that grows whenever the table has changed since the last call.
func (w *Watch) Version() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(w.versionFD), Events: unix.POLLPRI}}, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n > 0 || err != nil {
			w.version++
		}
		return w.version
	}
}

// Table returns the table as it is now, and reads it only if it has changed. Its callers share one reading.
func (w *Watch) Table() (table *Table, err error) {
	w.reading.Lock()
	defer w.reading.Unlock()
	// With the version taken first, a change during the reading gets a reading of its own.
	if version := w.Version(); w.table == nil || version != w.tableVersion {
		w.table, err = Read(w.path)
		w.tableVersion = version
	}
	return w.table, err
}

// Top is Table.Top of the table as it is now.
func (w *Watch) Top(path string) (top Mount, mounted bool, err error) {
	table, err := w.Table()
	if err != nil {
		return Mount{}, false, err
	}
	top, mounted = table.Top(path)
	return top, mounted, nil
}

// Notify sends on changed after each change, until ctx ends. The changes that
// happen while a send waits come as one.
func (w *Watch) Notify(ctx context.Context, changed chan<- struct{}) {
	defer context.AfterFunc(ctx, func() { _, _ = unix.Write(w.stopFD, []byte{1, 0, 0, 0, 0, 0, 0, 0}) })()
	fds := []unix.PollFd{{Fd: int32(w.waitFD), Events: unix.POLLPRI}, {Fd: int32(w.stopFD), Events: unix.POLLIN}}
	for ctx.Err() == nil {
		if _, err := unix.Poll(fds, -1); err != nil {
			continue
		}
		select {
		case changed <- struct{}{}:
		case <-ctx.Done():
		}
	}
}

// Close ends the watch. Notify must have returned.
func (w *Watch) Close() {
	for _, fd := range []int{w.waitFD, w.versionFD, w.stopFD} {
		_ = unix.Close(fd)
	}
}
