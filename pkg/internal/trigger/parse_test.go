package trigger

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func FuzzParseTeardown(f *testing.F) {
	killed, _ := binary.Append(nil, binary.NativeEndian, bpfTeardown{Device: 46, Status: 9, Exiting: 1})
	f.Add(killed)
	f.Add(killed[:10])
	f.Fuzz(func(t *testing.T, sample []byte) {
		teardown, err := parseTeardown(sample)
		if (err == nil) != (len(sample) >= len(killed)) {
			t.Fatalf("%d bytes gave %v", len(sample), err)
		}
		if err == nil && (!slices.Contains(fault.CauseKinds, teardown.Cause.Kind) || teardown.Time.After(time.Now())) {
			t.Errorf("got %+v", teardown)
		}
	})
}

func fanotifyEvent(mask uint64) []byte {
	event, _ := binary.Append(nil, binary.NativeEndian, unix.FanotifyEventMetadata{Event_len: 32, Mask: mask})
	return append(event, make([]byte, 8)...)
}

func FuzzOverflowed(f *testing.F) {
	f.Add(fanotifyEvent(unix.FAN_CLOSE_WRITE))
	f.Fuzz(func(t *testing.T, rest []byte) {
		closed := fanotifyEvent(unix.FAN_CLOSE_WRITE)
		if overflowed(slices.Concat(closed, rest)) != overflowed(rest) || !overflowed(slices.Concat(closed, fanotifyEvent(unix.FAN_Q_OVERFLOW), rest)) {
			t.Error("an overflow was missed or made up")
		}
	})
}
