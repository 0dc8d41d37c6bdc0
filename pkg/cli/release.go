package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func newRelease() *cobra.Command {
	var kubeconfig string
	cmd := &cobra.Command{
		Use:   "release",
		Short: "Take fusewatch's taint off every node",
		Long: `Take the taint ` + policy.Taint + ` off every node. An agent removes its own, or
leaves it for the next; this is for when the agents are gone. The chart runs it after an uninstall.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			api, err := connect(kubeconfig)
			if err != nil {
				return failed(err)
			}
			defer api.close()
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Minute)
			defer cancel()
			released, err := hold.ReleaseAll(ctx, api.client)
			for _, node := range released {
				fmt.Fprintln(cmd.OutOrStdout(), "released", node)
			}
			if err == nil && len(released) == 0 {
				fmt.Fprintln(cmd.OutOrStdout(), "no node was held")
			}
			return failed(err)
		},
	}
	registerKubeconfig(cmd.Flags(), &kubeconfig)
	return cmd
}
