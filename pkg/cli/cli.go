// Package cli is the fusewatch command.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// Exit codes.
const (
	exitOK     = 0
	exitFailed = 1 // run could not go on, or another command found something wrong
	exitUnable = 2 // the command line is wrong, or a command could not look
)

// exit carries an exit code, and the error to print if there is one.
type exit struct {
	code int
	err  error
}

func (e exit) Error() string { return fmt.Sprint(e.err) }

func failed(err error) error {
	if err == nil {
		return nil
	}
	return exit{exitFailed, err}
}

// version is set by the Makefile.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

// Main runs fusewatch with the arguments after the program's name, until it is
// done or ctx ends, and returns its exit code. The program must pass all of its
// arguments: fusewatch starts it again as its helpers.
func Main(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	ran, err := runWithoutCobra(ctx, args, stdin, stdout, stderr)
	if !ran {
		root := newRoot()
		root.SetArgs(append([]string{}, args...))
		root.SetIn(stdin)
		root.SetOut(stdout)
		root.SetErr(stderr)
		err = root.ExecuteContext(ctx)
	}
	if err == nil {
		return exitOK
	}
	result := exit{exitUnable, err}
	errors.As(err, &result)
	if result.err != nil {
		fmt.Fprintln(stderr, "fusewatch:", printable(result.err.Error()))
	}
	return result.code
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "fusewatch",
		Short: "Get pods back on a working mount when their FUSE daemon dies",
		Long: `When a FUSE daemon dies, every pod on its mount is broken for good while still
looking Ready. fusewatch sees the kernel end the connection. It replaces the
pods that have nothing to lose, and gives the others their mount back while
they run.

With --role=monitor or --role=cache it stands in for the Quobyte pod killer:
see "fusewatch --role=monitor --help".`,
		Version:           buildVersion(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())
	})
	if filepath.Base(os.Args[0]) == "kubectl-fusewatch" {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl fusewatch"}
	}
	root.AddCommand(append(nodeCommands(), newStatus(), newDrill(), newValidate(), newRelease())...)
	return root
}
