package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/uninstall"
)

func newRelease() *cobra.Command {
	var kubeconfig, daemonSet string
	cmd := &cobra.Command{
		Use:   "release",
		Short: "Take fusewatch's taint off every node",
		Long: `Take the taint ` + policy.Taint + ` off every node. An agent removes its own, or
leaves it for the next; this is for when the agents are gone. With --stop, it first deletes the
agents' DaemonSet, and prints what they leave on their nodes. The chart runs it in an uninstall.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			fleet, err := parseFleet("--stop", daemonSet)
			if err != nil {
				return err
			}
			api, err := connect(kubeconfig)
			if err != nil {
				return failed(err)
			}
			defer api.close()
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Minute)
			defer cancel()
			var stopErr error
			if daemonSet != "" {
				var lines []string
				lines, stopErr = uninstall.StopAgents(ctx, api.client, fleet)
				for _, line := range lines {
					fmt.Fprintln(cmd.OutOrStdout(), printable(line))
				}
			}
			released, err := hold.ReleaseAll(ctx, api.client)
			for _, node := range released {
				fmt.Fprintln(cmd.OutOrStdout(), "released", node)
			}
			if err == nil && len(released) == 0 {
				fmt.Fprintln(cmd.OutOrStdout(), "no node was held")
			}
			return failed(errors.Join(stopErr, err))
		},
	}
	registerKubeconfig(cmd.Flags(), &kubeconfig)
	cmd.Flags().StringVar(&daemonSet, "stop", "", "the agents' DaemonSet, as NAMESPACE/NAME")
	return cmd
}
