// Package drill proves healing on a user's own driver. It runs on the user's machine and with their rights: it starts
// pods of its own, has the node's agent end their connection, and follows what the agent then does.
package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	requestTimeout = 15 * time.Second
	pollPause      = 500 * time.Millisecond
)

// Options says what to try. Either StorageClass or Claim is set.
type Options struct {
	StorageClass, Claim string
	// Each of these may be empty.
	Namespace, AgentNamespace, Node string
	Kinds                           []Kind
	// User is who the pods run as, and their fsGroup. It is zero for root.
	User int64
	// Timeout is for each wait: for a pod's start, for its healing, and for the clean-up.
	Timeout time.Duration
}

// Observer is told of the drill's progress.
type Observer interface {
	Note(text string)
	Step(Step)
	Ended(Round)
}

// drill is one run.
type drill struct {
	Options
	id       string
	client   rest.Interface
	agents   *status.Agents
	sample   status.Sample
	observer Observer
	result   *Result
	created  []object
}

// Run removes all that it has created before it returns, after ctx has ended too.
func Run(ctx context.Context, config *rest.Config, client rest.Interface, opts Options, observer Observer) *Result {
	d := &drill{Options: opts, id: rand.String(8), client: client, observer: observer, result: &Result{Rounds: []Round{}, Advice: []advice.Step{}, Left: []string{}}}
	err := d.run(ctx, config)
	if ctx.Err() != nil {
		err = errors.New("the drill was interrupted")
	}
	if err != nil {
		d.result.Error = err.Error()
	}
	d.cleanUp(context.WithoutCancel(ctx))
	d.result.Namespace, d.result.Claim, d.result.Node = d.Namespace, d.Claim, d.Node
	d.result.Passed = err == nil && len(d.result.Left) == 0 && !slices.ContainsFunc(d.result.Rounds, func(r Round) bool { return r.Problem != "" })
	d.result.advise(d.sample.Installation)
	return d.result
}

func (d *drill) run(ctx context.Context, config *rest.Config) error {
	if err := d.findAgents(ctx, config); err != nil {
		return err
	}
	d.Namespace = cmp.Or(d.Namespace, d.sample.Namespace)
	d.observer.Note(fmt.Sprintf("All that this drill creates is in namespace %s, and has the label %s=%s.", d.Namespace, policy.DrillLabel, d.id))
	if err := d.prepareClaim(ctx); err != nil {
		return err
	}
	for _, kind := range d.Kinds {
		round, err := d.runRound(ctx, kind)
		// A round that has left the volume broken may keep the next from starting. That is then no fault of the drill's.
		if last := len(d.result.Rounds) - 1; err != nil && ctx.Err() == nil && last >= 0 && !d.result.Rounds[last].Healed {
			round, err = Round{Kind: kind, Steps: []Step{}, Problem: "it could not be tried after the last: " + err.Error()}, nil
		}
		if err != nil {
			return err
		}
		d.result.Rounds = append(d.result.Rounds, round)
		d.observer.Ended(round)
	}
	return nil
}

// findAgents asks one of them, so that a missing right or a dry run shows before anything is created.
func (d *drill) findAgents(ctx context.Context, config *rest.Config) (err error) {
	if d.agents, err = status.FindAgents(ctx, config, d.client, status.Query{AgentNamespace: d.AgentNamespace, Node: d.Node, Timeout: requestTimeout}); err != nil {
		return err
	}
	var found bool
	if d.sample, found = d.agents.Sample(); !found {
		return errors.New(`no agent is running, or none on that node; "fusewatch status" says why`)
	}
	switch report, err := d.agents.Ask(ctx, d.sample.Node, status.Now); {
	case errors.Is(err, status.ErrNoRight):
		return err
	case err == nil && report.DryRun:
		return fmt.Errorf("the agents are in dry run, and so end no connection. Switching them on takes up to two minutes. To do so for drills alone, run: %s",
			d.sample.Set("config.dryRun=false,config.podSelector="+policy.DrillLabel))
	default:
		return nil
	}
}

var errTimeout = errors.New("the time is up")

// poll calls look until it is done. A look that fails is tried again, and the last error is returned with errTimeout.
func (d *drill) poll(ctx context.Context, look func(context.Context) (done bool, err error)) error {
	for deadline := time.Now().Add(d.Timeout); ; wake.Sleep(ctx, pollPause) {
		looking, cancel := context.WithTimeout(ctx, requestTimeout)
		done, err := look(looking)
		cancel()
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case done:
			return err
		case time.Now().Before(deadline):
		case err != nil:
			return fmt.Errorf("%w after %v: %w", errTimeout, d.Timeout, err)
		default:
			return fmt.Errorf("%w after %v", errTimeout, d.Timeout)
		}
	}
}
