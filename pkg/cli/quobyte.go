//go:build linux

package cli

import (
	"context"
	"errors"
	"flag"
	"io"
	"log/slog"
	"slices"
	"sync"

	"github.com/spf13/pflag"
	"golang.org/x/net/netutil"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/detect"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/quobyte"
)

func runQuobyte(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	flags, err := quobyte.ParseFlags(args, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return nil
	}
	if err != nil {
		return err
	}
	log := newLogger(stderr, slog.LevelInfo)
	if flags.Role == quobyte.RoleCache {
		return failed(runCache(ctx, flags, log))
	}
	return failed(runMonitor(ctx, flags, log))
}

func runMonitor(ctx context.Context, flags quobyte.Flags, log *slog.Logger) error {
	var node nodeFlags
	node.register(new(pflag.FlagSet)) // for its defaults
	node.node, node.kubeconfig, node.scanInterval = flags.Node, flags.Kubeconfig, flags.Interval
	node.statusAddress = ""
	detection, err := node.detection(log)
	if err != nil {
		return err
	}
	// The sidecar may only delete pods: it can neither taint its node, change its mounts nor mark a Job's pod.
	cfg := config.Default()
	cfg.Drivers.Include, cfg.Restage, cfg.ClearDeadMounts = []string{flags.Driver}, false, false
	cfg.Repair, cfg.SpareLocalData = config.RepairNever, false
	cfg.DriverSettings[flags.Driver] = profile.Profile{NoHold: true}
	cfg.OwnerKinds = slices.DeleteFunc(cfg.OwnerKinds, func(kind schema.GroupKind) bool { return kind == config.JobKind })
	return runAgent(ctx, agent{
		flags: node, detection: detection, config: config.Fixed(cfg), address: flags.ListenAddress, parallel: flags.ParallelKills,
		pods: func(_ rest.Interface, detector *detect.Detector) podSource {
			return quobyte.NewResolver(flags, detector.Snapshot, log)
		},
	})
}

func runCache(ctx context.Context, flags quobyte.Flags, log *slog.Logger) error {
	api, err := connect(flags.Kubeconfig)
	if err != nil {
		return err
	}
	defer api.close()
	listener, err := listen(ctx, flags.ListenAddress)
	if err != nil {
		return err
	}
	log.Info("starting the cache", "version", buildVersion(), "driver", flags.Driver, "address", addressOf(listener))
	cache := quobyte.NewCache(api.client, flags.Driver)
	var informers sync.WaitGroup
	defer informers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	informers.Go(func() { cache.Run(ctx) })
	server := newServer(cache.Handler())
	server.MaxHeaderBytes = quobyte.MaxHeader
	server.SetKeepAlivesEnabled(false) // idle monitors would use up the connections
	return serve(ctx, netutil.LimitListener(listener, quobyte.MaxConnections), server)
}
