package hostmount

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// A seal makes the directory beneath a mount point immutable. A container that starts while the path is bare
// then cannot write to the node's disk, and kubelet cannot remove the path, and so cannot finish unpublishing it.
//
// sealMark tells any later agent that the flag is a seal. Administrators and drivers set it too.
const sealMark = "trusted.fusewatch.seal"

const immutable = 0x10 // FS_IMMUTABLE_FL

// undersides reaches the directories that mounts hide, through copies of the host's file systems that have no mounts in them.
type undersides struct {
	table  *mounts.Table
	copies map[string]int // by mount point
}

func newUndersides() *undersides { return &undersides{copies: map[string]int{}} }

func (u *undersides) close() {
	for _, fd := range u.copies {
		_ = unix.Close(fd)
	}
}

func (u *undersides) open(path string) (fd int, err error) {
	if u.table == nil {
		if u.table, err = hostTable(); err != nil {
			return -1, err
		}
	}
	disk, _ := u.table.Containing(filepath.Dir(path))
	if disk.IsFUSE() {
		return -1, fmt.Errorf("%q lies in a FUSE mount", path)
	}
	if _, copied := u.copies[disk.Path]; !copied {
		if fd, err = unix.OpenTree(unix.AT_FDCWD, disk.Path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
			return -1, err
		}
		// Otherwise the copy may receive what is mounted later.
		if err := makePrivate(fd); err != nil {
			return -1, errors.Join(err, unix.Close(fd))
		}
		u.copies[disk.Path] = fd
	}
	return unix.Openat2(u.copies[disk.Path], "./"+strings.TrimPrefix(path, disk.Path), &unix.OpenHow{
		Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
}

// folder returns the directory beneath a path as a mount table names it. The path must have been opened.
func (u *undersides) folder(path string) mounts.Folder {
	above := u.table.FolderAt(filepath.Dir(path))
	return mounts.Folder{Device: above.Device, Path: filepath.Join(above.Path, filepath.Base(path))}
}

func (u *undersides) sealed(path string) (directory fileID, is bool) {
	fd, err := u.open(path)
	if err != nil {
		return fileID{}, false
	}
	defer unix.Close(fd)
	directory, _ = identify(fd, "")
	_, err = unix.Fgetxattr(fd, sealMark, nil)
	return directory, err == nil
}

// checkEmpty is for a directory that is to be bare for a while. A seal does not protect what lies in it.
func (u *undersides) checkEmpty(path string) error {
	fd, err := u.open(path)
	if err != nil {
		return fmt.Errorf("open the directory beneath %q: %w", path, err)
	}
	directory := os.NewFile(uintptr(fd), path)
	defer directory.Close()
	if names, _ := directory.Readdirnames(1); len(names) > 0 {
		return fmt.Errorf("the directory beneath %q has files on the node's disk, such as %.100q; move them away", path, names[0])
	}
	return nil
}

// seal needs CAP_LINUX_IMMUTABLE.
func (u *undersides) seal(path string) error {
	err := u.withFlags(path, func(fd, flags int) error {
		if flags&immutable != 0 {
			return nil
		}
		if err := unix.Fsetxattr(fd, sealMark, nil, 0); err != nil {
			return err
		}
		err := unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, flags|immutable)
		if err != nil {
			_ = unix.Fremovexattr(fd, sealMark)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("make the directory at %q immutable, which keeps containers from writing to the node's disk: %w", path, err)
	}
	return nil
}

func (u *undersides) withFlags(path string, f func(fd, flags int) error) error {
	fd, err := u.open(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	flags, err := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS)
	if err != nil {
		return err
	}
	return f(fd, int(flags))
}
