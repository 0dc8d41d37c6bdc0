package kubelet

import (
	"encoding/binary"
	"errors"
	"maps"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// StagingFolder returns the folder that holds a staged volume's record and its staging directory.
func (d Dir) StagingFolder(v fault.Volume) string {
	return d.join(stagingRoot, v.Driver, v.FolderName())
}

// StagingPath returns where a driver is told to stage a volume.
func (d Dir) StagingPath(v fault.Volume) string { return d.StagingFolder(v) + "/globalmount" }

// IsBareBind reports whether a mount is a bind of a staging directory that had nothing mounted on it.
func IsBareBind(m mounts.Mount) bool { return !m.IsFUSE() && strings.HasSuffix(m.Root, "/globalmount") }

// Staged reports whether kubelet has a record of having staged a volume. In doubt, it has.
// Older kubelets keep this record for drivers that do not stage too.
func (d Dir) Staged(v fault.Volume) (fault.StagingID, bool) {
	if v.Handle == "" {
		return fault.StagingID{}, false
	}
	return StagedIn(d.StagingFolder(v))
}

// StagedIn is Staged for a staging folder.
func StagedIn(folder string) (fault.StagingID, bool) {
	if TornDown(folder) {
		return fault.StagingID{}, false
	}
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, folder, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_INO|unix.STATX_BTIME, &stat)
	born := time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec))
	return fault.StagingID{Inode: stat.Ino, Born: born.UnixNano()}, !errors.Is(err, unix.ENOENT)
}

// StagingPathOf is StagingPath for a volume's ID.
func (d Dir) StagingPathOf(volume fault.VolumeID) string {
	return d.join(stagingRoot, string(volume), "globalmount")
}

// Stagings lists the volumes that have a staging folder. It reads no record, since that would look like an attempt to unstage.
func (d Dir) Stagings() (volumes []fault.VolumeID) {
	for _, driver := range names(d.join(stagingRoot)) {
		for _, sum := range names(d.join(stagingRoot, driver)) {
			volumes = append(volumes, fault.VolumeID(driver+"/"+sum))
		}
	}
	return volumes
}

// UnstageWatch notices kubelet's attempts to unstage volumes: each begins by
// reading the volume's record. It serves one goroutine, and its zero value is ready.
type UnstageWatch struct {
	fd      int
	volumes map[int32]fault.Volume // by inotify's watch descriptor; nil while fd is not open
}

// Add starts watching a volume. It fails where the node has run out of inotify instances.
func (w *UnstageWatch) Add(d Dir, v fault.Volume) (err error) {
	if w.volumes == nil {
		if w.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
			return err
		}
		w.volumes = map[int32]fault.Volume{}
	}
	watch, err := unix.InotifyAddWatch(w.fd, d.StagingFolder(v)+"/"+recordName, unix.IN_CLOSE_NOWRITE|unix.IN_DONT_FOLLOW)
	if err == nil {
		w.volumes[int32(watch)] = v
	}
	return err
}

// Remove stops watching a volume.
func (w *UnstageWatch) Remove(v fault.Volume) {
	maps.DeleteFunc(w.volumes, func(watch int32, watched fault.Volume) bool {
		if watched == v {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(watch))
		}
		return watched == v
	})
}

// Attempts returns the volumes whose record has been read since the last call. It does not block.
func (w *UnstageWatch) Attempts() (volumes []fault.Volume) {
	// Events about a file carry no name, so all have one size.
	var buffer [unix.SizeofInotifyEvent]byte
	for w.volumes != nil {
		var event unix.InotifyEvent
		if n, _ := unix.Read(w.fd, buffer[:]); n != len(buffer) {
			break
		}
		_, _ = binary.Decode(buffer[:], binary.NativeEndian, &event)
		if volume, watched := w.volumes[event.Wd]; watched && event.Mask&unix.IN_CLOSE_NOWRITE != 0 {
			volumes = append(volumes, volume)
		}
	}
	return volumes
}

// Close ends all watches.
func (w *UnstageWatch) Close() {
	if w.volumes != nil {
		_ = unix.Close(w.fd)
		w.volumes = nil
	}
}
