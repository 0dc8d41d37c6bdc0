package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
)

// AgentLabel selects the agents' pods.
const AgentLabel = "app.kubernetes.io/name=fusewatch"

const (
	usualNamespace = "fusewatch"
	pageSize       = "500"
)

type node struct {
	name        string
	unreachable bool
	tainted     bool
	deadline    time.Time
}

// eachPage lists a collection without holding all of it.
func eachPage[List any, Pointer interface {
	*List
	runtime.Object
	GetContinue() string
}](ctx context.Context, request func() *rest.Request, timeout time.Duration, take func(Pointer)) error {
	for next := ""; ; {
		page := Pointer(new(List))
		if err := request().Param("limit", pageSize).Param("continue", next).Timeout(timeout).Do(ctx).Into(page); err != nil {
			return err
		}
		take(page)
		if next = page.GetContinue(); next == "" {
			return nil
		}
	}
}

func fieldIs(field, value string) string {
	if value == "" {
		return ""
	}
	return fields.OneTermEqualSelector(field, value).String()
}

// listNodes returns the nodes in the order of their names.
func listNodes(ctx context.Context, client rest.Interface, q Query) (nodes []node, err error) {
	request := func() *rest.Request {
		return client.Get().Resource("nodes").Param("labelSelector", q.NodeSelector).Param("fieldSelector", fieldIs("metadata.name", q.Node))
	}
	err = eachPage(ctx, request, q.Timeout, func(page *corev1.NodeList) {
		for _, n := range page.Items {
			if canRunAnAgent(&n) {
				deadline, tainted := hold.Stated(&n)
				nodes = append(nodes, node{n.Name, slices.ContainsFunc(n.Status.Conditions, isUnreachable), tainted, deadline})
			}
		}
	})
	switch {
	case err != nil:
		return nil, fmt.Errorf("list the nodes: %w", err)
	case len(nodes) == 0 && q.Node != "":
		return nil, fmt.Errorf("there is no Linux node %q that matches", q.Node)
	case len(nodes) == 0:
		return nil, errors.New("there is no Linux node that matches")
	}
	slices.SortFunc(nodes, func(a, b node) int { return cmp.Compare(a.name, b.name) })
	return nodes, nil
}

func isUnreachable(c corev1.NodeCondition) bool {
	return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
}

// canRunAnAgent leaves out the nodes that the chart's default nodeSelector and affinity do.
func canRunAnAgent(n *corev1.Node) bool {
	return cmp.Or(n.Labels[corev1.LabelOSStable], "linux") == "linux" &&
		n.Labels["eks.amazonaws.com/compute-type"] != "fargate" && n.Labels["type"] != "virtual-kubelet"
}

type agentPod struct {
	Sample
	name    string
	created time.Time
	port    string
	// unusable says why there is no point in asking.
	unusable error
}

// findAgents returns each node's agent pods, the newest first. Anyone can give a pod the label, so it uses those of one namespace only.
func findAgents(ctx context.Context, client rest.Interface, q Query) (map[string][]agentPod, error) {
	found, err := listAgents(ctx, client, cmp.Or(q.AgentNamespace, usualNamespace), q)
	if err == nil && len(found) == 0 && q.AgentNamespace == "" {
		// On all nodes, or an impostor would be taken where the real agent is missing.
		found, err = listAgents(ctx, client, metav1.NamespaceAll, Query{Timeout: q.Timeout})
	}
	if err != nil {
		return nil, fmt.Errorf("list the agents' pods (see --agent-namespace): %w", err)
	}
	namespaces := slices.Sorted(maps.Keys(found))
	if len(namespaces) > 1 {
		return nil, fmt.Errorf("there are agents in the namespaces %s; choose one with --agent-namespace", strings.Join(namespaces, ", "))
	}
	if len(namespaces) == 0 {
		return nil, nil
	}
	byNode := found[namespaces[0]]
	maps.DeleteFunc(byNode, func(node string, _ []agentPod) bool { return q.Node != "" && node != q.Node })
	for _, agents := range byNode {
		slices.SortFunc(agents, func(a, b agentPod) int { return b.created.Compare(a.created) })
	}
	return byNode, nil
}

// listAgents returns the pods by namespace and node.
func listAgents(ctx context.Context, client rest.Interface, namespace string, q Query) (map[string]map[string][]agentPod, error) {
	found := map[string]map[string][]agentPod{}
	request := func() *rest.Request {
		return client.Get().Namespace(namespace).Resource("pods").Param("labelSelector", AgentLabel).Param("fieldSelector", fieldIs("spec.nodeName", q.Node))
	}
	return found, eachPage(ctx, request, q.Timeout, func(page *corev1.PodList) {
		for _, pod := range page.Items {
			if owner := metav1.GetControllerOfNoCopy(&pod); owner == nil || owner.Kind != "DaemonSet" {
				continue
			}
			if found[pod.Namespace] == nil {
				found[pod.Namespace] = map[string][]agentPod{}
			}
			found[pod.Namespace][pod.Spec.NodeName] = append(found[pod.Namespace][pod.Spec.NodeName], agentIn(&pod))
		}
	})
}

func agentIn(pod *corev1.Pod) agentPod {
	agent := agentPod{name: pod.Name, created: pod.CreationTimestamp.Time}
	agent.Sample = Sample{Installation: advice.InstallationOf(pod.Namespace, pod.Labels), Node: pod.Spec.NodeName, PullSecrets: pod.Spec.ImagePullSecrets}
	container := ""
	for _, c := range pod.Spec.Containers {
		if i := slices.IndexFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == AddressVariable }); i >= 0 {
			_, agent.port, _ = net.SplitHostPort(c.Env[i].Value)
			container, agent.Image = c.Name, c.Image
		}
	}
	i := slices.IndexFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.Name == container })
	switch {
	case agent.port == "":
		agent.unusable = errors.New("its agent's pod does not set " + AddressVariable)
	case i >= 0 && pod.Status.ContainerStatuses[i].State.Waiting != nil:
		agent.unusable = fmt.Errorf("its agent is not running: %.80s", pod.Status.ContainerStatuses[i].State.Waiting.Reason)
	case pod.Status.Phase != corev1.PodRunning:
		agent.unusable = fmt.Errorf("its agent's pod is %s", pod.Status.Phase)
	}
	return agent
}
