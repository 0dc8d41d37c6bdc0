//go:build rig

package probe

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// Cloning the mount point itself makes several in a hundred of these unmounts fail.
func TestBackToBackClonesNeverMakeAnUnmountFail(t *testing.T) {
	source, target := t.TempDir(), t.TempDir()
	dir, err := os.Open(source)
	if err != nil {
		t.Fatal(err)
	}
	defer dir.Close()
	device, _ := mounts.DeviceOf(int(dir.Fd()))

	ctx, stop := context.WithCancel(t.Context())
	var probing sync.WaitGroup
	clones := 0
	probing.Go(func() {
		for ctx.Err() == nil {
			if clone, err := Open(mounts.Mount{Device: device, Path: target, Entry: target}); err == nil {
				clones++
				clone.Close()
			}
		}
	})
	for i := 0; i < 3000 && !t.Failed(); i++ {
		if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
			t.Error(err)
		}
		for start := time.Now(); time.Since(start) < time.Duration(i%50)*time.Microsecond; {
		}
		if err := unix.Unmount(target, 0); err != nil {
			t.Errorf("unmount %d: %v", i, err)
		}
	}
	stop()
	if probing.Wait(); clones == 0 {
		t.Error("no clone was made")
	}
}

func TestAnAbortNeverReachesTheNextOwnerOfANumber(t *testing.T) {
	control, err := OpenControl()
	if err != nil {
		t.Fatal(err)
	}
	defer control.Close()
	connect := func() (*Throwaway, *Handle) {
		conn, err := NewThrowaway()
		if err != nil {
			t.Fatal(err)
		}
		handle, err := control.Open(conn.Device)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(handle.Close)
		return conn, handle
	}
	// Another process of the machine can take the number first.
	for range 100 {
		first, stale := connect()
		first.Close()
		stranger, handle := connect()
		if stranger.Device != first.Device {
			stranger.Close()
			continue
		}
		defer stranger.Close()
		if stale.Abort() == nil || handle.Status() != Up {
			t.Error("the stranger was aborted")
		}
		if err := handle.Abort(); err != nil || handle.Status() != Ended {
			t.Errorf("its own handle did not abort it: %v", err)
		}
		return
	}
	t.Fatal("no number was reused")
}
