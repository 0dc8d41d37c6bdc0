package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
	"github.com/fusewatch/fusewatch/pkg/internal/witness"
)

// round is one that is under way.
type round struct {
	Round
	*drill
	set   object
	first testimony // before the death
	died  time.Time // by the node's clock, as all of its times are
}

var introductions = map[Kind]string{
	Replace: "Starting a pod that has nothing to lose.",
	Repair:  "Starting a pod that may not be replaced.",
}

// runRound fails if it has shown nothing about healing.
func (d *drill) runRound(ctx context.Context, kind Kind) (_ Round, err error) {
	r := &round{Round: Round{Kind: kind}, drill: d}
	// The last round's pod would share the connection.
	for _, o := range slices.Clone(d.created) {
		if o.resource == "replicasets" {
			if err := d.remove(ctx, o); err != nil {
				return r.Round, fmt.Errorf("remove %v: %w", o, err)
			}
		}
	}
	d.observer.Note(introductions[kind])
	if r.set, err = d.startPod(ctx, kind); err != nil {
		return r.Round, err
	}
	if r.first, err = d.awaitWorking(ctx, r.set); err != nil {
		return r.Round, err
	}
	d.Node = r.first.pod.Spec.NodeName
	if err := d.pin(ctx, r.set); err != nil {
		return r.Round, fmt.Errorf("keep the drill on node %s: %w", d.Node, err)
	}
	if err := r.endConnection(ctx); err != nil {
		return r.Round, err
	}
	return r.Round, r.follow(ctx)
}

func (r *round) ask(ctx context.Context, route status.Route) (*status.Report, error) {
	report, err := r.agents.Ask(ctx, r.Node, route.With("pod", string(r.first.pod.UID)))
	if err != nil {
		return nil, fmt.Errorf("node %s: %w", r.Node, err)
	}
	return report, nil
}

func (r *round) endConnection(ctx context.Context) error {
	report, err := r.ask(ctx, status.BeginDrill)
	if err != nil {
		return err
	}
	r.died = report.ConnectionEnded
	r.add(journal.Step{Time: r.died, What: fmt.Sprintf("the agent on node %s ends the connection of pod %s", r.Node, r.first.pod.Name)})
	return nil
}

// add tells of the steps that are new, in the order of their times.
func (r *round) add(steps ...journal.Step) {
	slices.SortStableFunc(steps, func(a, b journal.Step) int { return a.Time.Compare(b.Time) })
	for _, next := range steps {
		if !slices.ContainsFunc(r.Steps, func(told Step) bool { return told.What == next.What }) {
			step := Step{Seconds: r.since(next.Time), What: next.What, Reason: policy.Reason(next.Reason)}
			r.Steps = append(r.Steps, step)
			r.observer.Step(step)
		}
	}
}

func (r *round) since(t time.Time) float64 { return t.Sub(r.died).Round(time.Millisecond).Seconds() }

// follow believes the pod that the volume works, and the agent on how that came about.
func (r *round) follow(ctx context.Context) error {
	var now testimony
	var finding status.Pod
	err := r.poll(ctx, func(ctx context.Context) (done bool, err error) {
		// The pod is heard first, so that the agent's answer has all that has led to a proof.
		if now, err = r.hear(ctx, r.set); err != nil {
			return false, err
		}
		answer, err := r.ask(ctx, status.FollowDrill)
		if err != nil {
			return false, err
		}
		outcome := r.take(answer, now)
		if i := slices.IndexFunc(answer.Pods, func(p status.Pod) bool { return p.UID == string(now.pod.UID) || p.UID == string(r.first.pod.UID) }); i >= 0 {
			finding = answer.Pods[i]
		} else {
			finding = status.Pod{}
		}
		// A daemon that keeps dying is tried again, and so needs no person yet.
		givenUp := finding.NeedsPerson && finding.Reason != policy.BackingOff
		return r.Healed && outcome != "" || givenUp, nil
	})
	switch {
	case err != nil && !errors.Is(err, errTimeout):
		return err
	case finding.NeedsPerson:
		if r.Problem = fmt.Sprintf("%s [%s]", finding.Explanation, finding.Reason); finding.Reason == policy.RepairOnly && finding.Unrepaired != "" {
			r.Problem = "it is not repaired in place: " + finding.Unrepaired
		}
		// The drill's own pod is about to go, and so is its mount.
		r.NextSteps = slices.DeleteFunc(finding.NextSteps, func(step advice.Step) bool { return step.OnNode != "" || strings.Contains(step.Command, finding.Name) })
	case r.Healed && r.Remedy == "" && now.pod.UID != r.first.pod.UID:
		r.Healed, r.Problem = false, "the pod was replaced, but not by the agent"
	case !r.Healed:
		r.Problem = "no pod has a working mount: " + err.Error() + r.whyNotWorking(ctx, now)
	}
	return nil
}

// take returns the agent's outcome for the first pod.
func (r *round) take(answer *status.Report, now testimony) (outcome report.Outcome) {
	var steps []journal.Step
	for _, incident := range answer.Incidents {
		for _, pod := range incident.Pods {
			r.result.Driver, steps = incident.Driver, append(steps, pod.Steps...)
			if string(pod.Key) == string(r.first.pod.UID) {
				r.Remedy, outcome = policy.Remedy(pod.Remedy), report.Outcome(pod.Outcome)
			}
		}
	}
	if i := slices.IndexFunc(now.proofs, func(proof witness.Line) bool { return proof.Time.After(r.died) }); i >= 0 {
		proof, who := now.proofs[i], "its replacement"
		if now.pod.UID == r.first.pod.UID {
			who = "the same pod"
		}
		r.Healed, r.Seconds = true, r.since(proof.Time)
		steps = append(steps, journal.Step{Time: proof.Time, What: who + " writes and reads through a new connection"})
		if proof.Earlier <= r.first.proofs[len(r.first.proofs)-1].Earlier {
			r.Problem = cmp.Or(r.Problem, "the new mount lacks a file that was written, synced and closed before the death")
		}
	}
	r.add(steps...)
	return outcome
}
