package cli

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as kubectl has
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"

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

// connect is for the commands that change things. They never fall back on ~/.kube/config.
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

// connectAsKubectl finds the cluster as kubectl does.
func connectAsKubectl(kubeconfig, context string) (cluster, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = kubeconfig, nil
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context}).ClientConfig()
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
