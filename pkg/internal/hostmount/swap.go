package hostmount

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// moveMountBeneath needs Linux 6.5.
const moveMountBeneath = 0x200

const byDescriptors = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH

// errMoved means that the table no longer shows the namespace as it is.
var errMoved = fmt.Errorf("the container's mounts keep changing: %w", fault.ErrTryAgain)

// propagation is how a new mount relates to the host's, of which it is a copy.
type propagation uint64

const (
	private  propagation = unix.MS_PRIVATE
	follower propagation = unix.MS_SLAVE
	peer     propagation = unix.MS_SHARED
)

// source is a folder or a file in one of the host's mounts.
type source struct {
	root  string // the host's path of the volume
	below string // relative, and "." for all of it
	// in is where root must lead.
	in mounts.Folder
}

// clone makes a detached copy, on the host's thread. The volume's contents are a container's to choose, so it follows no link.
func (s source) clone() (int, error) {
	root, err := bare.Open(s.root)
	if err != nil {
		return -1, err
	}
	defer unix.Close(root)
	if device, err := mounts.DeviceOf(root); err != nil || device != s.in.Device {
		return -1, fmt.Errorf("the host's mount at %q has changed", s.root)
	}
	folder := root
	// Even a look-up of "." can ask the daemon, which may be dead or still starting.
	if s.below != "." {
		folder, err = unix.Openat2(root, s.below, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
		})
		if err != nil {
			return -1, fmt.Errorf("open the subPath %.200q in the new mount, following no link: %w", s.below, err)
		}
		defer unix.Close(folder)
	}
	clone, err := unix.OpenTree(folder, "", unix.AT_EMPTY_PATH|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("copy the mount at %q: %w", s.root, err)
	}
	return clone, nil
}

// CanSwap says why this kernel cannot restrict a mount before it is attached.
func CanSwap() error {
	if err := unix.MountSetattr(-1, "", 0, &unix.MountAttr{}); errors.Is(err, unix.ENOSYS) {
		return errors.New("repair in place needs Linux 5.12 or later")
	}
	return nil
}

// canMountBeneath relies on the kernel checking the flags before the descriptors.
func canMountBeneath() bool {
	return !errors.Is(unix.MoveMount(-1, "", -1, "", byDescriptors|moveMountBeneath), unix.EINVAL)
}

func makePrivate(mount int) error {
	return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: uint64(private)})
}

// swap puts a copy of a source in the place of some mounts at one path, the topmost
// first. The copy has the restrictions of them all, and the path is never bare.
func (n *namespace) swap(old []mounts.Attachment, from source, p propagation) error {
	clone, err := from.clone()
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	if err := n.attach(clone, old, p); err != nil {
		return fmt.Errorf("swap the mount at %.200q: %w", old[0].Path, err)
	}
	if p == peer && canMountBeneath() {
		if err := n.joinPeers(clone, from); err != nil {
			return fmt.Errorf("let the mount at %.200q propagate to the host: %w", old[0].Path, err)
		}
	}
	return nil
}

func (n *namespace) attach(clone int, old []mounts.Attachment, p propagation) error {
	replace := coverWith
	if canMountBeneath() {
		// The old mount is unmounted from on top of the new one. Peers of that would lose what is on top of them.
		replace = swapBeneath
		if p == peer {
			p = private
		}
	}
	if err := restrict(clone, old, p); err != nil {
		return err
	}
	lowest := len(old) - 1
	for _, m := range old[:lowest] {
		if err := n.detach(m); err != nil {
			return err
		}
	}
	return n.at(old[lowest], func(mount int) error { return replace(clone, mount) })
}

func restrict(clone int, like []mounts.Attachment, p propagation) error {
	attributes := unix.MountAttr{Propagation: uint64(p)}
	for _, m := range like {
		attributes.Attr_set |= m.Restrictions
	}
	return unix.MountSetattr(clone, "", unix.AT_EMPTY_PATH, &attributes)
}

func swapBeneath(clone, old int) error {
	if err := unix.MoveMount(clone, "", old, "", byDescriptors|moveMountBeneath); err != nil {
		return err
	}
	return unix.Unmount(descriptorPath(old), unix.MNT_DETACH)
}

// coverWith is for kernels that cannot mount beneath. Detaching the old mount first would bare the folder under it.
func coverWith(clone, old int) error {
	// Otherwise the new mount would also cover the old one's peers, which other pods have with other restrictions.
	if err := makePrivate(old); err != nil {
		return err
	}
	err := unix.MoveMount(clone, "", old, "", byDescriptors)
	if errors.Is(err, unix.ENOENT) {
		return errors.New("the kernel has invalidated this subPath, and replacing it then needs Linux 6.5 or later")
	}
	return err
}

func (n *namespace) joinPeers(mount int, from source) error {
	member, err := from.clone()
	if err != nil {
		return err
	}
	defer unix.Close(member)
	return n.do(func() error {
		// Under a shared parent it has got a peer group of its own.
		if err := makePrivate(mount); err != nil {
			return err
		}
		return unix.MoveMount(member, "", mount, "", byDescriptors|unix.MOVE_MOUNT_SET_GROUP)
	})
}

// detach takes the topmost mount off a stack.
func (n *namespace) detach(top mounts.Attachment) error {
	return n.at(top, func(mount int) error { return unix.Unmount(descriptorPath(mount), unix.MNT_DETACH) })
}

// at calls f in the namespace with a descriptor of exactly that mount. What becomes of its path after that does not matter.
func (n *namespace) at(m mounts.Attachment, f func(mount int) error) error {
	return n.do(func() error {
		fd, err := unix.Openat2(unix.AT_FDCWD, m.Path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
		if err != nil {
			return fmt.Errorf("%w: %w", errMoved, err)
		}
		defer unix.Close(fd)
		// With no field asked for, FUSE answers by itself, and to any user.
		var stat unix.Statx_t
		if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat); err != nil {
			return err
		}
		// On btrfs, a subvolume has a device number that the table does not show.
		otherConnection := m.IsFUSE() && fault.NewDevice(stat.Dev_major, stat.Dev_minor) != m.Device
		if stat.Mnt_id != uint64(m.ID) || stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 || otherConnection {
			return errMoved
		}
		return f(fd)
	})
}

// checkSwappable refuses a swap that would hide a mount, or be seen outside the container.
func checkSwappable(old []mounts.Attachment, host *mounts.Table) error {
	for _, m := range old {
		if len(m.Inside) > 0 {
			return errHides(m.Inside[0])
		}
		if host.Receives(m.ParentGroup) {
			return fmt.Errorf("a swap at %.200q would propagate to the host", m.Path)
		}
	}
	return nil
}

// maxReadings bounds how often a table is read again, because the container has changed it or has moved a mount point.
const maxReadings = 5

// swapping makes one swap.
type swapping func() error

// untilNoneIsLeft makes the swaps that a reading of the table calls for. It ends on a reading that calls for none.
func (n *namespace) untilNoneIsLeft(find func(*mounts.Table) []swapping) error {
	for range maxReadings {
		table, err := n.table()
		if err != nil {
			return err
		}
		swaps := find(table)
		if len(swaps) == 0 {
			return nil
		}
		for _, swap := range swaps {
			if err := swap(); err != nil && !errors.Is(err, errMoved) {
				return err
			}
		}
	}
	return errMoved
}
