// Package quobyte speaks the Quobyte pod killer's flags and cache protocol.
package quobyte

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"
)

// Role is which of the pod killer's two programs to be.
type Role string

// The roles.
const (
	RoleCache   Role = "cache"
	RoleMonitor Role = "monitor"
)

// Flags are the pod killer's arguments.
type Flags struct {
	Role          Role
	Driver        string
	Kubeconfig    string
	Node          string
	ServiceURL    string
	Interval      time.Duration
	BatchSize     int
	ParallelKills int
	ListenAddress string
}

// Invoked reports whether the arguments are the pod killer's.
func Invoked(args []string) bool {
	return len(args) > 0 && strings.HasPrefix(args[0], "-") && slices.ContainsFunc(args, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return slices.Contains([]string{"-role", "--role", "-driver_name", "--driver_name"}, name)
	})
}

// FlagSet returns the flags without klog's, bound to f.
func (f *Flags) FlagSet() *flag.FlagSet {
	set := flag.NewFlagSet("fusewatch --role", flag.ContinueOnError)
	set.Func("role", "cache or monitor", func(role string) error {
		f.Role = Role(strings.ToLower(role))
		return nil
	})
	set.StringVar(&f.Driver, "driver_name", "", "the CSI driver whose volumes count")
	set.StringVar(&f.Kubeconfig, "kubeconfig", "", "a kubeconfig file, when not in a cluster")
	set.StringVar(&f.Node, "node_name", "", "monitor: this node's name")
	set.StringVar(&f.ServiceURL, "service_url", "", "monitor: the cache's URL")
	set.DurationVar(&f.Interval, "monitoring_interval", 5*time.Second, "monitor: the scan interval")
	set.IntVar(&f.BatchSize, "pod_lookup_batch_size", 10, "monitor: pods in one request to the cache")
	set.IntVar(&f.ParallelKills, "parallel_kills", 10, "monitor: deletions at once")
	set.StringVar(&f.ListenAddress, "listen_address", "", "the cache's address (default :8080), or where the monitor serves /metrics")
	return set
}

// ParseFlags returns flag.ErrHelp after writing the help to out.
func ParseFlags(args []string, out io.Writer) (Flags, error) {
	var f Flags
	set := f.FlagSet()
	klog.InitFlags(set)
	set.SetOutput(io.Discard)
	if err := set.Parse(args); err != nil {
		if help := new(Flags).FlagSet(); errors.Is(err, flag.ErrHelp) {
			help.SetOutput(out)
			help.PrintDefaults()
		}
		return f, err
	}
	if f.Role == RoleCache && f.ListenAddress == "" {
		f.ListenAddress = ":8080"
	}
	service, err := url.Parse(f.ServiceURL)
	switch {
	case set.NArg() > 0:
		return f, fmt.Errorf("unexpected argument %q", set.Arg(0))
	case f.Role != RoleCache && f.Role != RoleMonitor:
		return f, fmt.Errorf("--role must be cache or monitor, not %q", f.Role)
	case f.Driver == "":
		return f, errors.New("--driver_name is required")
	case f.Role == RoleCache:
		return f, nil
	case f.Node == "":
		return f, errors.New("the monitor needs --node_name")
	case err != nil || service.Host == "" || service.Scheme != "http" && service.Scheme != "https":
		return f, fmt.Errorf("the monitor needs --service_url, the cache's http or https URL; got %q", f.ServiceURL)
	case f.Interval <= 0 || f.BatchSize <= 0 || f.ParallelKills <= 0:
		return f, errors.New("--monitoring_interval, --pod_lookup_batch_size and --parallel_kills must be above zero")
	default:
		return f, nil
	}
}
