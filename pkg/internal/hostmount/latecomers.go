package hostmount

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// bareBinds returns the pods' targets that are binds of the staging directory itself, covered or not.
func (g *guard) bareBinds() (binds []mounts.Attachment) {
	table, err := hostTable()
	if err != nil {
		return nil
	}
	bare := table.FolderAt(filepath.Dir(g.staging))
	bare.Path += "/" + filepath.Base(g.staging)
	for _, path := range table.PathsOf(bare) {
		if place, known := g.dir.Locate(path); known && place.Kind == fault.CSI && !place.Nested {
			binds = append(binds, table.Stack(path)...)
		}
	}
	return slices.DeleteFunc(binds, func(m mounts.Attachment) bool { return m.Origin() != bare })
}

// stopLatecomers turns each such target into a sealed, empty one. Its pod gets a plug, and then a remount of its own.
func (g *guard) stopLatecomers() (errs error) {
	for _, bind := range g.bareBinds() {
		pod, _ := g.dir.PodOf(bind.Path)
		if err := errors.Join(unlessMissing(g.below.seal(g.staging)), g.seal(fault.Use{Pod: pod, Path: bind.Path})); err != nil {
			errs = errors.Join(errs, err)
			continue
		}
		for _, path := range []string{g.staging, bind.Path} {
			if _, known := g.emptied[path]; !known {
				g.emptied[path] = -1
			}
		}
		errs = errors.Join(errs, g.unbind(bind.Path))
	}
	return errs
}

// unbind takes a bind of the bare staging directory off a target. If the driver has just mounted on that directory, its mount
// covers the bind too, and kubelet's unmount of the one would take the other along. So both go now, and the staging mount is put back.
func (g *guard) unbind(target string) error {
	staging, isStaged := topAt(g.staging)
	if top, _ := topAt(target); !isStaged || !top.Covers || top.Device != staging.Device {
		return detachPlain(target)
	}
	clone := copyOf(staging)
	if clone < 0 {
		return fmt.Errorf("%q was published from the bare staging directory", target)
	}
	defer unix.Close(clone)
	if err := unix.Unmount(target, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
		return fmt.Errorf("detach %q: %w", target, err)
	}
	err := detachPlain(target)
	if restored := putBack(g.staging, clone); !errors.Is(restored, errNotNeeded) {
		err = errors.Join(err, restored)
	}
	return err
}

func unlessMissing(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// detachPlain takes a mount of the node's disk off a path that was bare a moment ago.
func detachPlain(path string) error {
	fd, err := open(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	disk, _ := mountAt(filepath.Dir(path))
	if top, mounted := topAt(path); !mounted || top.Device != disk.Device {
		return nil
	}
	return unmount(fd, path)
}
