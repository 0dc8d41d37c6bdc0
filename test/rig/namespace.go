package rig

import (
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// /proc/self shows the main thread's mounts, so InMountsOf must never get that thread.
func init() { runtime.LockOSThread() }

// InMountsOf calls f in the mount namespace of the process that has a folder in /proc.
func InMountsOf(proc string, f func() error) error {
	namespace, err := unix.Open(proc+"/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(namespace)
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(namespace, unix.CLONE_NEWNS)); err != nil {
			done <- err
			return
		}
		done <- f()
	}()
	return <-done
}
