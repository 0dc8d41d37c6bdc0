package cli

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
)

func newValidate() *cobra.Command {
	return &cobra.Command{
		Use:   "validate FILE",
		Short: "Check a configuration file as the agent would",
		Long: `Check a configuration file as the agent would. FILE is - for standard input. It is the
file itself, or what stands under "config" in the chart's values.

It exits with 0 if the agent would take the file, 1 if not, and 2 if it could not read it.`,
		Example: `  fusewatch validate config.yaml
  kubectl -n fusewatch get configmap fusewatch -o 'jsonpath={.data.config\.yaml}' | fusewatch validate -`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || args[0] == "" {
				return errors.New("validate takes one file, or - for standard input")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg, err := config.ReadOnce(args[0], cmd.InOrStdin())
			if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
				return err
			} else if err != nil {
				return failed(fmt.Errorf("configuration %q: %w", args[0], err))
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s is valid: dryRun is %t, and repair is %s\n", printable(args[0]), cfg.DryRun, cfg.Repair)
			return err
		},
	}
}
