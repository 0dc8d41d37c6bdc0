package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// statusCommand is the flags of "fusewatch status".
type statusCommand struct {
	status.Query
	kubeconfig, context, output string
	whatIf                      bool
}

func newStatus() *cobra.Command {
	var c statusCommand
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster's broken pods, and what to do about each",
		Long: `Ask every node's agent which pods have a broken FUSE volume, and list the nodes that
are tainted or whose agent is silent. It changes nothing, and runs on your own machine. You
need the rights to list nodes and the agents' pods, and to port-forward to those.

It exits with 0 if all is well, 1 if not, and 2 if it could not look.`,
		Example: `  fusewatch status --what-if
  fusewatch status -n team-a -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd) },
	}
	set := cmd.Flags()
	set.StringVar(&c.kubeconfig, "kubeconfig", "", "a kubeconfig file; by default it is found as kubectl does")
	set.StringVar(&c.context, "context", "", "the kubeconfig's context to use")
	set.BoolVar(&c.whatIf, "what-if", false, "list the pods that could not be healed if their daemon died, and those that would block others")
	set.StringVarP(&c.Namespace, "namespace", "n", "", "list only this namespace's pods")
	set.StringVar(&c.Node, "node", "", "ask only this node")
	set.StringVarP(&c.NodeSelector, "selector", "l", "", "ask only the nodes with these labels")
	set.StringVar(&c.AgentNamespace, "agent-namespace", "", `where the agents run; by default "fusewatch", or else the one namespace that has any`)
	set.DurationVar(&c.Timeout, "timeout", 15*time.Second, "how long each agent, and each list, may take")
	set.StringVarP(&c.output, "output", "o", "table", "table, wide or json")
	return cmd
}

func (c *statusCommand) checkFlags() error {
	for flag, name := range map[string]string{"--namespace": c.Namespace, "--agent-namespace": c.AgentNamespace} {
		if name != "" && len(validation.IsDNS1123Label(name)) > 0 {
			return fmt.Errorf("%s %q is not a namespace's name", flag, name)
		}
	}
	switch _, err := labels.Parse(c.NodeSelector); {
	case err != nil:
		return fmt.Errorf("--selector: %w", err)
	case c.output != "table" && c.output != "wide" && c.output != "json":
		return fmt.Errorf("--output takes table, wide or json, not %q", c.output)
	case c.Timeout <= 0:
		return fmt.Errorf("--timeout must be above zero, not %v", c.Timeout)
	default:
		return nil
	}
}

func (c *statusCommand) run(cmd *cobra.Command) error {
	if err := c.checkFlags(); err != nil {
		return err
	}
	api, err := connectAsKubectl(c.kubeconfig, c.context)
	if err != nil {
		return err
	}
	defer api.close()
	c.Route = status.Now
	if c.whatIf {
		c.Route = status.WhatIf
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
