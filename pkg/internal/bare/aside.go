package bare

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// SetAside moves a bare target or staging directory into kubelet.Dir.Stranded, makes it anew, and returns where it went.
// That is one rename, so nothing is lost halfway, and a container that has the directory goes on writing into the moved one.
// It fails with EBUSY if the path has a mount.
func (d *Disk) SetAside(path string) (to string, err error) {
	// Below the time, the path is kubelet's own again, and so names the pod and the volume.
	to = d.dir.Stranded() + "/" + time.Now().UTC().Format("20060102T150405.000Z") + strings.TrimPrefix(path, string(d.dir))
	if err = d.move(path, to); err != nil {
		// Only the empty folders that were just made can be removed like this.
		for folder := filepath.Dir(to); folder != d.dir.Stranded() && os.Remove(folder) == nil; {
			folder = filepath.Dir(folder)
		}
		return "", fmt.Errorf("set the files in %q aside: %w", path, err)
	}
	return to, Make(path)
}

// move lifts a seal only if nothing else is known to be in the way.
func (d *Disk) move(path, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	if err := os.Rename(path, to); !errors.Is(err, unix.EPERM) {
		return err
	}
	if err := d.Unseal(path); err != nil {
		return err
	}
	return os.Rename(path, to)
}

// Stranded lists the directories that have been set aside, and that still have files.
func Stranded(dir kubelet.Dir) (folders []string) {
	root := os.DirFS(dir.Stranded())
	for _, pattern := range []string{"*/pods/*/volumes/*/*", "*/pods/*/volumes/*/*/mount", "*/plugins/kubernetes.io/csi/*/*/globalmount"} {
		found, _ := fs.Glob(root, pattern)
		for _, name := range found {
			_, former, _ := strings.Cut(name, "/")
			place, known := dir.Locate(string(dir) + "/" + former)
			if folder := dir.Stranded() + "/" + name; known && !place.Nested && hasFiles(folder) {
				folders = append(folders, folder)
			}
		}
	}
	return folders
}

func hasFiles(folder string) bool {
	file, err := os.Open(folder)
	if err != nil {
		return false
	}
	defer file.Close()
	names, _ := file.Readdirnames(1)
	return len(names) > 0
}
