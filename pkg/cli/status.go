package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// statusCommand is the flags of "fusewatch status".
type statusCommand struct {
	status.Query
	kubectlFlags
	output          string
	whatIf, history bool
}

func newStatus() *cobra.Command {
	var c statusCommand
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show what is broken now, what would happen, or what has happened",
		Long: `Ask every node's agent which pods have a broken FUSE volume, and list the nodes that
are tainted or whose agent is silent. It changes nothing, and runs on your own machine. You
need the rights to list nodes and the agents' pods, and to port-forward to those.

It exits with 0 if all is well, 1 if not, and 2 if it could not look.`,
		Example: `  fusewatch status --what-if
  fusewatch status --history --since 24h
  fusewatch status -n team-a -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd) },
	}
	set := cmd.Flags()
	c.register(set, &c.AgentNamespace)
	set.BoolVar(&c.whatIf, "what-if", false, "give each FUSE pod's remedy if its daemon died, and what it would lose")
	set.BoolVar(&c.history, "history", false, "list past incidents, from the nodes' journals")
	set.DurationVar(&c.Since, "since", 7*24*time.Hour, "how far back --history looks")
	set.StringVarP(&c.Namespace, "namespace", "n", "", "list only this namespace's pods")
	set.StringVar(&c.Node, "node", "", "ask only this node")
	set.StringVarP(&c.NodeSelector, "selector", "l", "", "ask only the nodes with these labels")
	set.DurationVar(&c.Timeout, "timeout", 15*time.Second, "how long each agent, and each list, may take")
	set.StringVarP(&c.output, "output", "o", "table", "table, wide or json")
	cmd.MarkFlagsMutuallyExclusive("what-if", "history")
	return cmd
}

func (c *statusCommand) checkFlags() error {
	if err := checkNamespaces(c.Namespace, c.AgentNamespace); err != nil {
		return err
	}
	switch _, err := labels.Parse(c.NodeSelector); {
	case err != nil:
		return fmt.Errorf("--selector: %w", err)
	case c.output != "table" && c.output != "wide" && c.output != "json":
		return fmt.Errorf("--output takes table, wide or json, not %q", c.output)
	case c.Timeout <= 0:
		return fmt.Errorf("--timeout must be above zero, not %v", c.Timeout)
	case c.Since <= 0:
		return fmt.Errorf("--since must be above zero, not %v", c.Since)
	default:
		return nil
	}
}

func (c *statusCommand) run(cmd *cobra.Command) error {
	if err := c.checkFlags(); err != nil {
		return err
	}
	api, err := c.connect()
	if err != nil {
		return err
	}
	defer api.close()
	switch c.Route = status.Now; {
	case c.whatIf:
		c.Route = status.WhatIf
	case c.history:
		c.Route = status.History
	}
	result, err := status.Collect(cmd.Context(), api.config, api.client, c.Query)
	if err != nil {
		return err
	}
	switch err := c.print(cmd.OutOrStdout(), result); {
	case err != nil:
		return err
	case result.Answered == 0:
		return errors.New(`no agent has answered; if there is no agent pod, "kubectl describe daemonset" says why`)
	case !result.AllWell():
		return exit{code: exitFailed}
	default:
		return nil
	}
}
