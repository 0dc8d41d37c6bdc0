// Package trigger holds the kernel event sources that tell the detector to look now.
package trigger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"github.com/cilium/ebpf/rlimit"
	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Method is a way to attach to a kernel function.
type Method string

// The methods, in order of preference.
const (
	Fentry Method = "fentry"
	Kprobe Method = "kprobe"
	// Kretprobe needs no BTF, but gives only hints: that some connection has ended, perhaps by an ordinary unmount.
	Kretprobe Method = "kretprobe"
)

// Teardown is the kernel ending a mounted connection. It is sent as the
// teardown starts, so the daemon may still answer for a moment.
type Teardown struct {
	Device fault.Device
	Cause  fault.Cause
	Time   time.Time
}

// EBPF reports teardowns or hints, through a program in bpf/teardown.c.
type EBPF struct {
	Hook string // such as "fentry/fuse_abort_conn"

	objects  *ebpf.Collection
	link     link.Link
	ring     *ringbuf.Reader
	record   ringbuf.Record
	lostSeen uint64
}

// AttachEBPF hooks whichever teardown function this kernel has. It needs
// CAP_SYS_ADMIN, and fails until the fuse module is loaded.
func AttachEBPF(method Method) (*EBPF, error) {
	_ = rlimit.RemoveMemlock() // matters only before Linux 5.11, where loading then says so
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	types := btf.NewCache()
	var reasons []string
	for _, suffix := range []string{"_conn", "_chan"} {
		// Each program is loaded alone, since those for other kernels are refused.
		program := spec.Programs[string(method)+suffix]
		one := spec.Copy()
		one.Programs = map[string]*ebpf.ProgramSpec{program.Name: program}
		e := &EBPF{Hook: program.SectionName}
		if err = e.attach(method, one, program, types); err == nil {
			return e, nil
		}
		e.Close()
		if errors.Is(err, unix.EPERM) {
			return nil, fmt.Errorf("%s: the kernel refuses the program: %w", method, unix.EPERM)
		}
		reasons = append(reasons, fmt.Sprintf("%s: %v", e.Hook, err))
	}
	return nil, errors.New(strings.Join(reasons, "; "))
}

func (e *EBPF) attach(method Method, spec *ebpf.CollectionSpec, program *ebpf.ProgramSpec, types *btf.Cache) (err error) {
	if e.objects, err = ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{Cache: types}); err != nil {
		return err
	}
	if e.ring, err = ringbuf.NewReader(e.objects.Maps["teardowns"]); err != nil {
		return err
	}
	switch loaded := e.objects.Programs[program.Name]; method {
	case Fentry:
		e.link, err = link.AttachTracing(link.TracingOptions{Program: loaded})
	case Kprobe:
		e.link, err = link.Kprobe(program.AttachTo, loaded, nil)
	case Kretprobe:
		e.link, err = link.Kretprobe(program.AttachTo, loaded, nil)
	}
	return err
}

// Next waits for a teardown. It returns an error after Interrupt.
func (e *EBPF) Next() (Teardown, error) {
	if err := e.ring.ReadInto(&e.record); err != nil {
		return Teardown{}, err
	}
	return parseTeardown(e.record.RawSample)
}

// NextHints is Next for Kretprobe. It takes all the hints that are waiting, since one look answers them all.
func (e *EBPF) NextHints() error {
	for {
		if err := e.ring.ReadInto(&e.record); err != nil || e.record.Remaining == 0 {
			return err
		}
	}
}

// Lost returns how many teardowns have not fit in the ring since the last call.
func (e *EBPF) Lost() uint64 {
	var total uint64
	if err := e.objects.Maps["lost"].Lookup(uint32(0), &total); err != nil {
		return 0
	}
	lost := total - e.lostSeen
	e.lostSeen = total
	return lost
}

// Interrupt ends Next and NextHints, for good.
func (e *EBPF) Interrupt() { _ = e.ring.Close() }

// Close detaches the program.
func (e *EBPF) Close() {
	if e.link != nil {
		_ = e.link.Close()
	}
	if e.ring != nil {
		e.Interrupt()
	}
	if e.objects != nil {
		e.objects.Close()
	}
}

func parseTeardown(sample []byte) (Teardown, error) {
	var raw bpfTeardown
	if _, err := binary.Decode(sample, binary.NativeEndian, &raw); err != nil {
		return Teardown{}, fmt.Errorf("teardown event of %d bytes: %w", len(sample), io.ErrUnexpectedEOF)
	}
	// In this order the time errs early, so that an event is never taken for a later connection's.
	now := time.Now()
	var clock unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &clock)
	age := max(0, time.Duration(clock.Nano()-int64(raw.Time)))
	return Teardown{Device: fault.Device(raw.Device), Cause: cause(&raw), Time: now.Add(-age)}, nil
}

func cause(raw *bpfTeardown) fault.Cause {
	c := fault.Cause{Kind: fault.Unexplained, Process: unix.ByteSliceToString(raw.Comm[:])}
	switch status := unix.WaitStatus(raw.Status); {
	case raw.Kernel != 0: // it has no system call, whatever its registers hold
		c.Kind, c.ByKernel = fault.Aborted, true
	case raw.Exiting == 0:
		switch raw.Syscall {
		case -1:
		case unix.SYS_UMOUNT2:
			c.Kind = fault.ForceUnmount
		case unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_PWRITE64:
			c.Kind = fault.Aborted
		case unix.SYS_CLOSE, unix.SYS_CLOSE_RANGE, unix.SYS_EXECVE:
			c.Kind = fault.Closed
		}
	case raw.Oom != 0:
		c.Kind = fault.OOMKilled
	case !status.Signaled():
		c.Kind, c.Code = fault.Exited, status.ExitStatus()
	default:
		c.Kind, c.Code = fault.Killed, int(status.Signal())
		switch status.Signal() {
		case unix.SIGSEGV, unix.SIGABRT, unix.SIGBUS, unix.SIGILL, unix.SIGFPE, unix.SIGTRAP, unix.SIGSYS:
			c.Kind = fault.Crashed
		}
	}
	return c
}
