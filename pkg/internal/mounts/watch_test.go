package mounts

import (
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Go's runtime signals its own threads to preempt them.
func TestASignalIsNoChangeOfTheTable(t *testing.T) {
	unchanging := filepath.Join(t.TempDir(), "mountinfo")
	if err := os.WriteFile(unchanging, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	watch, err := NewWatch(unchanging)
	if err != nil {
		t.Fatal(err)
	}
	defer watch.Close()

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, end := unix.Gettid(), time.Now().Add(200*time.Millisecond)
	var signals sync.WaitGroup
	defer signals.Wait()
	signals.Go(func() {
		for time.Now().Before(end) {
			_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
		}
	})
	for time.Now().Before(end) {
		if version := watch.Version(); version != 0 {
			t.Fatalf("the version is %d, want 0", version)
		}
	}
}
