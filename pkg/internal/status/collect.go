package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

// parallel is how many agents are asked at once. Each takes a connection of its own to the API server.
const parallel = 128

// Query is what to ask, and whom.
type Query struct {
	Route Route
	// The filters. Each is empty for all.
	Namespace, Node, NodeSelector string
	// AgentNamespace is empty if it is to be found.
	AgentNamespace string
	// Timeout is for each agent, and each list.
	Timeout time.Duration
}

// answer has a report, or says why there is none.
type answer struct {
	report *Report
	err    error
}

// Collect asks the agent of each node. It fails only if it may not, or cannot, look at all.
func Collect(ctx context.Context, config *rest.Config, client rest.Interface, q Query) (*Cluster, error) {
	nodes, err := listNodes(ctx, client, q)
	if err != nil {
		return nil, err
	}
	agents, err := findAgents(ctx, client, q)
	if err != nil {
		return nil, err
	}
	answers := make([]answer, len(nodes))
	asking, ctx := errgroup.WithContext(ctx)
	asking.SetLimit(parallel)
	for i, n := range nodes {
		asking.Go(func() error {
			report, err := askNode(ctx, tunnel{config, client}, n, agents[n.name], q)
			answers[i] = answer{report, err}
			if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
				return fmt.Errorf("asking the agents takes the right to port-forward to their pods: %w", err)
			}
			return ctx.Err()
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	return merge(nodes, answers, q.Namespace), nil
}

// askNode tries each of a node's agents: there are two during an upgrade.
func askNode(ctx context.Context, t tunnel, n node, agents []agentPod, q Query) (*Report, error) {
	if n.unreachable {
		return nil, errors.New("its kubelet has stopped reporting to the API server")
	}
	var best answer
	for _, agent := range agents {
		report, err := t.ask(ctx, agent, q)
		if err == nil && report.NotReady == "" {
			return report, nil
		}
		// Keep the first report of an agent that is not ready, or else the first error.
		if best.report == nil && (best.err == nil || report != nil) {
			best = answer{report, err}
		}
	}
	if best == (answer{}) {
		return nil, errors.New("it has no agent pod")
	}
	return best.report, best.err
}

func merge(nodes []node, answers []answer, namespace string) *Cluster {
	c := &Cluster{Pods: []Pod{}, TaintedNodes: []TaintedNode{}, SilentNodes: []SilentNode{}, Stranded: []Stranded{}, DryRunNodes: []string{}, ConfigRefusedNodes: []string{}, Nodes: len(nodes)}
	for i, n := range nodes {
		if n.tainted {
			c.TaintedNodes = append(c.TaintedNodes, TaintedNode{n.name, n.deadline})
		}
		if err := answers[i].err; err != nil {
			c.SilentNodes = append(c.SilentNodes, SilentNode{n.name, err.Error()})
		} else {
			c.add(n.name, answers[i].report, namespace)
		}
	}
	slices.SortFunc(c.Pods, func(a, b Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Volume, b.Volume))
	})
	return c
}

func (c *Cluster) add(node string, r *Report, namespace string) {
	c.Answered++
	c.Judged += r.Judged
	if r.NotReady != "" {
		c.SilentNodes = append(c.SilentNodes, SilentNode{node, "its agent is not ready: " + r.NotReady})
	}
	if r.DryRun {
		c.DryRunNodes = append(c.DryRunNodes, node)
	}
	if r.ConfigRefused {
		c.ConfigRefusedNodes = append(c.ConfigRefusedNodes, node)
	}
	for _, stranded := range r.Stranded {
		stranded.Node = node
		c.Stranded = append(c.Stranded, stranded)
	}
	for _, pod := range r.Pods {
		pod.Node = node
		if namespace == "" || pod.Namespace == namespace {
			c.Pods = append(c.Pods, pod)
		}
	}
}
