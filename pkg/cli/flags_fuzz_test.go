//go:build linux

package cli

import (
	"net"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/validation/path"

	"github.com/fusewatch/fusewatch/pkg/internal/hold"
)

// Both names become parts of a request's path.
func FuzzFleet(f *testing.F) {
	for _, text := range []string{"", "fusewatch/fusewatch", "a/b.c", "a", "a/", "/b", "a/b/c", "a/.."} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		fleet, err := parseFleet("--fleet", text)
		if err != nil || text == "" {
			if fleet != (hold.Fleet{}) || text == "" && err != nil {
				t.Errorf("%q gave %+v, %v", text, fleet, err)
			}
			return
		}
		for _, name := range []string{fleet.Namespace, fleet.Name} {
			if name == "" || len(path.IsValidPathSegmentName(name)) > 0 || fleet.Namespace+"/"+fleet.Name != text {
				t.Errorf("%q gave %+v", text, fleet)
			}
		}
	})
}

// The listener parses the address anew, and must not come to one that other machines can reach.
func FuzzStatusAddress(f *testing.F) {
	for _, address := range []string{"127.0.0.1:9868", "[::1]:1", "[::1%lo]:1", "[::ffff:127.0.0.1]:1", ":9868", "0.0.0.0:1", "localhost:1", "127.1:1"} {
		f.Add(address)
	}
	f.Fuzz(func(t *testing.T, address string) {
		if address == "" || checkStatusAddress(address) != nil {
			return
		}
		// An address that the listener cannot split is refused there.
		host, _, err := net.SplitHostPort(address)
		if ip, _, _ := strings.Cut(host, "%"); err == nil && !net.ParseIP(ip).IsLoopback() {
			t.Errorf("%q was taken", address)
		}
	})
}
