// Package witness is the program in a drill's pods. It shows, as a workload would see it, when a volume works.
package witness

import (
	"errors"
	"time"
)

// Command is the argument with which the agent's binary must call Run. The folder and the drill's ID follow.
const Command = "drill-witness"

// ErrNotFUSE is for a folder that is not on FUSE. Nothing is written there.
var ErrNotFUSE = errors.New("the volume is not a FUSE mount")

// Line is one line of a witness's output: a proof that a new connection works, or why it does not yet.
type Line struct {
	Time time.Time `json:"time"`
	// Earlier counts the files of earlier proofs that could be read.
	Earlier int    `json:"earlier"`
	Error   string `json:"error,omitempty"`
}
