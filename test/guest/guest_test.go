//go:build rig

// Package guest tests what depends on the kernel's version or settings, in QEMU. The scenarios are in the folder inside.
package guest

import (
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

// A guest's heal comes first, since it loads the fuse module. Filling the ring is slow, so only two guests do that.
var guests = []struct{ kernel, scenarios string }{
	{"newest", "heal causes-by-fentry causes-by-kprobe deaths-by-hint fanotify request-timeout"},
	{"6.1-arm64", "heal causes-by-kprobe deaths-by-hint fanotify"},
	{"6.1", "heal-and-overflow causes-by-fentry causes-by-kprobe fanotify repair-on-top invalidated-subpath unblock-on-top loop"},
	{"6.12", "heal-and-overflow causes-by-fentry causes-by-kprobe fanotify autofs old-autofs-root repair btrfs daemon"},
	{"5.10", "heal-by-hint deaths-by-hint no-fanotify no-repair"},
}

func TestKernels(t *testing.T) {
	server := rig.APIForGuests(t)
	for _, guest := range guests {
		t.Run(guest.kernel, func(t *testing.T) {
			t.Parallel()
			prefix := "linux-" + strings.ReplaceAll(guest.kernel, ".", "-")
			t.Log(rig.RunInGuest(t, guest.kernel, "test", server, prefix, guest.scenarios))
		})
	}
}
