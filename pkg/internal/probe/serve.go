package probe

import (
	"bufio"
	"encoding/gob"
	"io"
	"runtime/debug"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// Serve is the helper process's main function. It returns when the agent goes away.
func Serve(in io.Reader, out io.Writer) {
	debug.SetGCPercent(25)
	queued, pending := bufio.NewReaderSize(in, 32<<10), bufio.NewWriter(out)
	requests, replies := gob.NewDecoder(queued), gob.NewEncoder(pending)
	var mu sync.Mutex
	// A scan's answers are sent together: waking the agent costs more than a probe.
	send := func(flush bool, answers ...reply) {
		mu.Lock()
		defer mu.Unlock()
		for _, answer := range answers {
			_ = replies.Encode(answer)
		}
		if flush {
			_ = pending.Flush()
		}
	}
	for {
		var r request
		if requests.Decode(&r) != nil {
			return
		}
		done := make(chan reply, 1)
		go func() { done <- r.answer() }()
		// Probes take turns, so that only slow daemons cost a thread each.
		select {
		case answer := <-done:
			send(queued.Buffered() == 0, answer)
		case <-time.After(5 * time.Millisecond):
			send(true)
			go func() {
				select {
				case answer := <-done:
					send(true, answer)
				case <-time.After(r.Timeout):
					send(true, reply{ID: r.ID, Result: Result{Outcome: Late}})
					send(true, <-done)
				}
			}()
		}
	}
}

func (r request) answer() reply {
	answer := reply{ID: r.ID}
	switch {
	case r.Processes != nil:
		answer.Result = heldBy(kubelet.Lost{Device: r.Mount.Device}.KeptBy(r.Processes))
	case r.Holders:
		answer.Result = heldBy(findHolder(r.Mount.Device, r.MountPoints))
	case r.Connections != nil:
		answer.Daemons = r.Dir.FindDaemons(r.Connections)
	default:
		answer.Result = Once(r.Mount)
	}
	return answer
}

func heldBy(holder string) Result {
	if holder != "" {
		return Result{Failed, holder}
	}
	return Result{Outcome: Answered}
}

// openWhereItIs is Open for a mount that may be the host's. The copy can be used from any namespace.
func openWhereItIs(m mounts.Mount) (clone *Clone, err error) {
	if !m.InHost {
		return Open(m)
	}
	err = mounts.InHost(func() (err error) {
		// The directory above may be the root, and a copy of that would keep every disk of the node in use.
		clone, err = openAlone(m)
		return err
	})
	return clone, err
}

// Once opens a mount and asks its daemon. It can block for ever, so only a helper may call it.
func Once(m mounts.Mount) Result {
	clone, err := openWhereItIs(m)
	if err != nil {
		return Result{Unreachable, err.Error()}
	}
	defer clone.Close()
	clone.dropTree()
	return clone.Ask()
}
