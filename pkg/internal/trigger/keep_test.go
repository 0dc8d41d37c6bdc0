//go:build rig

package trigger

import (
	"context"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

type recordingSink struct {
	statuses chan fault.TriggerStatus
	looks    chan struct{}
}

func (s recordingSink) Look(by fault.Trigger) bool {
	if by == fault.Fanotify && len(s.looks) == 0 {
		s.looks <- struct{}{}
	}
	return false
}

func (s recordingSink) Tried(status fault.TriggerStatus) { s.statuses <- status }
func (recordingSink) Teardown(Teardown)                  {}
func (recordingSink) Lost(uint64)                        {}
func (recordingSink) Health() fault.Health               { return fault.Health{} }

func receive[V any](t *testing.T, from chan V) (v V) {
	t.Helper()
	select {
	case v = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return v
}

// breakReader puts a directory in the place of the process's fanotify descriptor, and keeps
// the group open so that its next event still wakes the reader. The read then fails.
func breakReader(t *testing.T) {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.Contains(target, "[fanotify]") {
			fd, _ := strconv.Atoi(entry.Name())
			group, _ := unix.Dup(fd)
			dir, _ := unix.Open("/", unix.O_RDONLY, 0)
			t.Cleanup(func() { _, _ = unix.Close(group), unix.Close(dir) })
			if err := unix.Dup3(dir, fd, unix.O_CLOEXEC); err != nil {
				t.Fatal(err)
			}
			return
		}
	}
	t.Fatal("there is no fanotify descriptor")
}

func TestATriggerWhoseReaderFailsIsReportedAndStartedAgain(t *testing.T) {
	var daemons []*probe.Throwaway
	for range 2 {
		daemon, err := probe.NewThrowaway()
		if err != nil {
			t.Fatal(err)
		}
		defer daemon.Close()
		daemons = append(daemons, daemon)
	}
	sink := recordingSink{make(chan fault.TriggerStatus, 3), make(chan struct{}, 1)}
	keeper := NewKeeper(fault.Fanotify, Options{SeesProcesses: true, Sink: sink, Log: slog.New(slog.DiscardHandler)})
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	running.Go(func() { keeper.Run(ctx) })
	want := func(live bool, reason string) {
		t.Helper()
		if status := receive(t, sink.statuses); status.Live != live || !strings.Contains(status.Reason, reason) {
			t.Fatalf("the status is %+v", status)
		}
	}

	want(true, "")
	breakReader(t)
	daemons[0].End()
	want(false, "read its events")
	want(true, "")
	for len(sink.looks) > 0 {
		<-sink.looks
	}
	daemons[1].End()
	receive(t, sink.looks)
}
