package trigger

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/test/bubble"
)

// slowSink takes a millisecond for each look, and finds nothing.
type slowSink struct {
	Sink
	selfTest error
	looking  time.Duration
}

func (s *slowSink) Health() fault.Health { return fault.Health{SelfTest: s.selfTest} }

func (s *slowSink) Look(fault.Trigger) bool {
	time.Sleep(time.Millisecond)
	s.looking += time.Millisecond
	return false
}

func TestAFloodOfHintsIsPaced(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const flood = time.Minute
		sink, started := &slowSink{}, time.Now()
		err := NewKeeper(fault.EBPF, Options{Sink: sink}).followHints(t.Context(), func() error {
			if time.Since(started) > flood {
				return io.EOF
			}
			return nil
		})
		if !errors.Is(err, io.EOF) {
			t.Errorf("the reader's error came back as %v", err)
		}
		if most := flood/lookShare + paceBurst; sink.looking > most || sink.looking < most/2 {
			t.Errorf("looking took %v of %v, want a little under %v", sink.looking, flood, most)
		}
	})
}

func TestHintsAreNotUsedWithoutFusectl(t *testing.T) {
	sink := &slowSink{selfTest: errors.New("fusectl is not trusted")}
	if _, err := NewKeeper(fault.EBPF, Options{Sink: sink}).hintSource(&EBPF{}); !errors.Is(err, sink.selfTest) {
		t.Errorf("got %v", err)
	}
}
