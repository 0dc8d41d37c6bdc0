//go:build rig

package hostmount

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mountPoint(t *testing.T) string {
	path := t.TempDir() + "/mount"
	check(t, os.Mkdir(path, 0o755))
	t.Cleanup(func() {
		for unix.Unmount(path, unix.MNT_DETACH) == nil {
		}
	})
	return path
}

func top(t *testing.T, path string) mounts.Mount {
	t.Helper()
	m, err := mountAt(path)
	check(t, err)
	return m
}

// mountFUSE makes a connection whose daemon never answers, and returns what ends it.
func mountFUSE(t *testing.T, path string) (device fault.Device, end func()) {
	t.Helper()
	fuse, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	check(t, err)
	end = func() { _ = fuse.Close() }
	t.Cleanup(end)
	check(t, unix.Mount("daemon", path, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fuse.Fd())))
	return top(t, path).Device, end
}

func TestOnlyTheDeadMountThatWasMeantIsDetached(t *testing.T) {
	path := mountPoint(t)
	clearing := func(at string, device fault.Device) error {
		return apply(t.Context(), fault.MountChange{Action: fault.Clear, Path: at, Device: device})
	}
	refused := func(why, at string, device fault.Device) {
		t.Helper()
		if before := top(t, path); clearing(at, device) == nil || top(t, path).Device != before.Device {
			t.Fatalf("a clear went ahead, though %s", why)
		}
	}
	device, end := mountFUSE(t, path)
	refused("the connection is up", path, device)
	end()
	refused("another device was meant", path, device+1)
	link := t.TempDir() + "/link"
	check(t, os.Symlink(path, link))
	refused("the path is a link", link, device)

	check(t, unix.Mount("tmpfs", path, "tmpfs", 0, ""))
	refused("a live mount is on top", path, device)
	refused("the mount is not FUSE", path, top(t, path).Device)
	check(t, unix.Unmount(path, 0))

	check(t, clearing(path, device))
	if _, err := os.Stat(path); err != nil || top(t, path).Path == path {
		t.Errorf("the mount is still there, or the directory is not: %v", err)
	}
}

func TestAPlugStopsWritesToTheDisk(t *testing.T) {
	for action, want := range map[fault.MountAction]error{fault.PlugStaging: unix.ENOTCONN, fault.PlugTarget: unix.EROFS} {
		path := mountPoint(t)
		check(t, apply(t.Context(), fault.MountChange{Action: action, Path: path}))
		if err := os.WriteFile(path+"/file", nil, 0o644); !errors.Is(err, want) {
			t.Errorf("after %s a write gave %v, want %v", action, err, want)
		}
		for _, needless := range []string{path, path + "-that-has-gone"} {
			if err := apply(t.Context(), fault.MountChange{Action: action, Path: needless}); !errors.Is(err, errNotNeeded) {
				t.Errorf("%s on %s gave %v", action, needless, err)
			}
		}
		check(t, apply(t.Context(), fault.MountChange{Action: fault.Clear, Path: path, Device: top(t, path).Device}))
		if top(t, path).Path == path {
			t.Errorf("after %s and a clear, a mount is left", action)
		}
	}
}

func TestAPlugReachesBindsOfTheBareDirectoryAndIsClearedWithThem(t *testing.T) {
	target, staging := mountPoint(t), filepath.Dir(mountPoint(t))+"/globalmount"
	check(t, os.Mkdir(staging, 0o755))
	t.Cleanup(func() { _ = unix.Unmount(staging, unix.MNT_DETACH) })
	check(t, unix.Mount(staging, target, "", unix.MS_BIND, ""))
	plugging := fault.MountChange{Action: fault.PlugStaging, Path: staging}
	if check(t, apply(t.Context(), plugging)); !top(t, target).Plug {
		t.Fatal("the plug has not reached the bind")
	}
	check(t, apply(t.Context(), fault.MountChange{Action: fault.Clear, Path: target, Device: top(t, target).Device}))
	if top(t, staging).Plug {
		t.Error("the staging directory has kept its plug, so the agent need not put it back")
	}
	if check(t, apply(t.Context(), plugging)); top(t, target).Path == target {
		t.Errorf("the target still has %+v", top(t, target))
	}
}
