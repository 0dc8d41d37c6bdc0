package heal

import (
	"context"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// An ordinary unstage may end the daemon before it unmounts, with the next pod already waiting.
const unstageTime = 5 * time.Second

// restaging is the work on one staged volume. It lasts until the volume is unstaged or repaired.
type restaging struct {
	staging fault.Staging
	// harmed is set once the fault is known to be more than a volume's ordinary end.
	harmed bool
	// begun is set if a user has gone before the volume had a hold.
	begun    bool
	held     bool      // it has had a hold
	deadline time.Time // of the hold, once the taint is on

	// These are set in each pass.
	users   []*patient
	verdict policy.Verdict
}

func (r *restaging) holding() bool { return !r.deadline.IsZero() }

// planRestagings overrules the verdicts on the users of broken staged volumes.
func (h *Healer) planRestagings(all patients) {
	current := map[fault.Volume]*restaging{}
	for _, staging := range h.snapshot.Stagings {
		if h.cfg.DriverSettings[staging.Volume.Driver].NoHold {
			continue
		}
		r := h.restagings[staging.Volume]
		if r == nil || !r.staging.StagedAt.Equal(staging.StagedAt) {
			r = &restaging{}
		}
		r.staging, r.users, r.verdict = staging, nil, policy.Verdict{Action: policy.Ignore}
		if r.holding() && !h.now.Before(r.deadline) {
			r.deadline = time.Time{}
		}
		current[staging.Volume] = r
	}
	h.restagings = current
	if len(current) == 0 {
		return
	}
	h.noteHarm(all)
	incomplete := h.findUsers(all)
	for _, r := range current {
		h.judge(r, incomplete)
	}
	spreadObstacles(current)
	for _, r := range current {
		if r.verdict.Action != policy.Delete || h.cfg.DryRun {
			r.deadline = time.Time{}
		}
		for _, p := range r.users {
			if r.verdict.Action != policy.Delete && p.verdict.Action == policy.Delete {
				p.verdict = r.verdict
			}
		}
	}
}

func (h *Healer) noteHarm(all patients) {
	taint := h.Holder.Status()
	for _, p := range all {
		for _, a := range p.Ailments {
			r := h.restagings[a.Volume]
			if r == nil || !a.Dead() || p.Pod.Finished {
				continue
			}
			if p.Pod.Terminating() {
				// It went for another of its volumes, or in an earlier agent's hold.
				r.begun = r.begun || !r.held && (h.removed(p.Pod) || taint.Inherited && r.staging.Bare)
				r.harmed = r.harmed || r.begun
			} else {
				r.harmed = r.harmed || p.verdict.Reason != policy.MayFinish
			}
		}
	}
	for _, r := range h.restagings {
		if !r.harmed && !r.staging.Bare {
			r.harmed = h.seenSince(r.staging.Connection.Noticed.Add(unstageTime))
		}
	}
}

// findUsers lists each harmed volume's users. A pod that has no mount yet is
// known only by its claims; while one is being looked up, the result is a verdict to go by.
func (h *Healer) findUsers(all patients) (incomplete *policy.Verdict) {
	wanted := false
	for _, r := range h.restagings {
		wanted = wanted || r.harmed && h.cfg.Restage && h.cfg.Drivers.Passes(r.staging.Volume.Driver)
	}
	everyone := slices.DeleteFunc(h.Pods.All(), func(pod *policy.Pod) bool { return pod.Finished })
	slices.SortFunc(everyone, func(a, b *policy.Pod) int { return strings.Compare(a.UID, b.UID) })
	for _, pod := range everyone {
		if p := all[pod.Key]; p != nil {
			for _, a := range p.Ailments {
				h.restagings[a.Volume].enlist(p)
			}
		}
	}
	if !wanted {
		return nil
	}
	// Pending pods come first. A running pod whose own mount works has to go only for the sake of another.
	for _, pending := range []bool{true, false} {
		for _, pod := range everyone {
			for _, volume := range pod.Volumes {
				if volume.Claim == "" || pod.Pending != pending {
					continue
				}
				l := h.source(pod, volume)
				if !l.known {
					incomplete = new(unanswered(l.err))
				}
				if r := h.restagings[l.value.Volume]; r != nil && r.harmed && (pending || len(r.users) > 0) && !slices.Contains(r.users, all[pod.Key]) {
					p := all.add(pod, policy.Ailment{Source: l.value, Connection: r.staging.Connection, Staged: true})
					h.decide(p)
					r.enlist(p)
				}
			}
		}
	}
	return incomplete
}

func (r *restaging) enlist(p *patient) {
	if r == nil || slices.Contains(p.restagings, r) {
		return
	}
	r.users, p.restagings = append(r.users, p), append(p.restagings, r)
}

func (h *Healer) judge(r *restaging, incomplete *policy.Verdict) {
	volume := policy.Volume{Staging: r.staging, Holding: r.holding(), Begun: r.begun, Budget: h.Holder.Budget()}
	toDelete := false
	for _, p := range r.users {
		if r.holding() {
			h.hurry(p, r)
		}
		mounted := slices.ContainsFunc(p.Ailments, func(a policy.Ailment) bool { return a.Volume == r.staging.Volume && !a.Staged })
		volume.Users = append(volume.Users, policy.User{Pod: p.Pod, Verdict: p.verdict, Mounted: mounted})
		toDelete = toDelete || !p.Pod.Terminating()
	}
	if !r.harmed || !toDelete && !r.holding() && (!r.begun || len(r.users) == 0) {
		r.verdict = policy.Verdict{Action: policy.Wait, Reason: policy.Restaging}
		return
	}
	r.verdict = policy.Restage(volume, h.cfg, h.now)
	if r.verdict.Action == policy.Delete && !r.holding() {
		r.verdict = h.mayHold(r, incomplete)
	}
	if r.verdict.Action != policy.Delete {
		h.wakeAt(r.verdict.Until)
	}
}

// hurry lets a pod go that landed on the bare directory during the hold, before it writes there.
func (h *Healer) hurry(p *patient, r *restaging) {
	onBare := func(a policy.Ailment) bool { return a.Connection == nil && a.Volume == r.staging.Volume }
	if i := slices.IndexFunc(p.Ailments, onBare); i >= 0 {
		p.Ailments = slices.Clone(p.Ailments)
		p.Ailments[i].Connection = r.staging.Connection
		h.decide(p)
	}
}

// mayHold adds what the policy cannot know to its verdict that a hold should begin.
func (h *Healer) mayHold(r *restaging, incomplete *policy.Verdict) policy.Verdict {
	if incomplete != nil {
		return *incomplete
	}
	if verdict, open := h.breaker.open(r.attempt(), h.now); open {
		return verdict
	}
	if h.cfg.Method != config.Evict || h.cfg.DryRun {
		return r.verdict
	}
	// A hold in which a disruption budget lets nothing go would be for nothing.
	for _, p := range r.users {
		if p.Pod.Terminating() {
			continue
		}
		pod := p.Pod
		trial := h.evictable.get(h, pod.UID, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, removal{pod: pod, evict: true, trial: true}.send(ctx, h.Client)
		})
		if budgetRefused(trial.err) {
			return policy.Verdict{Action: policy.Spare, Reason: policy.EvictionRefused, Detail: "pod " + pod.String() + ": " + quote(trial.err)}
		}
		if !trial.known && !apierrors.IsNotFound(trial.err) {
			return unanswered(trial.err)
		}
	}
	return r.verdict
}

func (r *restaging) attempt() attempt {
	s := r.staging
	return attempt{key: "volume " + s.Volume.Driver + " " + s.Volume.Handle, born: s.StagedAt, died: s.Connection.Noticed, ownRound: true}
}

// spreadObstacles stops a hold from beginning if a user also has another volume that cannot be restaged yet.
func spreadObstacles(all map[fault.Volume]*restaging) {
	for spread := true; spread; {
		spread = false
		for _, r := range all {
			for _, p := range r.users {
				for _, other := range p.restagings {
					if r.verdict.Action == policy.Delete && !r.holding() && other.verdict.Action != policy.Delete && !p.Pod.Terminating() {
						r.verdict, spread = other.verdict, true
					}
				}
			}
		}
	}
}
