package journal

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"reflect"
	"sync"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

const (
	name = "journal.json"
	// maxSize has room for all that the agent keeps on a node of 5,000 pods.
	maxSize = 8 << 20
)

// File is a node's journal. Only the agent that has the lock may use it.
type File struct {
	dir  kubelet.Dir
	boot string

	mu      sync.Mutex
	current Journal // as loaded, and as changed since
	saved   bool    // the file says the same
}

// At returns the journal in a kubelet's directory.
func At(dir kubelet.Dir) *File { return &File{dir: dir, boot: kubelet.Boot()} }

// Path is where the journal is kept.
func (f *File) Path() string { return f.dir.Own() + "/" + name }

// Load returns what still holds of the journal. With an error, that is nothing.
func (f *File) Load() (Journal, error) {
	file, err := os.Open(f.Path())
	if err != nil {
		return Journal{}, err
	}
	defer file.Close()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.current, err = parse(io.LimitReader(file, maxSize), f.boot)
	return f.current, err
}

func parse(text io.Reader, boot string) (Journal, error) {
	var j Journal
	switch err := json.NewDecoder(text).Decode(&j); {
	case err != nil:
		return Journal{}, fmt.Errorf("it is corrupt: %w", err)
	case j.Version != Version:
		return Journal{}, fmt.Errorf("its version is %d, and this agent knows only %d", j.Version, Version)
	case j.Boot != boot:
		return Journal{Volumes: j.Volumes, Tainted: j.Tainted, Rounds: j.Rounds, History: j.History}, nil
	default:
		return j, nil
	}
}

// Save replaces all of the journal but its volumes. It costs next to nothing if that has not changed.
func (f *File) Save(j Journal) error {
	j.sort()
	f.mu.Lock()
	defer f.mu.Unlock()
	j.Version, j.Boot, j.Volumes = Version, f.boot, f.current.Volumes
	if f.saved && reflect.DeepEqual(j, f.current) {
		return nil
	}
	f.current = j
	return f.write()
}

// SaveVolumes replaces only the volumes.
func (f *File) SaveVolumes(volumes []fault.KnownVolume) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.current.Volumes = volumes
	return f.write()
}

// write replaces the file in one step. It needs no fsync:
// only a crash of the node loses a write, and that ends all that the journal is about but its history.
func (f *File) write() error {
	f.current.Version, f.current.Boot, f.saved = Version, f.boot, false
	text, err := json.Marshal(f.current)
	if err != nil {
		return err
	}
	// The agent's own view of kubelet's directory is read-only.
	err = f.dir.OnHost(func() error {
		if err := cmp.Or(os.MkdirAll(f.dir.Own(), 0o700), os.WriteFile(f.Path()+".new", text, 0o600)); err != nil {
			return err
		}
		return os.Rename(f.Path()+".new", f.Path())
	})
	f.saved = err == nil
	return err
}
