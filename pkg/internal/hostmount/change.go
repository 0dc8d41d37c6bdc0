package hostmount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// errNotNeeded means that the path is as wanted already, or has gone.
var errNotNeeded = errors.New("nothing to do")

// apply checks everything again for itself: the agent's decision is some milliseconds old.
func apply(ctx context.Context, change fault.MountChange) error {
	switch change.Action {
	case fault.Clear:
		return detach(change.Path, change.Device)
	case fault.PlugStaging:
		return plugStaging(ctx, change.Path, change.Staging)
	case fault.PlugTarget:
		return lockAndPlug(ctx, change.Path, newEmptyPlug)
	default:
		return fmt.Errorf("unknown action %q", change.Action)
	}
}

// open follows no symbolic link: a pod can make those in its own folders.
func open(path string) (int, error) {
	fd, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	for name := range strings.SplitSeq(path[1:], "/") {
		if err != nil {
			break
		}
		above := fd
		fd, err = unix.Openat(above, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		_ = unix.Close(above)
	}
	if err != nil {
		return -1, fmt.Errorf("open %q: %w", path, err)
	}
	return fd, nil
}

func detach(path string, device fault.Device) error {
	// The descriptor pins the mount, so its device number cannot go to another connection meanwhile.
	fd, err := open(path)
	if err != nil {
		return unlessGone(err)
	}
	defer unix.Close(fd)
	if _, err := openControl(); err != nil {
		return err
	}
	table, err := hostTable()
	if err != nil {
		return err
	}
	top, _ := table.Containing(path)
	if pinned, err := mounts.DeviceOf(fd); err != nil || pinned != device || top.Path != path || top.Device != device {
		return fmt.Errorf("device %v is not mounted at %q", device, path)
	}
	// A detach takes along whatever is mounted below.
	for m := range table.Visible(func(_ bool, at string) bool { return at == path || strings.HasPrefix(at, path+"/") }) {
		if !m.Plug && !ended(m) {
			return fmt.Errorf("the mount at %q is not dead", m.Path)
		}
	}
	if err := unmount(fd, path); err != nil {
		return err
	}
	if top.Plug && top.Covers {
		return detachBareBind(path)
	}
	return nil
}

// detachBareBind removes a pod's bind of a bare staging directory. Otherwise the next plug
// on that directory would propagate here again, and be in kubelet's way again.
func detachBareBind(path string) error {
	fd, err := open(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if top, err := mountAt(path); err != nil || top.Path != path || !kubelet.IsBareBind(top) {
		return err
	}
	return unmount(fd, path)
}

func unmount(fd int, path string) error {
	// The kernel detaches the topmost mount, even through a descriptor. One that
	// was stacked here in the microseconds since the table was read would go instead.
	if err := unix.Unmount(fmt.Sprint("/proc/thread-self/fd/", fd), unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detach %q: %w", path, err)
	}
	return nil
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

func newDeadPlug() (int, error) { return probe.NewDeadMount(mounts.PlugSource) }

func newEmptyPlug() (int, error) {
	return mounts.NewDetached("tmpfs", map[string]string{"source": mounts.PlugSource, "size": "4k", "ro": ""})
}

// plugStaging spares a later staging of the volume, whose directory is empty only because the driver has yet to mount it.
func plugStaging(ctx context.Context, path string, meant fault.StagingID) error {
	return lockAndPlug(ctx, path, func() (int, error) {
		// The directory is open by now. If kubelet replaces it after this check, the plug does not reach the new one.
		if current, _ := kubelet.StagedIn(filepath.Dir(path)); meant != (fault.StagingID{}) && current != meant {
			return -1, errNotNeeded
		}
		return newDeadPlug()
	})
}

func lockAndPlug(ctx context.Context, path string, newMount func() (int, error)) error {
	l, err := awaitLock(ctx, filepath.Dir(path))
	if err != nil {
		return unlessGone(err)
	}
	defer l.release()
	return plug(path, newMount)
}

// plug leaves a path alone that has a mount, or that does not exist: no pod can write to the disk through either.
func plug(path string, newMount func() (int, error)) error {
	if top, err := mountAt(path); err != nil || top.Path == path {
		return cmp.Or(err, errNotNeeded)
	}
	target, err := open(path)
	if err != nil {
		return unlessGone(err)
	}
	defer unix.Close(target)
	source, err := newMount()
	if err != nil {
		return err
	}
	err = unix.MoveMount(source, "", target, "", byDescriptors)
	// While this is open, the driver's unmount fails with EBUSY.
	_ = unix.Close(source)
	if err != nil {
		return unlessGone(fmt.Errorf("mount on %q: %w", path, err))
	}
	// The driver may have mounted there at the same moment.
	top, err := mountAt(path)
	if err == nil && top.Plug && top.Covers {
		return cmp.Or(detach(path, top.Device), errNotNeeded)
	}
	return err
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return errNotNeeded
	}
	return err
}
