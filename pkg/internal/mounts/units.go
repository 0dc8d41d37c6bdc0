package mounts

import (
	"os"
	"path/filepath"
	"strings"
)

// UnitUnmounts reports whether a drop-in that was written at run time has a systemd service unmount a path when it stops.
// It needs hostPID. The units themselves are not read, since a driver may put its keys there.
func UnitUnmounts(path string) bool {
	dropIns, _ := filepath.Glob("/proc/1/root/run/systemd/system/*.service.d/*.conf")
	for _, file := range dropIns {
		text, _ := os.ReadFile(file)
		for line := range strings.Lines(string(text)) {
			if strings.HasPrefix(line, "ExecStop") && strings.Contains(line, path) {
				return true
			}
		}
	}
	return false
}
