//go:build rig

package hostmount

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mountPoint(t *testing.T) string {
	path := t.TempDir() + "/pods/mount"
	check(t, os.MkdirAll(path, 0o755))
	t.Cleanup(func() {
		for unix.Unmount(path, unix.MNT_DETACH) == nil {
		}
	})
	return path
}

func top(t *testing.T, path string) mounts.Mount {
	t.Helper()
	m, _ := topAt(path)
	return m
}

// change makes one, and returns what was done.
func change(what fault.MountChange) (made []fault.MountChange, err error) {
	dir, _, _ := strings.Cut(what.Path, "/pods/")
	return applyAll(kubelet.Dir(dir), []fault.MountChange{what})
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
		_, err := change(fault.MountChange{Action: fault.Clear, Path: at, Device: device})
		return err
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
	link := filepath.Dir(path) + "/link"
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
	for action, want := range map[fault.MountAction]error{fault.PlugStaging: unix.ENOTCONN, fault.Fill: unix.EROFS} {
		path := mountPoint(t)
		_, err := change(fault.MountChange{Action: action, Path: path})
		check(t, err)
		if err := os.WriteFile(path+"/file", nil, 0o644); !errors.Is(err, want) {
			t.Errorf("after %s a write gave %v, want %v", action, err, want)
		}
		for _, needless := range []string{path, path + "-that-has-gone"} {
			if made, err := change(fault.MountChange{Action: action, Path: needless}); len(made) > 0 || err != nil {
				t.Errorf("%s on %s gave %v, %v", action, needless, made, err)
			}
		}
		_, err = change(fault.MountChange{Action: fault.Clear, Path: path, Device: top(t, path).Device})
		if check(t, err); top(t, path).Path == path {
			t.Errorf("after %s and a clear, a mount is left", action)
		}
	}
}

func TestAPlugSparesAVolumesNextStaging(t *testing.T) {
	path := mountPoint(t)
	check(t, os.WriteFile(filepath.Dir(path)+"/vol_data.json", nil, 0o644))
	current, _ := kubelet.StagedIn(filepath.Dir(path))
	if made, err := change(fault.MountChange{Action: fault.PlugStaging, Path: path, Staging: fault.StagingID{Inode: current.Inode + 1}}); len(made) > 0 || err != nil {
		t.Errorf("a plug for another staging gave %v, %v", made, err)
	}
	if made, err := change(fault.MountChange{Action: fault.PlugStaging, Path: path, Staging: current}); len(made) != 1 || !top(t, path).Plug {
		t.Errorf("a plug for this staging gave %v, %v", made, err)
	}
}
