package hostmount

import (
	"context"
	"encoding/gob"
	"errors"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// helper is a process that does one job.
type helper struct {
	process       *os.Process
	jobs          io.WriteCloser
	answers       io.ReadCloser
	exited, ended chan struct{}
}

// startHelper's caller must keep its thread until it has called end. A helper must not
// work beside the next agent, so the kernel kills it when the thread that started it ends.
func startHelper() (*helper, error) {
	// The command's own pipe would be closed at its exit, perhaps before the answer has been read.
	answers, out, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer out.Close()
	cmd := exec.Command("/proc/self/exe", HelperCommand)
	cmd.Args[0], cmd.Stdout, cmd.SysProcAttr = "fusewatch", out, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1") // it does one thing at a time
	jobs, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, answers.Close())
	}
	h := &helper{cmd.Process, jobs, answers, make(chan struct{}), make(chan struct{})}
	go func() {
		defer close(h.exited)
		_ = cmd.Wait()
	}()
	return h, nil
}

func (h *helper) ask(ctx context.Context, job request) (r reply, err error) {
	defer context.AfterFunc(ctx, h.hangUp)()
	if err := gob.NewEncoder(h.jobs).Encode(job); err != nil {
		return reply{}, err
	}
	err = gob.NewDecoder(h.answers).Decode(&r)
	return r, err
}

func (h *helper) hangUp() { _, _ = h.jobs.Close(), h.answers.Close() }

// end does not wait for long: a helper that is stuck in a hung daemon survives SIGKILL.
func (h *helper) end() {
	defer close(h.ended)
	_ = h.process.Kill()
	h.hangUp()
	select {
	case <-h.exited:
	case <-time.After(exitTime):
	}
}
