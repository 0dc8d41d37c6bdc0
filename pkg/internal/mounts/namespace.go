package mounts

import (
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// OnSpareThread runs f on a thread that ends afterwards, so that f may change its identity or its namespaces.
func OnSpareThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		// The main thread will not do: it never ends, and /proc/self shows its identity and its mounts.
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			OnSpareThread(f)
			return
		}
		f()
	}()
	<-done
}

// InHost runs f in the mount namespace of PID 1. It needs hostPID, CAP_SYS_ADMIN and CAP_SYS_CHROOT.
func InHost(f func() error) (err error) {
	OnSpareThread(func() {
		if err = enterHost(); err == nil {
			err = f()
		}
	})
	return err
}

func enterHost() error {
	namespace, err := unix.Open("/proc/1/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the host's mount namespace: %w", err)
	}
	defer unix.Close(namespace)
	if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(namespace, unix.CLONE_NEWNS)); err != nil {
		return fmt.Errorf("enter the host's mount namespace: %w", err)
	}
	return nil
}
