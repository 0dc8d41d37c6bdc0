//go:build linux

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/detect"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/heal"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

const (
	// clusterTime bounds the wait for the API server. Without its answer, pods are shown by UID.
	clusterTime = 5 * time.Second
	// syncPoll is how often the informer is asked whether it has listed the pods.
	syncPoll = 5 * time.Millisecond
)

type checker struct {
	flags  nodeFlags
	output string
	watch  bool

	config *config.Source
	// refused is why config is nil. The mounts are shown all the same.
	refused  error
	detector *detect.Detector
	notes    []string
}

func newCheck() *cobra.Command {
	var c checker
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Show this machine's FUSE connections, and what the agent would do",
		Long: `Show this machine's FUSE connections and which triggers work here. It changes
no pod and no mount, and needs root but no cluster. Where it can reach the API server, it
also names the pods and says what the agent would do with each. In an agent's pod, it
gives that agent's own verdicts and triggers.

It exits with 0 if no connection or pod is broken, 1 if one is, and 2 if it could not look.`,
		Example: `  kubectl -n fusewatch exec POD -- fusewatch check
  sudo fusewatch check --watch -o json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("config") {
				c.flags.statusAddress = "" // the question is what that file would do
			}
			return c.run(cmd.Context(), cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	c.flags.register(cmd.Flags())
	cmd.Flags().StringVarP(&c.output, "output", "o", "table", "table or json")
	cmd.Flags().BoolVarP(&c.watch, "watch", "w", false, "go on, with one line for each change")
	return cmd
}

func (c *checker) prepare() (err error) {
	if c.output != "table" && c.output != "json" {
		return fmt.Errorf("--output takes table or json, not %q", c.output)
	}
	opts, err := c.flags.detection(newLogger(io.Discard, slog.LevelError)) // the output says it all
	if err != nil {
		return err
	}
	if c.config, c.refused = config.Load(c.flags.config, false); c.refused != nil {
		c.notes = append(c.notes, "The configuration is refused: "+c.refused.Error()+".")
	}
	profiles := profile.BuiltIn()
	if c.refused == nil {
		profiles = c.config.Current().DriverSettings
	}
	opts.Everything, opts.Profiles = true, func() profile.Table { return profiles }
	opts.KubeletDir, err = detect.Preflight(c.flags.kubeletDir)
	if errors.Is(err, detect.ErrNoKubelet) && c.flags.kubeletDir == defaultKubeletDir && os.Getenv("POD_UID") == "" {
		opts.KubeletDir = defaultKubeletDir
		c.notes = append(c.notes, "No kubelet was found in "+defaultKubeletDir+"; to see pods, set --kubelet-dir.")
	} else if err != nil {
		return err
	}
	c.detector, err = detect.New(opts)
	return err
}

func (c *checker) run(ctx context.Context, stdout, stderr io.Writer) error {
	if err := c.prepare(); err != nil {
		return err
	}
	defer c.detector.Close()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	looking, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	tasks.Go(func() { stop(c.detector.Run(looking)) })

	for !c.settled(c.detector.Health(), c.detector.Snapshot()) {
		select {
		case <-c.detector.Changed():
		case <-looking.Done():
			return context.Cause(looking)
		}
	}
	health := c.detector.Health()
	if c.watch {
		printTriggers(stderr, triggerResults(health))
		if c.refused != nil {
			fmt.Fprintln(stderr, printable(c.refused.Error()))
		}
		if err := c.follow(looking, stdout); ctx.Err() == nil {
			return err
		}
		return nil
	}
	result := c.collect(looking)
	if err := result.print(stdout, c.output); err != nil {
		return err
	}
	if err := cmp.Or(c.refused, health.Blind(c.flags.scanInterval)); err != nil {
		return err
	}
	if !result.allWell() {
		return exit{code: exitFailed}
	}
	return nil
}

// settled reports whether the first scan has finished and, unless changes are to be followed, each probe has a result.
// A scan shows in the snapshot first, so the health must be read before it.
func (c *checker) settled(health fault.Health, snapshot *fault.Snapshot) bool {
	unprobed := func(c *fault.Connection) bool { return c.State == fault.Unprobed }
	return health.Scanned() && (c.watch || !slices.ContainsFunc(snapshot.Connections, unprobed))
}

// collect adds what the running agent knows, or else the cluster, if either answers in a few seconds.
func (c *checker) collect(ctx context.Context) *checkResult {
	result := newCheckResult(c.detector.Snapshot(), c.detector.Health(), c.notes)
	if address := c.flags.statusAddress; address != "" {
		agents, err := askOwnAgent(ctx, address)
		if err == nil {
			result.adopt(agents)
			return result
		}
		result.Notes = append(result.Notes, "This is what a new agent would see, since the running one gives no answer: "+err.Error()+".")
	}
	if err := c.askCluster(ctx, result); err != nil && result.hasPods() {
		result.Notes = append(result.Notes, "Pods are shown by UID and without a verdict: "+err.Error()+".")
	}
	return result
}

func (c *checker) askCluster(ctx context.Context, result *checkResult) error {
	api, err := connect(c.flags.kubeconfig)
	if err != nil {
		return err
	}
	defer api.close()
	client, node := api.client, c.flags.node
	if node == "" {
		host, _ := os.Hostname()
		node = strings.ToLower(host) // kubelet's own default
	}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithTimeout(ctx, clusterTime)
	defer cancel()
	// The informer would retry in silence; one request gives the reason.
	err = client.Get().Resource("pods").Param("fieldSelector", "spec.nodeName="+node).Param("resourceVersion", "0").Do(ctx).Error()
	if err != nil {
		return err
	}
	informer := pods.OnNode(client, node, string(c.detector.KubeletDir()))
	tasks.Go(func() { informer.Run(ctx) })
	for !informer.Synced() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(syncPoll):
		}
	}
	if len(informer.All()) == 0 {
		return fmt.Errorf("the API server has no pod on node %q; set --node-name", node)
	}
	if c.refused != nil {
		result.addPods(informer.Get, nil)
		return nil
	}
	log := slog.New(slog.DiscardHandler)
	healer := heal.New(heal.Options{
		Faults: c.detector, Search: c.detector.KubeletDir().Search, Pods: informer, Config: c.config, Client: client,
		Holder: hold.New(client, hold.Fleet{}, node, c.config, log), Reporter: report.New(client, &advice.Advisor{Node: node}, log), Log: log,
	})
	result.addPods(informer.Get, healer.Explain(ctx))
	return nil
}
