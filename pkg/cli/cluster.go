package cli

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
)

// cluster is one connection to the API server. The watch keeps it warm for the deletions.
type cluster struct {
	client *rest.RESTClient
	// events has a rate limit of its own, so that Events never hold a deletion back.
	events *rest.RESTClient
	close  func()
}

func connect(kubeconfig string) (c cluster, err error) {
	var config *rest.Config
	rules := clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig, Precedence: filepath.SplitList(os.Getenv("KUBECONFIG"))}
	switch {
	case kubeconfig != "" || len(rules.Precedence) > 0:
		config, err = clientcmd.BuildConfigFromKubeconfigGetter("", rules.Load)
	case kubelet.InPod():
		config, err = rest.InClusterConfig()
	default:
		return c, errors.New("no cluster to talk to: set --kubeconfig, or run in a pod")
	}
	if err != nil {
		return c, fmt.Errorf("load the kubeconfig or service account: %w", err)
	}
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
