package hostmount

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// applyAll goes on after a failure, and returns the changes that it has made.
func applyAll(dir kubelet.Dir, changes []fault.MountChange) (made []fault.MountChange, errs error) {
	disk := bare.NewDisk(dir)
	defer disk.Close()
	for _, change := range changes {
		if !dir.Contains(change.Path) && change.Action != fault.Unblock {
			return made, fmt.Errorf("%q is outside kubelet's directory", change.Path)
		}
		done, err := apply(disk, change)
		if !errors.Is(err, unix.ENOENT) {
			made, errs = append(made, done...), errors.Join(errs, err)
		}
	}
	return made, errs
}

// apply checks everything again for itself: the agent's decision is some milliseconds old.
func apply(disk *bare.Disk, change fault.MountChange) (made []fault.MountChange, err error) {
	if change.Action == fault.Clear || change.Action == fault.Unblock {
		take := detach
		if change.Action == fault.Unblock {
			take = unblock
		}
		if err := take(change.Path, change.Device); err != nil {
			return nil, err
		}
		return []fault.MountChange{change}, nil
	}
	// A later staging's directory is empty only because the driver has yet to mount it.
	current, _ := kubelet.StagedIn(filepath.Dir(change.Path))
	if _, mounted := topAt(change.Path); mounted || change.Staging != (fault.StagingID{}) && change.Staging != current {
		return nil, nil
	}
	// A plug would hide the files. And they, not the lack of a mount, are what keeps a stopped pod from ending.
	made, err = setAside(disk, change.Path)
	if err != nil || len(made) > 0 && change.Action == fault.Fill {
		return made, err
	}
	kind := bare.Dead
	if change.Action == fault.Fill {
		kind = bare.Empty
	}
	watch, err := followHost()
	if err != nil {
		return made, err
	}
	plugged, err := bare.Plug(change.Path, kind, watch)
	if plugged {
		made = append(made, change)
	}
	return made, err
}

// setAside does nothing unless the directory beneath a path has files.
func setAside(disk *bare.Disk, path string) (made []fault.MountChange, err error) {
	if directory, _ := disk.Inspect(path); !directory.HasFiles {
		return nil, nil
	}
	// A dead mount keeps containers off the directory, so it goes only if it is what prevents the move.
	to, err := disk.SetAside(path)
	if errors.Is(err, unix.EBUSY) {
		if err := makeBare(path); err != nil {
			return nil, err
		}
		to, err = disk.SetAside(path)
	}
	if to != "" {
		made = []fault.MountChange{{Action: fault.SetAside, Path: path, To: to}}
	}
	return made, err
}

var errNotDead = errors.New("the mount there is not dead")

// makeBare detaches the dead mounts at a path.
func makeBare(path string) error {
	for {
		top, mounted := topAt(path)
		if !mounted {
			return nil
		}
		if !ended(top) && !top.Plug {
			return fmt.Errorf("%q: %w", path, errNotDead)
		}
		if err := detach(path, top.Device); err != nil {
			return err
		}
	}
}

func detach(path string, device fault.Device) error {
	return withDead(path, device, hostTable, func(mount int, _ *mounts.Table) error { return detachTop(mount, path) })
}

// detachIfStillThere goes by an earlier table, since a reading for each of a volume's targets would take time with the square of their number.
// It does nothing unless the path still has that table's dead FUSE mount. Whatever has been mounted inside that
// since would go along, but a dead mount has no path to mount on unless the kernel has that cached.
func detachIfStillThere(path string, earlier *mounts.Table) {
	top, _ := earlier.Top(path)
	_ = withDead(path, top.Device, func() (*mounts.Table, error) { return earlier, nil }, func(mount int, _ *mounts.Table) error {
		if !ended(top) {
			return errNotDead // a plug's number may have gone to a live connection
		}
		return detachTop(mount, path)
	})
}

// The kernel detaches the topmost mount, even through a descriptor. One that
// was stacked here in the microseconds since that was opened would go instead.
func detachTop(mount int, path string) error {
	if err := unix.Unmount(fmt.Sprint("/proc/thread-self/fd/", mount), unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detach %q: %w", path, err)
	}
	return nil
}

// unblock never leaves the path bare: a container that follows the host would write to the node's disk at once.
// So on a kernel that cannot mount beneath, the first dead mount stays beneath the plug.
func unblock(path string, device fault.Device) error {
	return withDead(path, device, hostTable, func(dead int, table *mounts.Table) error {
		if stack := table.Stack(path); len(stack) > 1 && stack[1].Plug {
			return detachTop(dead, path)
		}
		plug, err := bare.Full.NewMount()
		if err != nil {
			return err
		}
		defer unix.Close(plug)
		if !canMountBeneath() {
			return unix.MoveMount(plug, "", dead, "", byDescriptors)
		}
		if err := unix.MoveMount(plug, "", dead, "", byDescriptors|moveMountBeneath); err != nil {
			return fmt.Errorf("mount beneath %q: %w", path, err)
		}
		return detachTop(dead, path)
	})
}

// withDead gives a call a descriptor of the mount at a path, if that is a device's, and it and all below it are dead.
func withDead(path string, device fault.Device, readTable func() (*mounts.Table, error), call func(mount int, table *mounts.Table) error) error {
	// The descriptor pins the mount, so its device number cannot go to another connection meanwhile.
	fd, err := bare.Open(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, err := openControl(); err != nil {
		return err
	}
	table, err := readTable()
	if err != nil {
		return err
	}
	top, _ := table.Top(path)
	if pinned, err := mounts.DeviceOf(fd); err != nil || pinned != device || top.Device != device {
		return fmt.Errorf("device %v is not mounted at %q", device, path)
	}
	// A detach takes along whatever is mounted below.
	for m := range table.Visible(func(_ bool, at string) bool { return fault.Within(at, path) }) {
		if !m.Plug && !ended(m) {
			return fmt.Errorf("the mount at %q is not dead", m.Path)
		}
	}
	return call(fd, table)
}

// ended is the kernel's word that a mount is dead.
func ended(m mounts.Mount) bool {
	control, err := openControl()
	if err != nil || !m.IsFUSE() {
		return false
	}
	handle, err := control.Open(m.Device)
	if err != nil {
		return false
	}
	defer handle.Close()
	return handle.Status() == probe.Ended
}

// openControl's result lasts as long as the helper.
var openControl = sync.OnceValues(probe.OpenControl)
