package mounts

import (
	"errors"
	"reflect"
	"slices"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

const table = `1 0 8:1 / / rw shared:1 - ext4 /dev/root rw
2 1 0:40 / /covered rw master:7 - fuse a rw,allow_other
3 2 0:41 / /covered rw - fuse.b b rw,user_id=7,group_id=8
4 2 0:42 / /covered/below rw - fuse c rw,allow_other
this line is nonsense
5 1 0:43 / /shadowed/mount rw - fuse d rw,allow_other
6 1 0:44 / /shadowed rw - tmpfs tmpfs rw
7 3 0:45 /sub /covered/a\040b\012c` + "\xff" + ` rw master:2 - fuseblk e rw,allow_other
8 1 0:46 / /sys/fs/fuse/connections rw - fusectl fusectl rw
`

func onlyFUSE(fuse bool, _ string) bool { return fuse }

func TestOnlyTopmostMountsAreVisible(t *testing.T) {
	want := []Mount{
		{Device: fault.NewDevice(0, 41), Type: "fuse.b", Path: "/covered", Root: "/", Entry: "/covered", Covers: true, Owner: &Owner{7, 8},
			On: Folder{fault.NewDevice(8, 1), "/covered"}, Beneath: Bind{Folder{fault.NewDevice(0, 40), "/"}, 7}},
		{Device: fault.NewDevice(0, 45), Type: "fuseblk", Path: "/covered/a b\nc\xff", Root: "/sub", Entry: "/covered", Propagates: true,
			On: Folder{fault.NewDevice(0, 41), "/a b\nc\xff"}},
	}
	if got := slices.Collect(Parse([]byte(table)).Visible(onlyFUSE)); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

// runc calls pivot_root(".", "."), which stacks the host's root on the container's until it is unmounted.
func TestAnOldRootOnTopOfTheNewOneIsNotVisible(t *testing.T) {
	const table = `1 3 8:1 / / rw - ext4 /dev/root rw
2 1 0:40 / /hosts rw - fuse a rw
3 9 0:41 / / rw - overlay overlay rw
4 3 0:42 / /data rw - fuse b rw
`
	if got := slices.Collect(Parse([]byte(table)).Visible(onlyFUSE)); len(got) != 1 || got[0].Path != "/data" {
		t.Errorf("got %+v", got)
	}
}

func TestAutomounted(t *testing.T) {
	const table = `1 0 8:1 / / rw - ext4 /dev/root rw
2 1 0:40 / /indirect rw - autofs map rw
3 2 0:41 / /indirect/entry rw - fuse a rw
4 3 0:42 / /indirect/entry/nested rw - fuse b rw
5 1 0:43 / /direct rw - autofs map rw
6 5 0:44 / /direct rw - fuse c rw
7 1 0:41 / /bind rw - fuse a rw
`
	for path, want := range map[string]bool{"/indirect/entry": true, "/indirect/entry/nested": true, "/direct": true, "/bind": false} {
		if got, _ := Parse([]byte(table)).Containing(path); got.Automounted != want {
			t.Errorf("%s: got %+v", path, got)
		}
	}
}

func TestContaining(t *testing.T) {
	for path, want := range map[string]string{"/var/lib": "/", "/shadowed/mount/x": "/shadowed", "/shadowedx": "/"} {
		if got, _ := Parse([]byte(table)).Containing(path); got.Path != want {
			t.Errorf("%s is on %s, want %s", path, got.Path, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("2 3 0:1 / /a rw - fuse a rw\n3 2 0:1 / /a rw - fuse a rw")
	f.Add(table)
	f.Fuzz(func(t *testing.T, noise string) {
		const good = "-7 -8 0:99 / /good rw - fuse good rw\n"
		parsed := Parse([]byte(noise + "\n" + good))
		for m := range parsed.Visible(func(bool, string) bool { return true }) {
			if len(m.Entry) > len(m.Path) {
				t.Errorf("%+v", m)
			}
		}
		if len(parsed.infos) == 0 || parsed.infos[len(parsed.infos)-1].Mountpoint != "/good" {
			t.Error("a bad line hid a good one")
		}
	})
}

func TestAnEndlessTableIsNotRead(t *testing.T) {
	if _, err := ReadUntrusted("/dev/zero"); !errors.Is(err, ErrTooLarge) {
		t.Errorf("got %v", err)
	}
	if own, err := ReadUntrusted("/proc/self/mountinfo"); err != nil || len(own.Stack("/proc")) == 0 {
		t.Errorf("the test's own table has no /proc: %v", err)
	}
}
