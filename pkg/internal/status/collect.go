package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
)

// parallel is how many agents are asked at once. Each takes a connection of its own to the API server.
const parallel = 128

// Query is what to ask, and whom.
type Query struct {
	Route Route
	// Since is how far back History looks.
	Since time.Duration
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
	agents, err := FindAgents(ctx, config, client, q)
	if err != nil {
		return nil, err
	}
	route := q.Route
	if route == History {
		route = route.With("since", q.Since.String())
	}
	answers := make([]answer, len(nodes))
	asking, ctx := errgroup.WithContext(ctx)
	asking.SetLimit(parallel)
	for i, n := range nodes {
		asking.Go(func() error {
			if n.unreachable {
				answers[i].err = errors.New("its kubelet has stopped reporting to the API server")
			} else if answers[i].report, answers[i].err = agents.Ask(ctx, n.name, route); errors.Is(answers[i].err, ErrNoRight) {
				return answers[i].err
			}
			return ctx.Err()
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	return merge(nodes, answers, q), nil
}

func merge(nodes []node, answers []answer, q Query) *Cluster {
	c := &Cluster{Pods: []Pod{}, TaintedNodes: []TaintedNode{}, SilentNodes: []SilentNode{}, Stranded: []Stranded{}, DryRunNodes: []string{}, ConfigRefusedNodes: []string{}, Nodes: len(nodes)}
	for i, n := range nodes {
		if n.tainted && q.Route != History {
			c.TaintedNodes = append(c.TaintedNodes, TaintedNode{n.name, n.deadline})
		}
		if err := answers[i].err; err != nil {
			c.SilentNodes = append(c.SilentNodes, SilentNode{n.name, err.Error()})
		} else {
			c.add(n.name, answers[i].report, q.Namespace)
		}
	}
	slices.SortFunc(c.Pods, func(a, b Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Volume, b.Volume))
	})
	switch q.Route {
	case WhatIf:
		c.Workloads = groupWorkloads(c.Workloads)
		c.Drivers = sumDrivers(c.Workloads, c.Drivers)
	case History:
		c.Incidents = append([]Incident{}, c.Incidents...)
		slices.SortStableFunc(c.Incidents, func(a, b Incident) int { return a.Began.Compare(b.Began) })
	}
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
	c.Drivers = append(c.Drivers, r.Drivers...)
	for _, w := range r.Workloads {
		if namespace == "" || w.Namespace == namespace {
			c.Workloads = append(c.Workloads, w)
		}
	}
	for _, incident := range r.Incidents {
		if incident.Node = node; incident.within(namespace) {
			c.Incidents = append(c.Incidents, incident)
		}
	}
	for _, pod := range r.Pods {
		pod.Node = node
		if namespace == "" || pod.Namespace == namespace {
			c.Pods = append(c.Pods, pod)
		}
	}
}
