package config

import (
	"bytes"
	"context"
	"log/slog"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// A change counts once the file has stayed the same for settleTime.
const settleTime = 500 * time.Millisecond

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
