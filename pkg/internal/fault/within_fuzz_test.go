package fault

import (
	"path/filepath"
	"testing"
)

func FuzzWithin(f *testing.F) {
	for _, folder := range []string{"", "mnt", "mn", "mnt/a", "mnt/a/b"} {
		f.Add("mnt/a", folder)
	}
	f.Fuzz(func(t *testing.T, path, folder string) {
		path, folder = filepath.Join("/", path), filepath.Join("/", folder)
		relative, err := filepath.Rel(folder, path)
		if want := err == nil && filepath.IsLocal(relative); Within(path, folder) != want {
			t.Errorf("that %q is within %q is %t", path, folder, !want)
		}
	})
}
