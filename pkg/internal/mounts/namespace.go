package mounts

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// EnterHost moves the calling thread to the mount namespace of PID 1. The thread must be locked, and
// must never be used for anything else. It needs hostPID, CAP_SYS_ADMIN and CAP_SYS_CHROOT.
func EnterHost() error {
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
