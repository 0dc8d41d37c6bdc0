package probe

import (
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// HelperCommand is the argument with which the agent's binary must call Serve.
const HelperCommand = "probe-helper"

// Helper runs probes in a child process. A thread whose request a daemon has
// read but not answered survives SIGKILL and keeps its process from exiting, so
// no such thread may be the agent's own.
type Helper struct {
	Timeout time.Duration // after which a probe is Late

	mu    sync.Mutex
	child *child
}

type request struct {
	ID      uint64
	Mount   mounts.Mount
	Timeout time.Duration
	// Processes asks which of them keep Mount's device alive, in place of a probe.
	Processes []kubelet.Process
	// Holders asks whether anything at all does, which has been mounted at MountPoints.
	Holders     bool
	MountPoints []string
	// Connections asks for their daemons, and for the pods of those in Dir.
	Connections []fault.Device
	Dir         kubelet.Dir
}

type reply struct {
	ID uint64
	Result
	Daemons map[fault.Device]*fault.Daemon
}

// Probe asks the daemon behind a mount and waits for its answer, however long
// that takes. It calls late if the timeout passes first.
func (h *Helper) Probe(ctx context.Context, m mounts.Mount, late func()) Result {
	return h.ask(ctx, request{Mount: m, Timeout: h.Timeout}, late).Result
}

// OnlyProbesHold reports whether nothing is found to use a connection that was mounted at some paths, probes aside.
func (h *Helper) OnlyProbesHold(ctx context.Context, device fault.Device, mountPoints []string) bool {
	r := request{Mount: mounts.Mount{Device: device}, Timeout: h.Timeout, MountPoints: mountPoints, Holders: true}
	return h.ask(ctx, r, func() {}).Outcome == Answered
}

// keeperTime bounds a search of one pod's processes, which takes milliseconds unless one of them is stuck.
const keeperTime = 2 * time.Second

// Keeper names those of some processes that keep a file on a connection, or is empty. In doubt, one does.
func (h *Helper) Keeper(ctx context.Context, device fault.Device, processes []kubelet.Process) string {
	if len(processes) == 0 {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, keeperTime)
	defer cancel()
	result := h.ask(ctx, request{Mount: mounts.Mount{Device: device}, Timeout: h.Timeout, Processes: processes}, func() {})
	if result.Outcome == Unreachable {
		return "its processes could not be searched: " + result.Detail
	}
	return result.Detail
}

// FindDaemons returns those that are found within the timeout.
func (h *Helper) FindDaemons(ctx context.Context, dir kubelet.Dir, connections []fault.Device) map[fault.Device]*fault.Daemon {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	return h.ask(ctx, request{Timeout: max(h.Timeout, keeperTime), Connections: connections, Dir: dir}, giveUp).Daemons
}

func unreachable(why string) reply { return reply{Result: Result{Unreachable, why}} }

func (h *Helper) ask(ctx context.Context, r request, late func()) reply {
	if ctx.Err() != nil {
		return unreachable(ctx.Err().Error())
	}
	c, err := h.running()
	if err != nil {
		return unreachable(err.Error())
	}
	// A helper that was killed while a thread was stuck keeps its pipes open.
	silence := time.AfterFunc(h.Timeout+time.Minute, c.stop)
	defer silence.Stop()
	results := c.send(r)
	for {
		select {
		case result := <-results:
			if result.Outcome != Late {
				return result
			}
			silence.Stop()
			late()
		case <-c.stopped:
			return unreachable("the probe helper stopped")
		case <-ctx.Done():
			return unreachable(ctx.Err().Error())
		}
	}
}

// Close ends the child. No probe may be started afterwards.
func (h *Helper) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.child == nil {
		return
	}
	h.child.stop()
	select {
	case <-h.child.reaped:
	case <-time.After(500 * time.Millisecond): // it is stuck until its daemon answers or dies
	}
}

func (h *Helper) running() (*child, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.child != nil {
		select {
		case <-h.child.stopped:
		default:
			return h.child, nil
		}
	}
	c, err := startChild()
	if err != nil {
		return nil, fmt.Errorf("start the probe helper: %w", err)
	}
	h.child = c
	return c, nil
}

type child struct {
	stop            func()
	stopped, reaped chan struct{}

	mu       sync.Mutex
	unsent   *bufio.Writer
	requests *gob.Encoder
	flushing bool
	lastID   uint64
	waiting  sync.Map // request ID to chan reply
}

func startChild() (*child, error) {
	// It gets none of the agent's output: a container runtime waits for that to close.
	cmd := exec.Command("/proc/self/exe", HelperCommand)
	cmd.Args[0] = "fusewatch"
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1")
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, startLazily(cmd)); err != nil {
		return nil, err
	}
	unsent := bufio.NewWriterSize(in, 32<<10)
	c := &child{unsent: unsent, requests: gob.NewEncoder(unsent), stopped: make(chan struct{}), reaped: make(chan struct{})}
	c.stop = sync.OnceFunc(func() {
		close(c.stopped)
		_, _, _ = cmd.Process.Kill(), in.Close(), out.Close()
	})
	go func() {
		defer close(c.reaped)
		c.deliver(gob.NewDecoder(out))
		c.stop()
		_ = cmd.Wait()
	}()
	return c, nil
}

// startLazily gives a child coarse timers. Go's monitor thread otherwise wakes
// every few microseconds while a probe waits, which costs as much as the probe.
func startLazily(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(2*time.Millisecond), 0, 0, 0)
	defer func() { _ = unix.Prctl(unix.PR_SET_TIMERSLACK, 0, 0, 0, 0) }()
	return cmd.Start()
}

func (c *child) send(r request) <-chan reply {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastID++
	r.ID = c.lastID
	results := make(chan reply, 2) // Late, then the answer
	c.waiting.Store(r.ID, results)
	_ = c.requests.Encode(r) // an error stays with the buffer
	if !c.flushing {
		// The first request goes at once, since a repair may wait for it. The rest
		// of a scan's are sent together: waking the helper costs more than a probe.
		c.flushing = true
		_ = c.unsent.Flush()
		time.AfterFunc(2*time.Millisecond, c.flush)
	}
	return results
}

func (c *child) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flushing = false; c.unsent.Flush() != nil {
		c.stop()
	}
}

func (c *child) deliver(replies *gob.Decoder) {
	for {
		var r reply
		if replies.Decode(&r) != nil {
			return
		}
		if results, ok := c.waiting.Load(r.ID); ok {
			results.(chan reply) <- r
		}
		if r.Outcome != Late {
			c.waiting.Delete(r.ID)
		}
	}
}
