package probe

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// ErrNoFUSE means that the fuse module is not loaded, so that no connection can exist yet.
var ErrNoFUSE = errors.New("the fuse module is not loaded")

// Control is a private mount of fusectl, which lists every connection of the machine.
type Control struct{ fd int }

// OpenControl mounts fusectl where no other process can see it. It needs CAP_SYS_ADMIN.
func OpenControl() (*Control, error) {
	// Mounting would load the module, which is not the agent's to decide.
	if known, err := os.ReadFile("/proc/filesystems"); err == nil && !bytes.Contains(known, []byte("\tfusectl\n")) {
		return nil, ErrNoFUSE
	}
	fd, err := mounts.NewDetached("fusectl", nil)
	if err != nil {
		return nil, err
	}
	return &Control{fd}, nil
}

// Close unmounts fusectl.
func (c *Control) Close() { _ = unix.Close(c.fd) }

// List returns the devices of all connections.
func (c *Control) List() ([]fault.Device, error) {
	fd, err := unix.Openat(c.fd, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open fusectl: %w", err)
	}
	dir := os.NewFile(uintptr(fd), "fusectl")
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	devices := make([]fault.Device, 0, len(names))
	for _, name := range names {
		if number, err := strconv.ParseUint(name, 10, 32); err == nil {
			devices = append(devices, fault.Device(number))
		}
	}
	return devices, err
}

// Handle refers to one connection for good, even after its device number has
// gone to another. It does not keep the connection alive.
type Handle struct {
	mu   sync.Mutex
	fd   int
	grew bool

	control *Control
	device  fault.Device
}

// Open returns a handle on the connection that now has the device number.
func (c *Control) Open(device fault.Device) (*Handle, error) {
	fd, err := unix.Openat(c.fd, fmt.Sprintf("%d/max_background", uint32(device)), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open connection %v in fusectl: %w", device, err)
	}
	return &Handle{fd: fd, control: c, device: device}, nil
}

// Status is what the kernel says of a connection.
type Status int

// The statuses of a connection.
const (
	Gone  Status = iota // its last mount is gone
	Up                  // which says nothing of the daemon's health
	Ended               // aborted, for good
)

// Status never touches the mount. It relies on the kernel raising
// max_background to the limit when it aborts a connection, which SelfTest checks.
func (h *Handle) Status() Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	status, _ := h.status()
	return status
}

// status opens the file anew, since it cannot be rewound.
func (h *Handle) status() (_ Status, sure bool) {
	fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(h.fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return Gone, true
	}
	if err != nil {
		return Up, false // out of descriptors or memory; in doubt, nothing has happened
	}
	defer unix.Close(fd)
	var text [16]byte
	switch n, _ := unix.Read(fd, text[:]); {
	case n == 0:
		return Gone, true
	case n > 0 && string(text[:n]) == "4294967295\n":
		return Ended, true
	default:
		return Up, true
	}
}

// Ended is Status() == Ended, at the usual cost of one read. The limit has more
// digits than any other value, so a descriptor that was read to its end has more
// to give once the connection has ended.
func (h *Handle) Ended() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	var text [16]byte
	if n, _ := unix.Read(h.fd, text[:]); n == 0 && !h.grew {
		return false
	}
	status, sure := h.status()
	h.grew = status == Ended || !sure
	return status == Ended
}

// Abort ends the handle's connection, and never another that has its number by now.
func (h *Handle) Abort() error {
	fd, err := unix.Openat(h.control.fd, fmt.Sprintf("%d/abort", uint32(h.device)), unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open connection %v in fusectl: %w", h.device, err)
	}
	defer unix.Close(fd)
	// The file refers to one connection for good. That is the handle's if the handle is still valid now.
	h.mu.Lock()
	defer h.mu.Unlock()
	if status, sure := h.status(); status != Up || !sure {
		return fmt.Errorf("connection %v is no longer up", h.device)
	}
	if _, err := unix.Write(fd, []byte("1")); err != nil {
		return fmt.Errorf("abort connection %v: %w", h.device, err)
	}
	return nil
}

// Close releases the handle, whose status is then Gone.
func (h *Handle) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	_ = unix.Close(h.fd)
	h.fd = -1
}
