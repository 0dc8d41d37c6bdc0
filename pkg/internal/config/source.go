package config

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	maxSize = 1 << 20
	// A change counts once the file has stayed the same for settleTime.
	settleTime = 500 * time.Millisecond
)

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
	text, err := io.ReadAll(io.LimitReader(file, maxSize+1))
	if len(text) > maxSize {
		return text, errors.New("the file is larger than 1 MiB")
	}
	return text, err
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

// pause is for a refused file that says dryRun: true. A mistake elsewhere in it must not defeat the pause switch.
func (s *Source) pause(log *slog.Logger) {
	if s.Current().DryRun {
		return
	}
	paused := *s.good
	paused.DryRun = true
	s.current.Store(&paused)
	s.changed.Raise()
	log.Warn("the refused configuration says dryRun: true, so the agent is paused until the file is valid", "path", s.path)
}

// Follow reloads the file until ctx ends.
func (s *Source) Follow(ctx context.Context, log *slog.Logger) {
	if s.path == "" {
		return
	}
	watch := newFileWatch(s.path)
	defer watch.close()
	defer context.AfterFunc(ctx, watch.close)()
	var reported string
	for previous := s.text; ctx.Err() == nil; {
		watch.renew()
		text, err := s.read()
		// A file that is being rewritten is empty for a moment, which would end a dry run.
		settled := err != nil || bytes.Equal(text, previous)
		if err == nil {
			previous = text
		}
		if !settled {
			wake.Sleep(ctx, settleTime)
			continue
		}
		if paused := s.Current() != s.good; err == nil && (paused || !bytes.Equal(text, s.text)) {
			if err = s.apply(text); err == nil {
				log.Info("configuration reloaded", "dryRun", s.Current().DryRun)
				s.changed.Raise()
			}
		}
		if err != nil && asksForPause(text) {
			s.pause(log)
		}
		s.invalid.Store(err != nil)
		if err == nil {
			reported = ""
		} else if err.Error() != reported {
			reported = err.Error()
			log.Error("keeping the last good configuration", "path", s.path, "error", err)
		}
		watch.wait(ctx)
	}
}
