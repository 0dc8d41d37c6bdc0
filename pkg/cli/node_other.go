//go:build !linux

package cli

import (
	"context"
	"errors"
	"io"

	"github.com/spf13/cobra"
)

func nodeCommands() (commands []*cobra.Command) {
	for _, name := range []string{"run", "check"} {
		commands = append(commands, &cobra.Command{Use: name, Hidden: true, DisableFlagParsing: true, RunE: func(*cobra.Command, []string) error {
			return errors.New(name + ` works only on a Linux node; from this machine, use "status"`)
		}})
	}
	return commands
}

func runWithoutCobra(context.Context, []string, io.Reader, io.Writer, io.Writer) (ran bool, err error) {
	return false, nil
}
