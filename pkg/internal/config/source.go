package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const maxSize = 1 << 20

// Source holds the last good configuration.
type Source struct {
	path    string
	dryRun  bool
	text    []byte // of the last good file
	good    *Config
	current atomic.Pointer[Config]
	invalid atomic.Bool
	changed wake.Signal
}

// Fixed returns a source that never changes.
func Fixed(c *Config) *Source {
	s := &Source{}
	s.current.Store(c)
	return s
}

// Load reads the file at path, if that is not empty. With dryRun, no file can switch dry run off.
func Load(path string, dryRun bool) (*Source, error) {
	s := &Source{path: path, dryRun: dryRun, changed: wake.New()}
	text, err := s.read()
	if err == nil {
		err = s.apply(text)
	}
	if err != nil {
		return nil, fmt.Errorf("configuration %q: %w", path, err)
	}
	return s, nil
}

// Current returns the configuration in force.
func (s *Source) Current() *Config { return s.current.Load() }

// Changed is signalled after Current has changed.
func (s *Source) Changed() <-chan struct{} { return s.changed }

// AlwaysDryRun reports whether the command line has asked for a dry run.
func (s *Source) AlwaysDryRun() bool { return s.dryRun }

// Valid reports whether the file on disk is the one in force.
func (s *Source) Valid() bool { return !s.invalid.Load() }

func (s *Source) read() ([]byte, error) {
	if s.path == "" {
		return nil, nil
	}
	// Opening a named pipe would otherwise wait for a writer.
	file, err := os.OpenFile(s.path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
		return nil, errors.New("a pipe cannot be read again, so it cannot be reloaded; use a file")
	}
	return readLimited(file)
}

func readLimited(file io.Reader) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(file, maxSize+1))
	if len(text) > maxSize {
		return text, errors.New("the file is larger than 1 MiB")
	}
	return text, err
}

// ReadOnce is Load for a file that is not followed, and so may be a pipe. The path - is for stdin.
func ReadOnce(path string, stdin io.Reader) (*Config, error) {
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		stdin = file
	}
	text, err := readLimited(stdin)
	if err != nil {
		return nil, err
	}
	return Parse(text)
}

func (s *Source) apply(text []byte) error {
	c, err := Parse(text)
	if err != nil {
		return err
	}
	c.DryRun = c.DryRun || s.dryRun
	s.text, s.good = text, c
	s.current.Store(c)
	return nil
}
