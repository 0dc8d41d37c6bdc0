//go:build linux

package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/fusewatch/fusewatch/pkg/internal/detect"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/trigger"
)

const defaultKubeletDir = "/var/lib/kubelet"

// nodeFlags are those that run and check share. The chart sets the environment
// variables, so that a check in the agent's pod sees what the agent sees.
type nodeFlags struct {
	node, kubeconfig, kubeletDir, config string
	triggers                             []string
	attach, statusAddress                string
	scanInterval, probeTimeout           time.Duration
}

func (f *nodeFlags) register(set *pflag.FlagSet) {
	set.StringVar(&f.node, "node-name", os.Getenv("NODE_NAME"), "this node's name in the cluster (or $NODE_NAME)")
	registerKubeconfig(set, &f.kubeconfig)
	set.StringVar(&f.kubeletDir, "kubelet-dir", cmp.Or(os.Getenv("FUSEWATCH_KUBELET_DIR"), defaultKubeletDir), "kubelet's root directory (or $FUSEWATCH_KUBELET_DIR)")
	set.StringVar(&f.config, "config", os.Getenv("FUSEWATCH_CONFIG"), "the optional configuration file (or $FUSEWATCH_CONFIG)")
	registerStatusAddress(set, &f.statusAddress)
	set.StringSliceVar(&f.triggers, "triggers", []string{"ebpf", "fanotify"}, `the event triggers to use; "none" leaves only the scan`)
	set.DurationVar(&f.scanInterval, "scan-interval", 5*time.Second, "the time between scans; healthy daemons are probed at every sixth")
	set.DurationVar(&f.probeTimeout, "probe-timeout", 5*time.Second, "how long a daemon may take to answer before it counts as hung")
	set.StringVar(&f.attach, "ebpf-attach", "auto", "how eBPF attaches: fentry, kprobe, kretprobe (which needs no BTF, but names no cause), or auto for each in turn")
}

// detection checks the flags. It leaves the kubelet directory to detect.Preflight.
func (f *nodeFlags) detection(log *slog.Logger) (detect.Options, error) {
	opts := detect.Options{ScanInterval: f.scanInterval, ProbeTimeout: f.probeTimeout, Log: log}
	for _, name := range f.triggers {
		switch t := fault.Trigger(strings.TrimSpace(name)); {
		case t == "none" && len(f.triggers) == 1:
		case slices.Contains(opts.Triggers, t): // given twice
		case t == fault.EBPF || t == fault.Fanotify:
			opts.Triggers = append(opts.Triggers, t)
		default:
			return opts, fmt.Errorf("--triggers takes ebpf, fanotify or both, or else none; not %q", name)
		}
	}
	switch method := trigger.Method(f.attach); method {
	case "auto":
		opts.Methods = []trigger.Method{trigger.Fentry, trigger.Kprobe, trigger.Kretprobe}
	case trigger.Fentry, trigger.Kprobe, trigger.Kretprobe:
		opts.Methods = []trigger.Method{method}
	default:
		return opts, fmt.Errorf("--ebpf-attach takes auto, fentry, kprobe or kretprobe, not %q", f.attach)
	}
	switch {
	case f.scanInterval <= 0:
		return opts, fmt.Errorf("--scan-interval must be above zero, not %v", f.scanInterval)
	case f.probeTimeout <= 0:
		return opts, fmt.Errorf("--probe-timeout must be above zero, not %v", f.probeTimeout)
	case f.kubeletDir == "":
		return opts, errors.New("--kubelet-dir must not be empty")
	case f.node != "" && len(validation.IsDNS1123Subdomain(f.node)) > 0:
		return opts, fmt.Errorf("--node-name %q is not a valid node name; see \"kubectl get nodes\"", f.node)
	}
	return opts, checkStatusAddress(f.statusAddress)
}

// newLogger also takes over client-go's log, which must not be in use yet.
func newLogger(out io.Writer, level slog.Level) *slog.Logger {
	klog.SetSlogLogger(slog.New(slog.NewJSONHandler(out, &slog.HandlerOptions{Level: max(level, slog.LevelInfo)})))
	return slog.New(slog.NewJSONHandler(out, &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Value.Kind() == slog.KindDuration {
			return slog.String(a.Key, a.Value.Duration().String())
		}
		return a
	}}))
}
