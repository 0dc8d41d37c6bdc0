package config

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// pollPause is for a file that inotify cannot watch.
	pollPause = 2 * time.Second
	// Some file systems send no events, so a watched file is read after longestWait in any case.
	longestWait = time.Minute
	// eventPause follows each event, so that a busy folder costs little.
	eventPause = 100 * time.Millisecond
)

// fileWatch says when a file may have changed. Where a node has run out of inotify instances, it polls.
type fileWatch struct {
	path   string
	events *os.File
	active bool
}

func newFileWatch(path string) *fileWatch {
	fd, _ := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	return &fileWatch{path: path, events: os.NewFile(uintptr(fd), "inotify")}
}

// renew watches the folder, in which kubelet swaps a link, and whichever file the path now leads to.
func (w *fileWatch) renew() {
	const changes = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_DELETE_SELF
	w.active = false
	if raw, err := w.events.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, folderErr := unix.InotifyAddWatch(int(fd), filepath.Dir(w.path), changes)
			_, fileErr := unix.InotifyAddWatch(int(fd), w.path, changes)
			w.active = folderErr == nil && fileErr == nil
		})
	}
}

func (w *fileWatch) wait(ctx context.Context) {
	if !w.active {
		wake.Sleep(ctx, pollPause)
		return
	}
	_ = w.events.SetReadDeadline(time.Now().Add(longestWait))
	_, _ = w.events.Read(make([]byte, 4096))
	wake.Sleep(ctx, eventPause)
}

func (w *fileWatch) close() { _ = w.events.Close() }
