package rig

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Daemon is a fixture FUSE daemon.
type Daemon struct {
	*Process
	Source string
	Path   string // its first mount point
	Device string // of that mount
}

// Serve starts a daemon with one connection at each path. See test/fixture for the flags.
func Serve(t T, flags []string, paths ...string) *Daemon {
	t.Helper()
	d := &Daemon{Source: TempDir(t), Path: paths[0]}
	Check(t, os.Mkdir(d.Source+"/sub", 0o755))
	for _, path := range paths {
		Mountpoint(t, path)
	}
	d.Process = Start(t, append(append([]string{"fixture", "fs", "-source", d.Source}, flags...), paths...)...)
	d.Await("ready")
	d.Device = DeviceAt(t, d.Path)
	return d
}

// Fault makes the daemon misbehave, or with "" behave again.
func (d *Daemon) Fault(fault string) { Write(d.t, filepath.Join(d.Source, ".fault"), fault) }

// Mountpoint makes a folder, from which whatever is mounted is removed at the test's end.
func Mountpoint(t T, path string) {
	t.Helper()
	Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	_ = unix.Mkdir(path, 0o755)
	t.Cleanup(func() {
		for unix.Unmount(path, unix.MNT_DETACH) == nil {
		}
	})
}

// Bind binds one path on another.
func Bind(t T, from, to string) {
	t.Helper()
	Mountpoint(t, to)
	Check(t, unix.Mount(from, to, "", unix.MS_BIND, ""))
}

// DeviceAt returns the device number of what is mounted at a path, without asking its daemon.
func DeviceAt(t T, path string) string {
	t.Helper()
	var stat unix.Statx_t
	Check(t, unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, 0, &stat))
	return fmt.Sprintf("%d:%d", stat.Dev_major, stat.Dev_minor)
}

// IsFUSE reports whether a daemon answers at a path.
func IsFUSE(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.FUSE_SUPER_MAGIC
}

// Abort ends a connection through fusectl.
func Abort(t T, device string) {
	t.Helper()
	WriteControl(t, device, "abort", "1")
}

// WriteControl writes one of a connection's files in fusectl.
func WriteControl(t T, device, name, text string) {
	t.Helper()
	inFusectl(t, device, func(folder string) { Check(t, os.WriteFile(folder+"/"+name, []byte(text), 0)) })
}

// Ended reports whether the kernel has ended a connection, or it is gone.
func Ended(t T, device string) (ended bool) {
	t.Helper()
	inFusectl(t, device, func(folder string) {
		limit, err := os.ReadFile(folder + "/max_background")
		ended = err != nil || string(limit) == "4294967295\n"
	})
	return ended
}

func inFusectl(t T, device string, use func(folder string)) {
	t.Helper()
	dir := TempDir(t)
	Check(t, unix.Mount("fusectl", dir, "fusectl", 0, ""))
	defer func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }()
	var major, minor int
	_, err := fmt.Sscanf(device, "%d:%d", &major, &minor)
	Check(t, err)
	use(fmt.Sprintf("%s/%d", dir, major<<20|minor))
}

// FillRing ends as many connections as fill the eBPF program's ring, and extra more. It unmounts as many in the ordinary way.
func FillRing(t T, extra int) {
	t.Helper()
	const ring, event = 64 << 10, 48
	dir := TempDir(t)
	for i := range 2 * (ring/event + extra) {
		fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
		Check(t, err)
		Check(t, unix.Mount("none", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fd)))
		steps := []func() error{func() error { return unix.Close(fd) }, func() error { return unix.Unmount(dir, 0) }}
		Check(t, steps[i%2]())
		Check(t, steps[1-i%2]())
	}
}
