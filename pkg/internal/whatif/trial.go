package whatif

import (
	"context"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// trial is the healing of one death. It sends the reads and the dry runs that healing would, each once.
type trial struct {
	Node
	removals map[string]error // by workload, whose pods are alike
	remounts map[fault.Volume]bool
}

func newTrial(n Node) *trial {
	n.Claims, n.Jobs = map[policy.Claim]policy.Answer[policy.Source]{}, map[string]policy.Answer[policy.JobRule]{}
	n.Repairs, n.Contents = map[fault.PodUID]policy.RepairProgress{}, map[fault.PodUID]policy.Answer[fault.Contents]{}
	return &trial{n, map[string]error{}, map[fault.Volume]bool{}}
}

// settle plans until there is nothing more to learn.
func (t *trial) settle(ctx context.Context, makePlan func(policy.Situation) policy.Plan) map[fault.PodUID]*policy.Case {
	plan := makePlan(t.Situation)
	for ctx.Err() == nil && (t.lookUp(ctx, plan) || t.tryRepairs(ctx, plan) || t.tryRemovals(ctx, plan)) {
		plan = makePlan(t.Situation)
	}
	for _, w := range plan.Work {
		if isRemoval(w) {
			t.holdUpIfRefused(w.Cases)
		}
	}
	return plan.Cases
}

func isRemoval(w policy.Work) bool { return w.Kind == policy.Replace || w.Kind == policy.Restage }

// lastingTrouble stands for a request that would go on failing.
func lastingTrouble(err error) policy.Trouble {
	return pods.TroubleAfter(policy.Trouble{}, err, time.Now().Add(-time.Hour))
}

func answer[V any](value V, err error) policy.Answer[V] {
	return policy.Answer[V]{Value: value, Known: err == nil, Trouble: lastingTrouble(err)}
}

// lookUp, tryRepairs and tryRemovals each report whether they have learnt something that may change the plan.
func (t *trial) lookUp(ctx context.Context, plan policy.Plan) (learnt bool) {
	for claim := range plan.Claims {
		if _, asked := t.Claims[claim]; !asked {
			t.Claims[claim], learnt = answer(pods.Claim(ctx, t.Client, claim)), true
		}
	}
	for pod, search := range plan.Searches {
		if _, asked := t.Contents[pod]; !asked {
			t.Contents[pod], learnt = answer(t.Search(search), nil), true
		}
	}
	for uid, pod := range plan.Jobs {
		if _, asked := t.Jobs[uid]; !asked {
			t.Jobs[uid], learnt = answer(pods.Job(ctx, t.Client, pod)), true
		}
	}
	return learnt
}

// tryRepairs builds kubelet's requests and drops them. That finds a Secret that is not granted, and a driver that wants tokens.
func (t *trial) tryRepairs(ctx context.Context, plan policy.Plan) (learnt bool) {
	for _, w := range plan.Work {
		if w.Repair == nil || t.remounts[w.Repair.Volume] {
			continue
		}
		t.remounts[w.Repair.Volume] = true
		err := t.CannotSwap
		if err == nil && w.Kind == policy.Remount {
			_, err = pods.Requests(ctx, t.Client, t.Name, w.Repair)
		}
		for _, user := range w.Repair.Users {
			if err != nil {
				t.failRepair(user.Pod.Key, fault.FailureOf(err))
				learnt = true
			}
		}
	}
	return learnt
}

// failRepair names the reattach, whose failure keeps the plan from a remount too.
func (t *trial) failRepair(pod fault.PodUID, failure fault.Failure) {
	progress := t.Repairs[pod]
	progress.Failed, progress.Why, progress.Ungranted, progress.RetryAt = policy.Reattach, failure.Text, failure.Ungranted, t.Now.Add(time.Hour)
	t.Repairs[pod] = progress
}

func (t *trial) tryRemovals(ctx context.Context, plan policy.Plan) (learnt bool) {
	for _, w := range plan.Work {
		if !isRemoval(w) {
			continue
		}
		for _, c := range w.Cases {
			workload := c.Pod.Workload()
			if _, tried := t.removals[workload]; !tried {
				t.removals[workload] = pods.RemovalOf(c, t.Config).Try(ctx, t.Client)
			}
			if progress := t.Repairs[c.Pod.Key]; t.refusal(c) != nil && !progress.HeldUp {
				progress.HeldUp, learnt = true, true
				t.Repairs[c.Pod.Key] = progress
			}
		}
	}
	return learnt
}

// refusal is nil for a pod that has gone meanwhile.
func (t *trial) refusal(c *policy.Case) error {
	if err := t.removals[c.Pod.Workload()]; !pods.Outdated(err) {
		return err
	}
	return nil
}

// holdUpIfRefused is for pods that are deleted together or not at all.
func (t *trial) holdUpIfRefused(together []*policy.Case) {
	var obstacles []policy.Obstacle
	for _, c := range together {
		if err := t.refusal(c); err != nil {
			c.Verdict = lastingTrouble(err).Verdict(policy.LookingUp, t.Now)
			obstacles = append(obstacles, policy.Obstacle{Pod: c.Pod, Why: c.Verdict})
		}
	}
	for _, c := range together {
		c.InTheWay = obstacles
		if len(obstacles) > 0 && c.Verdict.Action == policy.Delete {
			c.Verdict = obstacles[0].Why
		}
	}
}
