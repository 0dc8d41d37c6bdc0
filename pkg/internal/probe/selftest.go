package probe

import (
	"errors"
	"fmt"
	"maps"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// Throwaway is a FUSE connection that is mounted nowhere and has no daemon.
type Throwaway struct {
	Device fault.Device
	mount  Clone
	nodes  int // a private tmpfs: no other agent is woken by this device node
	fuse   int
}

// NewThrowaway makes a connection. It needs CAP_SYS_ADMIN, CAP_MKNOD and access to the fuse device.
func NewThrowaway() (*Throwaway, error) { return newThrowaway(nil) }

// NewDeadMount returns the descriptor of a detached mount whose connection has
// ended, so that every user gets ENOTCONN from it. The caller must close it.
func NewDeadMount(source string) (int, error) {
	t, err := newThrowaway(map[string]string{"source": source, "subtype": "fusewatch", "allow_other": ""})
	if err != nil {
		return -1, err
	}
	defer t.Close()
	return unix.FcntlInt(uintptr(t.mount.fd), unix.F_DUPFD_CLOEXEC, 0)
}

func newThrowaway(options map[string]string) (*Throwaway, error) {
	t := &Throwaway{mount: Clone{tree: -1, fd: -1}, nodes: -1, fuse: -1}
	if err := t.connect(options); err != nil {
		t.Close()
		return nil, fmt.Errorf("make a test connection: %w", err)
	}
	return t, nil
}

func (t *Throwaway) connect(extra map[string]string) (err error) {
	if t.nodes, err = mounts.NewDetached("tmpfs", nil); err != nil {
		return err
	}
	if err = unix.Mknodat(t.nodes, "fuse", unix.S_IFCHR|0o600, int(kubelet.FUSEDevice)); err != nil {
		return fmt.Errorf("mknod: %w", err)
	}
	if t.fuse, err = unix.Openat(t.nodes, "fuse", unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open the fuse device: %w", err)
	}
	options := map[string]string{
		"fd": strconv.Itoa(t.fuse), "rootmode": "40000",
		"user_id": strconv.Itoa(syscall.Getuid()), "group_id": strconv.Itoa(syscall.Getgid()),
	}
	maps.Copy(options, extra)
	if t.mount.fd, err = mounts.NewDetached("fuse", options); err != nil {
		return err
	}
	t.Device, err = mounts.DeviceOf(t.mount.fd)
	return err
}

// End ends the connection, as a daemon's death would.
func (t *Throwaway) End() {
	_ = unix.Close(t.fuse)
	t.fuse = -1
}

// Close removes the connection.
func (t *Throwaway) Close() {
	t.End()
	t.mount.Close()
	_ = unix.Close(t.nodes)
}

const childStartTime = 2 * time.Second

// SelfTest checks on a throwaway connection that fusectl tells an ended
// connection from a live one, and that the probe then fails.
func (c *Control) SelfTest() error {
	t, err := NewThrowaway()
	if err != nil {
		return err
	}
	defer t.Close()
	handle, err := c.Open(t.Device)
	if err != nil {
		return err
	}
	defer handle.Close()
	if handle.Ended() || handle.Status() != Up {
		return errors.New("fusectl does not show a live connection as up")
	}
	t.End()
	// A child that is starting holds the connection open for a moment.
	for deadline := time.Now().Add(childStartTime); !handle.Ended(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("fusectl does not show that a connection has ended")
		}
	}
	if t.mount.Ask().Outcome != Failed {
		return errors.New("the probe of an ended connection did not fail")
	}
	return nil
}
