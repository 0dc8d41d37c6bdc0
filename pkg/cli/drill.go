package cli

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/drill"
)

// drillCommand is the flags of "fusewatch drill".
type drillCommand struct {
	drill.Options
	kubectlFlags
	only, output string
}

func newDrill() *cobra.Command {
	var c drillCommand
	cmd := &cobra.Command{
		Use:   "drill",
		Short: "Prove healing on your own driver, with pods and a volume of the drill's own",
		Long: `Start a pod on a scratch volume, have its node's agent end the FUSE connection, and show what
heals the pod. That is done twice: for a pod that has nothing to lose, and for one that may not
be replaced. The agent refuses a connection that any other pod has. If the driver stages its
volumes, the first round taints the node, usually for seconds, as a real death would.

It exits with 0 if both pods were healed, 1 if not, and 2 if it could not run or clean up.`,
		Example: `  fusewatch drill --storage-class csi-s3
  fusewatch drill -n team-a --claim scratch --node worker-1 -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd) },
	}
	set := cmd.Flags()
	c.register(set, &c.AgentNamespace)
	set.StringVar(&c.StorageClass, "storage-class", "", "make a claim of this class, and remove it afterwards")
	set.StringVar(&c.Claim, "claim", "", "use this claim, which no pod may have, and which is written to")
	set.StringVarP(&c.Namespace, "namespace", "n", "", "where the drill's pods and its claim are; by default the agents' namespace")
	set.StringVar(&c.Node, "node", "", "the node to try; by default the scheduler chooses")
	set.StringVar(&c.only, "only", "", "run one round: replace or repair")
	set.Int64Var(&c.User, "user", 0, "the user, group and fsGroup of the drill's pods")
	set.DurationVar(&c.Timeout, "patience", 3*time.Minute, "how long a pod may take to start, to be healed, and to go")
	set.StringVarP(&c.output, "output", "o", "table", "table or json")
	cmd.MarkFlagsOneRequired("storage-class", "claim")
	cmd.MarkFlagsMutuallyExclusive("storage-class", "claim")
	return cmd
}

func (c *drillCommand) checkFlags() error {
	for flag, name := range map[string]string{"--storage-class": c.StorageClass, "--claim": c.Claim, "--node": c.Node} {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			return fmt.Errorf("%s %q is not a valid name", flag, name)
		}
	}
	if c.Kinds = []drill.Kind{drill.Replace, drill.Repair}; c.only != "" {
		c.Kinds = []drill.Kind{drill.Kind(c.only)}
	}
	switch {
	case c.StorageClass+c.Claim == "":
		return errors.New("--storage-class or --claim needs a name")
	case c.Kinds[0] != drill.Replace && c.Kinds[0] != drill.Repair:
		return fmt.Errorf("--only takes replace or repair, not %q", c.only)
	case c.output != "table" && c.output != "json":
		return fmt.Errorf("--output takes table or json, not %q", c.output)
	case c.Timeout <= 0:
		return fmt.Errorf("--patience must be above zero, not %v", c.Timeout)
	case c.User < 0 || c.User > math.MaxInt32:
		return fmt.Errorf("--user %d is not a user's ID", c.User)
	default:
		return checkNamespaces(c.Namespace, c.AgentNamespace)
	}
}

func (c *drillCommand) run(cmd *cobra.Command) error {
	if err := c.checkFlags(); err != nil {
		return err
	}
	api, err := c.connect()
	if err != nil {
		return err
	}
	defer api.close()
	// A terminal that closes, or a pipe that Ctrl-C has closed, must not cut the clean-up short.
	signal.Ignore(syscall.SIGPIPE, syscall.SIGHUP)
	progress := drillProgress{cmd.OutOrStdout(), c.kubectlFlags}
	if c.output == "json" {
		progress.out = cmd.ErrOrStderr()
	}
	result := drill.Run(cmd.Context(), api.config, api.client, c.Options, progress)
	if progress.conclude(result); c.output == "json" {
		if err := printJSON(cmd.OutOrStdout(), result); err != nil {
			return err
		}
	}
	switch {
	case result.Error != "":
		return errors.New(c.aim(result.Error))
	case len(result.Left) > 0:
		return errors.New("the drill could not remove all that it has created")
	case !result.Passed:
		return exit{code: exitFailed}
	default:
		return nil
	}
}

type drillProgress struct {
	out io.Writer
	kubectlFlags
}

func (p drillProgress) advise(heading string, steps []advice.Step) {
	for _, step := range steps {
		step.Command = p.aim(step.Command)
		printCommands(p.out, heading+step.Do+".", step)
	}
}

func (p drillProgress) Note(text string) { fmt.Fprintln(p.out, printable(text)) }

func (p drillProgress) Step(step drill.Step) {
	fmt.Fprintf(p.out, "%9.3f s  %s\n", step.Seconds, printable(step.What))
}

func (p drillProgress) Ended(round drill.Round) {
	switch {
	case round.Problem != "":
		p.Note("FAILED: " + round.Problem + ".")
	case round.Remedy == "":
		p.Note(fmt.Sprintf("Healed in %.2f s, by the driver itself.", round.Seconds))
	default:
		p.Note(fmt.Sprintf("Healed in %.2f s: %s.", round.Seconds, inWords(round.Remedy)))
	}
	p.advise("What would help: ", round.NextSteps)
	p.Note("")
}

func (p drillProgress) conclude(result *drill.Result) {
	p.advise("What would do better: ", result.Advice)
	for _, left := range result.Left {
		p.Note(fmt.Sprintf("Left in namespace %s: %s", result.Namespace, left))
	}
	switch {
	case result.Passed:
		p.Note(fmt.Sprintf("The drill has passed for driver %s on node %s.", result.Driver, result.Node))
	case result.Error == "":
		p.Note(fmt.Sprintf("The drill has failed for driver %s on node %s.", result.Driver, result.Node))
	}
}
