package profile

import (
	"strings"
	"testing"
	"time"
)

func FuzzFind(f *testing.F) {
	for _, driver := range []string{"rook-ceph.cephfs.csi.ceph.com", "xcephfs.csi.ceph.com", "csi.juicefs.com.", "own.example", "a.own.example", ""} {
		f.Add(driver)
	}
	const own = "own.example"
	table := BuiltIn()
	table[own] = Profile{Wait: time.Hour}
	f.Fuzz(func(t *testing.T, driver string) {
		var longest string
		for name := range table {
			if matches := driver == name || name != own && strings.HasSuffix(driver, "."+name); matches && len(name) > len(longest) {
				longest = name
			}
		}
		want, known := table[longest]
		if !known {
			want = Unknown
		}
		if got, found := table.Find(driver); got != want || found != known {
			t.Errorf("%q has the profile %+v, want that of %q", driver, got, longest)
		}
	})
}
