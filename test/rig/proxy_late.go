package rig

import (
	"net/http"
	"time"
)

// CommitAfter drops the client's connection at once, and carries its write out after a delay.
func CommitAfter(delay time.Duration) Fault {
	return func(e exchange) {
		time.AfterFunc(delay, func() { e.commit() })
		panic(http.ErrAbortHandler)
	}
}
