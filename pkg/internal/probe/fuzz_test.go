package probe

import (
	"bytes"
	"encoding/gob"
	"reflect"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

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
