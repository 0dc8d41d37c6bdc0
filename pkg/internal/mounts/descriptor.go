package mounts

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// NewDetached makes a file system that is mounted nowhere. An option with no value is a flag. It needs CAP_SYS_ADMIN.
func NewDetached(fsType string, options map[string]string) (fd int, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("mount %s: %w", fsType, err)
		}
	}()
	fs, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(fs)
	for name, value := range options {
		if value == "" {
			err = unix.FsconfigSetFlag(fs, name)
		} else {
			err = unix.FsconfigSetString(fs, name, value)
		}
		if err != nil {
			return -1, err
		}
	}
	if err := unix.FsconfigCreate(fs); err != nil {
		return -1, err
	}
	return unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC, 0)
}

// DeviceOf returns the device of an open file. It never asks a FUSE daemon.
func DeviceOf(fd int) (fault.Device, error) {
	var stat unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return fault.NewDevice(stat.Dev_major, stat.Dev_minor), err
}

// DeviceAbove returns the device of the folder in which a path lies.
func DeviceAbove(path string) (fault.Device, error) {
	var stat unix.Stat_t
	err := unix.Stat(filepath.Dir(path), &stat)
	return fault.NewDevice(unix.Major(stat.Dev), unix.Minor(stat.Dev)), err
}
