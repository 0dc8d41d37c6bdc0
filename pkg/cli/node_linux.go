package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"github.com/fusewatch/fusewatch/pkg/internal/hostmount"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/quobyte"
	"github.com/fusewatch/fusewatch/pkg/internal/witness"
)

// nodeCommands are those that work only on a node.
func nodeCommands() []*cobra.Command { return []*cobra.Command{newRun(), newCheck()} }

// runWithoutCobra runs the agent's helpers, a drill's pod, and the Quobyte pod killer's command line.
func runWithoutCobra(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) (ran bool, err error) {
	switch {
	case len(args) == 1 && args[0] == probe.HelperCommand:
		probe.Serve(stdin, stdout)
		return true, nil
	case len(args) == 1 && args[0] == hostmount.HelperCommand:
		return true, hostmount.Serve(ctx, stdin, stdout)
	case len(args) == 3 && args[0] == witness.Command:
		return true, witness.Run(ctx, args[1], args[2], stdout)
	case quobyte.Invoked(args):
		return true, runQuobyte(ctx, args, stdout, stderr)
	default:
		return false, nil
	}
}
