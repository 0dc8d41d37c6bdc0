package status

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
)

// Agents are the pods of one installation.
type Agents struct {
	tunnel  tunnel
	timeout time.Duration
	byNode  map[string][]agentPod // the newest first
}

// FindAgents goes by the query's AgentNamespace and Node.
func FindAgents(ctx context.Context, config *rest.Config, client rest.Interface, q Query) (*Agents, error) {
	byNode, err := findAgents(ctx, client, q)
	return &Agents{tunnel{config, client}, q.Timeout, byNode}, err
}

// ErrNoRight marks the error of a caller who may ask no agent.
var ErrNoRight = errors.New("asking the agents takes the right to port-forward to their pods")

// Ask tries each of a node's agents: there are two during an upgrade.
func (a *Agents) Ask(ctx context.Context, node string, route Route) (*Report, error) {
	var best answer
	for _, agent := range a.byNode[node] {
		report, err := a.tunnel.ask(ctx, agent, route, a.timeout)
		switch {
		case err == nil && report.NotReady == "":
			return report, nil
		case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
			return nil, fmt.Errorf("%w: %w", ErrNoRight, err)
		case best.report == nil && (best.err == nil || report != nil):
			best = answer{report, err} // the first report of an agent that is not ready, or else the first error
		}
	}
	if best == (answer{}) {
		return nil, errors.New("it has no agent pod")
	}
	return best.report, best.err
}

// Sample is what one agent's pod shows of its installation.
type Sample struct {
	advice.Installation
	Node        string
	Image       string
	PullSecrets []corev1.LocalObjectReference
}

// Sample goes by the newest pod that is running.
func (a *Agents) Sample() (_ Sample, found bool) {
	var newest agentPod
	for _, agents := range a.byNode {
		for _, agent := range agents {
			if agent.unusable == nil && agent.created.After(newest.created) {
				newest = agent
			}
		}
	}
	return newest.Sample, newest.name != ""
}
