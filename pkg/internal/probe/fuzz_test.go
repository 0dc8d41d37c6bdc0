package probe

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

func FuzzMappings(f *testing.F) {
	f.Add(uint32(41), uint32(41), "/lib.so")
	f.Add(uint32(0x141), uint32(0x14), "/lib.so")
	f.Add(uint32(8<<20|1), uint32(0x30), "/backup 00:30 (deleted)")
	proc := f.TempDir()
	f.Fuzz(func(t *testing.T, mapped, wanted uint32, path string) {
		major, minor := fault.Device(mapped).Numbers()
		maps := fmt.Appendf(nil, "7f00a000-7f00b000 r-xp 00001000 %02x:%02x 77      %s\n", major, minor, strings.ReplaceAll(path, "\n", `\012`))
		if err := os.WriteFile(proc+"/maps", maps, 0o600); err != nil {
			t.Fatal(err)
		}
		// A path that spells a device number may count as a holder, which is the safe side.
		got, inDoubt := hasFileOn(proc, fault.Device(wanted)), strings.Contains(path, ":")
		if mapped == wanted && !got || mapped != wanted && got && !inDoubt {
			t.Errorf("that %v is mapped is %t in %q", fault.Device(wanted), got, maps)
		}
	})
}

// gob leaves out zero values, yet the helper must tell a mount that root owns from one that anybody may use.
func FuzzRequest(f *testing.F) {
	f.Add("/a b\xff", uint32(41), true, uint32(0), uint32(0))
	f.Add("", uint32(0), false, uint32(0), uint32(0))
	f.Fuzz(func(t *testing.T, path string, device uint32, owned bool, uid, gid uint32) {
		sent := request{Mount: mounts.Mount{Device: fault.Device(device), Path: path, Entry: path}}
		if owned {
			sent.Mount.Owner = &mounts.Owner{UID: uid, GID: gid}
		}
		var pipe bytes.Buffer
		if err := gob.NewEncoder(&pipe).Encode(sent); err != nil {
			t.Fatal(err)
		}
		var received request
		if err := gob.NewDecoder(&pipe).Decode(&received); err != nil || !reflect.DeepEqual(received, sent) {
			t.Errorf("sent %+v, received %+v, %v", sent, received, err)
		}
	})
}
