package cli

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as kubectl has
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
)

// cluster is one connection to the API server. The watch keeps it warm for the deletions.
type cluster struct {
	config *rest.Config
	client *rest.RESTClient
	// events has a rate limit of its own, so that Events never hold a deletion back.
	events *rest.RESTClient
	close  func()
}

func registerKubeconfig(set *pflag.FlagSet, to *string) {
	set.StringVar(to, "kubeconfig", "", "a kubeconfig file (or $KUBECONFIG); in a pod, its service account is used")
}

// connect is for the commands that mostly run in a pod. They never fall back on ~/.kube/config.
func connect(kubeconfig string) (cluster, error) {
	var config *rest.Config
	var err error
	rules := clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig, Precedence: filepath.SplitList(os.Getenv("KUBECONFIG"))}
	switch {
	case kubeconfig != "" || len(rules.Precedence) > 0:
		config, err = clientcmd.BuildConfigFromKubeconfigGetter("", rules.Load)
	case os.Getenv("KUBERNETES_SERVICE_HOST") != "":
		config, err = rest.InClusterConfig()
	default:
		return cluster{}, errors.New("no cluster to talk to: set --kubeconfig, or run in a pod")
	}
	if err != nil {
		return cluster{}, fmt.Errorf("load the kubeconfig or service account: %w", err)
	}
	return connectTo(config)
}

// kubectlFlags are for the commands that a person runs on their own machine.
type kubectlFlags struct{ kubeconfig, context string }

func (f *kubectlFlags) register(set *pflag.FlagSet, agentNamespace *string) {
	set.StringVar(&f.kubeconfig, "kubeconfig", "", "a kubeconfig file; by default it is found as kubectl does")
	set.StringVar(&f.context, "context", "", "the kubeconfig's context to use")
	set.StringVar(agentNamespace, "agent-namespace", "", `where the agents run; by default "fusewatch", or else the one namespace that has any`)
}

func (f *kubectlFlags) aim(text string) string { return advice.Aim(text, f.kubeconfig, f.context) }

func checkNamespaces(ofPods, ofAgents string) error {
	for flag, name := range map[string]string{"--namespace": ofPods, "--agent-namespace": ofAgents} {
		if name != "" && len(validation.IsDNS1123Label(name)) > 0 {
			return fmt.Errorf("%s %q is not a namespace's name", flag, name)
		}
	}
	return nil
}

func parseFleet(flag, daemonSet string) (hold.Fleet, error) {
	namespace, name, _ := strings.Cut(daemonSet, "/")
	if daemonSet != "" && len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return hold.Fleet{}, fmt.Errorf("%s takes NAMESPACE/NAME, not %q", flag, daemonSet)
	}
	return hold.Fleet{Namespace: namespace, Name: name}, nil
}

// connect finds the cluster as kubectl does.
func (f *kubectlFlags) connect() (cluster, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = f.kubeconfig, nil
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: f.context}).ClientConfig()
	switch {
	case clientcmd.IsEmptyConfig(err):
		return cluster{}, errors.New("no cluster to talk to: set --kubeconfig or KUBECONFIG, or write ~/.kube/config")
	case err != nil:
		return cluster{}, fmt.Errorf("load the kubeconfig: %w", err)
	default:
		return connectTo(config)
	}
}

func connectTo(config *rest.Config) (c cluster, err error) {
	c.config = config
	dialer := connrotation.NewDialer((&net.Dialer{Timeout: 10 * time.Second, KeepAlive: 30 * time.Second}).DialContext)
	config.UserAgent, config.Dial, c.close = "fusewatch/"+buildVersion(), dialer.DialContext, dialer.CloseAll
	transport, err := rest.HTTPClientFor(config)
	if err != nil {
		return c, fmt.Errorf("use the kubeconfig or service account: %w", err)
	}
	if c.client, err = pods.NewClient(config, transport); err != nil {
		return c, err
	}
	c.events, err = pods.NewClient(config, transport)
	return c, err
}
