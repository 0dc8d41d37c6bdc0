//go:build linux

package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/detect"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/guard"
	"github.com/fusewatch/fusewatch/pkg/internal/heal"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/hostmount"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// parallelRemovals is how many deletions may be under way at once.
const parallelRemovals = 32

func newRun() *cobra.Command {
	var flags nodeFlags
	var dryRun bool
	var address, level, daemonSet string
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Watch this node's FUSE mounts and heal its pods",
		Long: `Run the agent: as a privileged DaemonSet with hostPID, or as root on a node.
It logs JSON to standard error, and stops on SIGTERM or SIGINT.`,
		Example: "  sudo fusewatch run --node-name worker-1 --kubeconfig ~/.kube/config --dry-run",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var threshold slog.Level
			if threshold.UnmarshalText([]byte(level)) != nil {
				return fmt.Errorf("--log-level takes debug, info, warn or error, not %q", level)
			}
			detection, err := flags.detection(newLogger(cmd.ErrOrStderr(), threshold))
			if err != nil {
				return err
			}
			if flags.node == "" {
				return errors.New("no node name: set --node-name, or NODE_NAME from the pod's spec.nodeName")
			}
			fleet, err := parseFleet("--daemonset", daemonSet)
			if err != nil {
				return err
			}
			source, err := config.Load(flags.config, dryRun)
			if err != nil {
				return failed(err)
			}
			return failed(runAgent(cmd.Context(), agent{
				flags: flags, detection: detection, config: source, address: address, fleet: fleet, parallel: parallelRemovals, whole: true,
				pods: func(client rest.Interface, detector *detect.Detector) podSource {
					return pods.OnNode(client, flags.node, string(detector.KubeletDir()))
				},
			}))
		},
	}
	flags.register(cmd.Flags())
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "report what would be done, whatever the configuration says")
	cmd.Flags().StringVar(&address, "listen-address", ":9867", "where /metrics, /healthz and /readyz are served; empty for nowhere")
	cmd.Flags().StringVar(&level, "log-level", "info", "debug, info, warn or error")
	cmd.Flags().StringVar(&daemonSet, "daemonset", os.Getenv("FUSEWATCH_DAEMONSET"), "the agents' DaemonSet as NAMESPACE/NAME, which maxHeldNodes needs (or $FUSEWATCH_DAEMONSET)")
	return cmd
}

type podSource interface {
	heal.Pods
	Run(context.Context)
}

// agent is what "run" and the Quobyte monitor differ in.
type agent struct {
	flags     nodeFlags
	detection detect.Options
	config    *config.Source
	address   string
	fleet     hold.Fleet
	parallel  int
	pods      func(rest.Interface, *detect.Detector) podSource
	// whole is set if the agent may read its node and all of the node's pods.
	whole bool
}

func runAgent(ctx context.Context, a agent) (err error) {
	log, node := a.detection.Log, a.flags.node
	if a.detection.KubeletDir, err = detect.Preflight(a.flags.kubeletDir); err != nil {
		return err
	}
	api, err := connect(a.flags.kubeconfig)
	if err != nil {
		return err
	}
	defer api.close()
	client := api.client
	listener, err := listen(ctx, a.address)
	if err != nil {
		return err
	}
	statusListener, err := listen(ctx, a.flags.statusAddress)
	if err != nil {
		return err
	}
	a.detection.Profiles = func() profile.Table { return a.config.Current().DriverSettings }
	acting := &office{dir: a.detection.KubeletDir, changer: hostmount.NewChanger(a.detection.KubeletDir)}
	a.detection.Guarded = func() fault.Guarded { return acting.guard.Report() }
	detector, err := detect.New(a.detection)
	if err != nil {
		return err
	}
	defer detector.Close()
	tuneRuntime()
	source, holder, self := a.pods(client, detector), hold.New(client, a.fleet, node, a.config, log), fault.PodUID(os.Getenv("POD_UID"))
	reporter := report.New(api.events, &advice.Advisor{
		Node: node, KubeletDir: string(acting.dir), Self: self, Pods: source, Config: a.config.Current, Snapshot: detector.Snapshot,
	}, log)
	acting.guard = guard.New(guard.Options{Dir: acting.dir, Tables: detector.Tables(), Tell: tellPod(source, reporter), Reported: detector.Resurvey, Log: log})
	healer := heal.New(heal.Options{
		Faults: detector, Mounts: acting.changer, Search: acting.dir.Search, Pods: source, Config: a.config, Client: client, Holder: holder, Reporter: reporter,
		Log: log, Node: node, Parallel: a.parallel, WholeNode: a.whole, Self: self,
	})
	log.Info("starting", "version", buildVersion(), "node", node, "kubeletDir", a.detection.KubeletDir,
		"dryRun", a.config.Current().DryRun, "address", addressOf(listener))
	defer log.Info("stopped")

	// The Events outlive all else, and the rest outlives the healer, which may have a hold to end when ctx ends.
	telling, stopTelling := context.WithCancel(context.WithoutCancel(ctx))
	var events sync.WaitGroup
	defer events.Wait()
	defer stopTelling()
	events.Go(func() { reporter.Run(telling) })
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	tasks, serving := errgroup.WithContext(serving)
	start := func(run func(context.Context)) { tasks.Go(func() error { run(serving); return nil }) }
	tasks.Go(func() error { return detector.Run(serving) })
	health := monitoring{detector, source, holder, a.config, a.detection.ScanInterval, acting}
	tasks.Go(func() error { return serve(serving, listener, newServer(health.routes(reporter.Metrics))) })
	tasks.Go(func() error {
		return serve(serving, statusListener, newServer(inquiries{health, node, healer, reporter, api.events}.routes()))
	})
	start(source.Run)
	start(func(ctx context.Context) { a.config.Follow(ctx, log) })
	if a.whole && !a.config.AlwaysDryRun() {
		tasks.Go(func() error { return acting.hold(serving, healer, holder, reporter, log) })
	} else {
		healer.TakeCharge(heal.Charge{})
	}
	healing, stopHealing := context.WithCancel(ctx)
	defer stopHealing()
	defer context.AfterFunc(serving, stopHealing)()
	healer.Run(healing)
	stop()
	return tasks.Wait()
}

// tuneRuntime keeps the agent as small on a large node as on a small one.
func tuneRuntime() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 4))
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}
