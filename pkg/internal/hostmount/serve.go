package hostmount

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"runtime/debug"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Serve is the helper process's main function. It does one job.
func Serve(ctx context.Context, in io.Reader, out io.Writer) error {
	debug.SetGCPercent(50) // its heap is mostly one mount table, and it shares the agent's memory limit
	var r request
	if err := gob.NewDecoder(in).Decode(&r); err != nil {
		return fmt.Errorf("%s is for the agent's own use: %w", HelperCommand, err)
	}
	var answer reply
	answer.Failure = fault.FailureOf(r.Dir.OnHost(func() (err error) {
		switch {
		case r.Repair != nil:
			answer.Repaired, err = repair(ctx, r.Dir, *r.Repair)
		case r.Stop != nil:
			answer.Stopped, err = stop(r.Dir, *r.Stop)
		default:
			answer.Made, err = applyAll(r.Dir, r.Changes)
		}
		return err
	}))
	return gob.NewEncoder(out).Encode(answer)
}
