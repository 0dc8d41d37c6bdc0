package hostmount

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// daemons has each one's answer. They are asked at the same time, so that those which are silent take answerTime in all.
type daemons map[fault.Device]func() error

// ask returns a function that waits for the answer.
func (asked daemons) ask(ctx context.Context, m mounts.Mount) func() error {
	if asked[m.Device] == nil {
		answer := make(chan error, 1)
		go func() { answer <- awaitAnswer(ctx, m) }()
		asked[m.Device] = sync.OnceValue(func() error { return <-answer })
	}
	return asked[m.Device]
}

// checkMounted believes the mount table and the daemon, and not the plugin's answer. Its result waits for the daemon.
func (asked daemons) checkMounted(ctx context.Context, call, path string) func() error {
	top, mounted := topAt(path)
	if !mounted || !top.IsFUSE() {
		return func() error { return fault.MayPass(fmt.Errorf("%s said OK, but no FUSE file system is mounted", call)) }
	}
	answer := asked.ask(ctx, top)
	return func() error {
		if err := answer(); err != nil {
			return fault.MayPass(fmt.Errorf("%s said OK, but %w", call, err))
		}
		return nil
	}
}

// awaitAnswer probes a daemon. It leaves a thread behind if that does not answer.
func awaitAnswer(ctx context.Context, m mounts.Mount) error {
	if !m.IsFUSE() {
		return fmt.Errorf("the mount at %q is not FUSE", m.Path)
	}
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	m.InHost = true
	answer := make(chan probe.Result, 1)
	go func() { answer <- probe.Once(m) }()
	select {
	case <-ctx.Done():
		return errors.New("the new daemon does not answer")
	case result := <-answer:
		if result.Outcome != probe.Answered {
			return fmt.Errorf("the new mount does not work: %s", result.Detail)
		}
		return nil
	}
}
