// Package bare works on the directories of the node's disk that lie beneath kubelet's mount points:
// it seals them, plugs them, and sets them aside. It never removes a file, and never waits for a FUSE daemon.
//
// All of it but Stranded must run on a thread in the host's mount namespace.
package bare

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// A seal makes a directory immutable. A container that starts on it cannot write to the node's disk,
// and a driver can still mount on it, but not remove it.
//
// sealMark tells any later agent that the flag is a seal. Administrators and drivers set the flag too.
const (
	sealMark  = "trusted.fusewatch.seal"
	immutable = 0x10 // FS_IMMUTABLE_FL
)

// Disk reaches targets and staging directories through copies of kubelet's folders that have no mounts in them.
// Stepping onto a mount could block, and could make kubelet's unmount fail.
type Disk struct {
	dir    kubelet.Dir
	copies map[string]int // by the folder that was copied
}

// NewDisk returns a Disk, which must be closed.
func NewDisk(dir kubelet.Dir) *Disk { return &Disk{dir, map[string]int{}} }

// Close releases the copies.
func (d *Disk) Close() {
	for _, fd := range d.copies {
		_ = unix.Close(fd)
	}
}

func (d *Disk) open(path string) (*os.File, error) {
	area := d.dir.AreaOf(path)
	if _, copied := d.copies[area]; !copied {
		fd, err := unix.OpenTree(unix.AT_FDCWD, area, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return nil, fmt.Errorf("copy %q: %w", area, err)
		}
		// Otherwise the copy may receive what is mounted later. That is not so on a kernel that lacks the call.
		_ = unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: unix.MS_PRIVATE})
		d.copies[area] = fd
	}
	fd, err := walk(d.copies[area], strings.TrimPrefix(path, area+"/"), unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, fmt.Errorf("open the directory beneath %q: %w", path, err)
	}
	return os.NewFile(uintptr(fd), path), nil
}

// Open returns an O_PATH descriptor of whatever an absolute path leads to.
func Open(path string) (int, error) {
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(root)
	fd, err := walk(root, path[1:], unix.O_PATH)
	if err != nil {
		return -1, fmt.Errorf("open %q: %w", path, err)
	}
	return fd, nil
}

// walk follows no symbolic link: a pod can make those in its own folders.
func walk(from int, path string, flags int) (int, error) {
	name, rest, isFolder := strings.Cut(path, "/")
	if !isFolder {
		return unix.Openat(from, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	}
	folder, err := unix.Openat(from, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(folder)
	return walk(folder, rest, flags)
}

// Directory is the state of the directory beneath a path.
type Directory struct {
	ID               kubelet.FileID
	Sealed, HasFiles bool
}

// Inspect fails with ENOENT if there is no directory, and with ENOTDIR if the driver has put a link or a file there.
func (d *Disk) Inspect(path string) (Directory, error) {
	file, err := d.open(path)
	if err != nil {
		return Directory{}, err
	}
	defer file.Close()
	id, err := kubelet.Identify(int(file.Fd()), "")
	_, unmarked := unix.Fgetxattr(int(file.Fd()), sealMark, nil)
	names, _ := file.Readdirnames(1)
	return Directory{ID: id, Sealed: unmarked == nil, HasFiles: len(names) > 0}, err
}

// Seal first makes the directory if a driver has removed it, since a container's runtime would. It needs CAP_LINUX_IMMUTABLE.
func (d *Disk) Seal(path string) error {
	err := Make(path)
	if err == nil {
		err = d.withFlags(path, func(fd, flags int) error {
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
	}
	if err != nil {
		return fmt.Errorf("make the directory at %q immutable, which keeps containers from writing to the node's disk: %w", path, err)
	}
	return nil
}

// Unseal leaves a flag alone that is no seal.
func (d *Disk) Unseal(path string) error {
	if directory, err := d.Inspect(path); !directory.Sealed {
		return unlessGone(err)
	}
	return d.withFlags(path, func(fd, flags int) error {
		if err := unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, flags&^immutable); err != nil {
			return fmt.Errorf("make %q writable again: %w", path, err)
		}
		return unix.Fremovexattr(fd, sealMark)
	})
}

func (d *Disk) withFlags(path string, use func(fd, flags int) error) error {
	file, err := d.open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	if err != nil {
		return err
	}
	return use(int(file.Fd()), int(flags))
}

// Make gives a path a directory, with the mode that kubelet gives it, unless it has one.
func Make(path string) error {
	if err := os.Mkdir(path, 0o750); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}
