package mounts

import (
	"fmt"
	"path"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

var kernelEscapes = strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`)

// Whoever mounts chooses the names in a line. None may change what is read from its other fields.
func FuzzFields(f *testing.F) {
	f.Add("data", "bucket", uint16(3), uint16(0), uint32(1000), true, false)
	f.Add("a shared:9 - \\040\r\n", "-", uint16(0), uint16(12), uint32(1<<32-1), false, true)
	f.Add("deleted", "", uint16(1), uint16(11), uint32(0), false, false)
	f.Fuzz(func(t *testing.T, name, source string, shared, master uint16, user uint32, readOnly, allowOther bool) {
		at := path.Join("/", name)
		if at == "/" || len(at)+len(source) > unix.PathMax {
			t.Skip("no such mount can be made")
		}
		device := fault.NewDevice(0, 300)
		want := Attachment{ID: 2, Follows: master != 0, ParentGroup: 7, Restrictions: unix.MOUNT_ATTR_NOSUID, Mount: Mount{
			Device: device, Type: "fuse.x", Path: at, Entry: at, Root: at + "//deleted", On: Folder{fault.NewDevice(8, 1), at},
			Plug: source == PlugSource, PeerGroup: int(shared), Propagates: shared != 0 || master != 0, Owner: &Owner{user, ^user},
		}}
		own, super := "rw,nosuid", fmt.Sprintf("rw,user_id=%d,group_id=%d", user, ^user)
		if readOnly {
			own, want.Restrictions = "ro,nosuid", want.Restrictions|unix.MOUNT_ATTR_RDONLY
		}
		if allowOther {
			super, want.Owner = super+",allow_other", nil
		}
		if shared != 0 {
			own += fmt.Sprint(" shared:", shared)
		}
		if master != 0 {
			own += fmt.Sprint(" master:", master, " propagate_from:5")
		}
		text := fmt.Sprintf("1 0 8:1 / / rw shared:7 - ext4 /dev/root rw\n2 1 0:300 %[1]s//deleted %[1]s %s - fuse.x %s %s\n",
			kernelEscapes.Replace(at), own, kernelEscapes.Replace(source), super)
		stack := Parse([]byte(text)).Stack(at)
		if !reflect.DeepEqual(stack, []Attachment{want}) || stack[0].Origin() != (Folder{device, at}) {
			t.Errorf("%q gave\n%+v, want\n%+v", text, stack, want)
		}
	})
}
