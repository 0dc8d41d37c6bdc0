package probe

import (
	"bufio"
	"encoding/gob"
	"io"
	"runtime/debug"
	"sync"
	"time"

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
		done := make(chan Result, 1)
		go func() { done <- ask(r.Mount) }()
		// Probes take turns, so that only slow daemons cost a thread each.
		select {
		case result := <-done:
			send(queued.Buffered() == 0, reply{r.ID, result})
		case <-time.After(5 * time.Millisecond):
			send(true)
			go func() {
				select {
				case result := <-done:
					send(true, reply{r.ID, result})
				case <-time.After(r.Timeout):
					send(true, reply{r.ID, Result{Outcome: Late}})
					send(true, reply{r.ID, <-done})
				}
			}()
		}
	}
}

func ask(m mounts.Mount) Result {
	clone, err := Open(m)
	if err != nil {
		return Result{Unreachable, err.Error()}
	}
	defer clone.Close()
	clone.dropTree()
	return clone.Ask()
}
