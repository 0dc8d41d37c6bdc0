package drivers

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
)

// The oracle is protobuf's own decoder, with a message that has three strings where a registrar's answer has them.
func FuzzStringFields(f *testing.F) {
	f.Add([]byte("\x0a\x09CSIPlugin\x12\x01d\x1a\x02/s\x22\x051.0.0"))
	f.Add([]byte("\x08\x01\x12\x01a\x12\x01b")) // a number, and a field that is given twice
	f.Add([]byte("\x2b\x0a\x01a\x2c"))          // a string inside a group
	f.Add([]byte("\x0a\x09CSI"))
	f.Fuzz(func(t *testing.T, message []byte) {
		got := stringFields(message)
		var want csi.NodeGetVolumeStatsRequest
		if proto.Unmarshal(message, &want) != nil {
			return
		}
		if got[1] != want.VolumeId || got[2] != want.VolumePath || got[3] != want.StagingTargetPath {
			t.Errorf("got %v, want %v", got, &want)
		}
	})
}
