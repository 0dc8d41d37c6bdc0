package kubelet

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// A pod chooses the names of the files that it maps, and the kernel prints a path of any depth.
func FuzzMappings(f *testing.F) {
	f.Add(uint32(41), uint32(41), "lib.so", uint8(1))
	f.Add(uint32(8<<20|300), uint32(41), "a\n0-1 r--p 0 00:29 1 b", uint8(1))
	f.Add(uint32(41), uint32(41), strings.Repeat(" \n", 127), uint8(200))
	proc := f.TempDir()
	f.Fuzz(func(t *testing.T, mapped, dead uint32, name string, depth uint8) {
		const image = fault.Device(1)
		path := strings.Repeat("/"+strings.ReplaceAll(name[:min(len(name), 255)], "\n", `\012`), int(depth))
		var maps []byte
		for _, device := range []fault.Device{image, fault.Device(mapped)} {
			major, minor := device.Numbers()
			maps = fmt.Appendf(maps, "7f00a000-7f00b000 r-xp 00001000 %02x:%02x 77      %s\n", major, minor, path)
		}
		if err := os.WriteFile(proc+"/maps", maps, 0o600); err != nil {
			t.Fatal(err)
		}
		want := dead == mapped || fault.Device(dead) == image
		if got := (Lost{Device: fault.Device(dead)}).isMappedIn(proc); got != want {
			t.Errorf("that %v is mapped is %t in:\n%.500s", fault.Device(dead), got, maps)
		}
	})
}
