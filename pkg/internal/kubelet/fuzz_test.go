package kubelet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func FuzzStartTime(f *testing.F) {
	f.Add("systemd", uint32(7))
	f.Add("a) S 1 (b\n", uint32(1<<31))
	f.Fuzz(func(t *testing.T, name string, ticks uint32) {
		stat := fmt.Appendf(nil, "1 (%s) S 0 1 1 0 -1 4194560 10 11 12 13 14 15 16 17 20 0 1 0 %d 170000 3000\n", name, ticks)
		if got, known := startTime(stat); !known || got != time.Duration(ticks)*(time.Second/100) {
			t.Errorf("%q gave %v, %t", stat, got, known)
		}
	})
}

// The paths that the agent gives to drivers must be read back as the same pod's and volume's.
func FuzzPathsRoundTrip(f *testing.F) {
	f.Add("uid", "data", "csi.example.com", "bucket/folder")
	f.Add("volumes", "mount", "globalmount", "")
	f.Fuzz(func(t *testing.T, uid, name, driver, handle string) {
		if uid == "" || strings.Contains(uid+name+driver, "/") {
			t.Skip("each of these is the name of one folder")
		}
		const dir = Dir("/k")
		pod, volume := fault.PodUID(uid), fault.Volume{Driver: driver, Handle: handle}
		target := dir.TargetPath(pod, name)
		if got, ok := dir.Locate(target); !ok || got != (Place{Pod: pod, Kind: fault.CSI, Name: name, Record: strings.TrimSuffix(target, "/mount")}) {
			t.Errorf("%q is %+v", target, got)
		}
		if got, ok := dir.PodOf(target); !ok || got != pod {
			t.Errorf("%q is of pod %q", target, got)
		}
		staging := dir.StagingPath(volume)
		if got, ok := dir.Locate(staging); !ok || got != (Place{Record: dir.StagingFolder(volume)}) {
			t.Errorf("%q is %+v", staging, got)
		}
		if got, ok := dir.PodOf(staging); ok {
			t.Errorf("%q is of pod %q", staging, got)
		}
	})
}
