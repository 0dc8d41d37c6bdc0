package witness

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// The mount is looked at every lookPause, which asks no daemon. A proof that has failed is tried again after retryPause.
const lookPause, retryPause = 5 * time.Millisecond, 50 * time.Millisecond

// Run proves each new connection that a folder is on, until ctx ends. It keeps no file open in between, so that a repair can reach it.
func Run(ctx context.Context, folder, drill string, out io.Writer) error {
	w := witness{folder, drill}
	var proven uint64
	for complaint := ""; ctx.Err() == nil; wake.Sleep(ctx, lookPause) {
		var stat unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, folder, unix.AT_STATX_DONT_SYNC, 0, &stat) == nil && unix.Mkdev(stat.Dev_major, stat.Dev_minor) == proven {
			continue
		}
		earlier, err := w.prove()
		line := Line{Time: time.Now(), Earlier: earlier}
		if err != nil {
			line.Error = err.Error()
			wake.Sleep(ctx, retryPause)
		} else {
			proven = unix.Mkdev(stat.Dev_major, stat.Dev_minor)
		}
		if line.Error == "" || line.Error != complaint {
			if err := json.NewEncoder(out).Encode(line); err != nil {
				return err
			}
		}
		complaint = line.Error
	}
	// After a death the files stay, for the replacement to find: this pod still has the dead mount.
	for i := 0; os.Remove(w.file(i)) == nil; i++ {
	}
	return nil
}

type witness struct{ folder, drill string }

func (w witness) file(number int) string {
	return fmt.Sprintf("%s/.fusewatch-drill-%s-%d", w.folder, w.drill, number)
}

// prove reads the files of earlier proofs, and writes and reads one more. It overwrites none, since some object stores cannot.
func (w witness) prove() (earlier int, err error) {
	var system unix.Statfs_t
	if err := unix.Statfs(w.folder, &system); err != nil {
		return 0, err
	} else if system.Type != unix.FUSE_SUPER_MAGIC {
		return 0, ErrNotFUSE
	}
	for err = w.read(0); err == nil; err = w.read(earlier) {
		earlier++
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return earlier, err
	}
	file, err := os.OpenFile(w.file(earlier), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return earlier, err
	}
	_, err = file.WriteString(w.drill)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return earlier, errors.Join(err, os.Remove(w.file(earlier)))
	}
	return earlier, w.read(earlier)
}

func (w witness) read(number int) error {
	text, err := os.ReadFile(w.file(number))
	if err == nil && string(text) != w.drill {
		return fmt.Errorf("%s does not have what was written to it", w.file(number))
	}
	return err
}
