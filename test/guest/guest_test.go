//go:build rig

// Package guest tests the eBPF trigger on real kernels, in QEMU. The scenarios are in the folder inside.
package guest

import (
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestEBPF(t *testing.T) {
	server := rig.APIForGuests(t)
	for _, kernel := range []string{"6.1", "6.12"} {
		t.Run(kernel, func(t *testing.T) {
			t.Log(rig.RunInGuest(t, kernel, "test", server, "linux"+strings.ReplaceAll(kernel, ".", "-")))
		})
	}
}
