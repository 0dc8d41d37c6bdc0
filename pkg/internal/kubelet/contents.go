package kubelet

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Search finds what would go with a pod. What cannot be searched counts as a find. It never waits for a daemon.
func (d Dir) Search(what fault.Search) (found fault.Contents) {
	if len(what.EmptyDirs) > 0 {
		found.File = d.findFile(what.Pod, what.EmptyDirs)
	}
	if what.Daemons {
		found.Daemon = d.findDaemon(what.Pod)
	}
	return found
}

// maxEntries bounds the search of one pod's emptyDirs.
const maxEntries = 1000

var errTooMany = fmt.Errorf("there are over %d entries", maxEntries)

// findFile searches a copy of the pod's folder that has no mounts in it. It needs CAP_SYS_ADMIN.
func (d Dir) findFile(pod fault.PodUID, emptyDirs []string) string {
	tree, err := unix.OpenTree(unix.AT_FDCWD, string(d)+fault.EmptyDirs(pod), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_SYMLINK_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return ""
	} else if err != nil {
		return "its emptyDirs cannot be searched: " + err.Error()
	}
	defer unix.Close(tree)
	left := maxEntries
	for _, name := range emptyDirs {
		if file, err := firstFile(tree, name, &left); err != nil {
			return fmt.Sprintf("emptyDir %.63q cannot be searched: %v", name, err)
		} else if file != "" {
			return fmt.Sprintf("emptyDir %.63q has the file %.100q", name, file)
		}
	}
	return ""
}

// firstFile follows no link, and passes over sockets and pipes, which hold no data.
func firstFile(above int, name string, left *int) (string, error) {
	fd, err := unix.Openat(above, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	// ReadDir looks an entry up by this name if the file system does not give its type.
	folder := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	defer folder.Close()
	for *left > 0 {
		entries, err := folder.ReadDir(1)
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ENOENT):
			return "", nil
		case err != nil:
			return "", err
		case entries[0].Type()&(fs.ModeSocket|fs.ModeNamedPipe) != 0:
			*left--
		case !entries[0].IsDir():
			return entries[0].Name(), nil
		default:
			*left--
			if file, err := firstFile(fd, entries[0].Name(), left); err != nil || file != "" {
				return entries[0].Name() + "/" + file, err
			}
		}
	}
	return "", errTooMany
}
