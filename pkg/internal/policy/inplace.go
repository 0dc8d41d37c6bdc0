package policy

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// RepairProgress is what the agent remembers of a pod's repair.
type RepairProgress struct {
	// Running counts the jobs that are under way for the pod, or whose result is not in the snapshot yet.
	Running int
	// Failed is the step that has last failed, and Why says how. The other remedies have their turn until RetryAt.
	Failed  WorkKind
	Why     string
	RetryAt time.Time
	// Ungranted is the Secret for lack of which it has.
	Ungranted fault.Secret
	// BackOffUntil holds up the next remount, after several deaths in a row.
	BackOffUntil time.Time
	// HeldUp is set once Case.HeldUp has been. A repair does not give way to a deletion that is merely not being tried.
	HeldUp bool
	// Worked is when a job last worked.
	Worked time.Time
	// Restarted is when a container was last stopped. RestartIsFutile is set once it is known that doing so cannot help.
	Restarted       time.Time
	RestartIsFutile bool
	// Failures counts those of this incident. TryingSince is when steps began to fail in a way that may pass.
	Failures    int
	TryingSince time.Time
	// Remounts counts those whose daemon has not lasted, the last of which ended at LastRemount.
	Remounts    int
	LastRemount time.Time
}

// AfterIncident keeps only what backs off the next remount.
func (r RepairProgress) AfterIncident() RepairProgress {
	return RepairProgress{Running: r.Running, BackOffUntil: r.BackOffUntil, Remounts: r.Remounts, LastRemount: r.LastRemount}
}

// Repair is the particulars of a Remount or a Reattach.
type Repair struct {
	// Volume has a host mount's mount point for its handle.
	Volume fault.Volume
	Stages bool // the staging mount has to be made again
	Users  []RepairUser
}

// RepairUser is a pod that a repair is for.
type RepairUser struct {
	*Case
	// Broken has the dead mounts that are to be repaired.
	Broken []fault.Fault
	// Name is that of the volume to remount.
	Name string
	// Replaced is set if the pod needs only the staging mount, and is then replaced.
	Replaced bool
	// Reattach has no swaps while another of the pod's volumes awaits a remount, since one connection can serve both.
	Reattach fault.Reattach
}

// Pods returns those that the repair is for.
func (r *Repair) Pods() (all []*Pod) {
	for _, user := range r.Users {
		all = append(all, user.Pod)
	}
	return all
}

// Has reports whether the repair is for a pod.
func (r *Repair) Has(pod fault.PodUID) bool {
	return slices.ContainsFunc(r.Users, func(user RepairUser) bool { return user.Pod.Key == pod })
}

func (r *Repair) cases() (all []*Case) {
	for _, user := range r.Users {
		all = append(all, user.Case)
	}
	return all
}

// wish is how much of a repair a pod should get.
type wish int

const (
	noRepair wish = iota
	stagingOnly
	wholeRepair
)

// planRepairs takes the pods that are to be repaired in place out of the other remedies' work.
func (p *planner) planRepairs() {
	taken, staged := map[fault.PodUID]bool{}, map[fault.Volume]bool{}
	maps.Copy(staged, p.Remounting)
	type job struct {
		kind   WorkKind
		volume fault.Volume
	}
	jobs := map[job]*Repair{}
	var work []Work
	for _, c := range slices.SortedFunc(maps.Values(p.plan.Cases), byPodName) {
		next := p.nextStep(c)
		c.Unrepaired, c.Ungranted = next.refusal, next.ungranted
		for _, w := range next.work {
			if key := (job{w.Kind, w.Repair.Volume}); jobs[key] == nil {
				jobs[key], work = w.Repair, append(work, w)
			} else {
				jobs[key].Users = append(jobs[key].Users, w.Repair.Users...)
			}
		}
		if next.verdict.Action == "" {
			continue
		}
		c.Verdict, taken[c.Pod.Key] = next.verdict, true
		for _, s := range c.Stagings {
			staged[s.Volume] = true
		}
	}
	p.putOffReplacing(taken, staged)
	p.plan.Work = append(p.plan.Work, work...)
}

// putOffReplacing is for the pods that would be deleted together with one that is being repaired.
// Once a staging mount is live again, its other users can be replaced with no hold.
func (p *planner) putOffReplacing(taken map[fault.PodUID]bool, staged map[fault.Volume]bool) {
	wait := Verdict{Action: Wait, Reason: Repairing}
	isTaken := func(c *Case) bool { return taken[c.Pod.Key] }
	isStaged := func(v *StagedVolume) bool { return staged[v.Volume] }
	p.plan.Work = slices.DeleteFunc(p.plan.Work, func(w Work) bool {
		if !slices.ContainsFunc(w.Cases, isTaken) && !slices.ContainsFunc(w.Volumes, isStaged) {
			return false
		}
		for _, v := range w.Volumes {
			v.Verdict = wait
		}
		for _, c := range w.Cases {
			if !isTaken(c) {
				c.Verdict = wait
			}
		}
		return true
	})
	for _, c := range p.plan.Cases {
		if c.Verdict.Reason == UserInTheWay && !isTaken(c) && slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return staged[f.Volume] }) {
			c.Verdict = wait
		}
	}
}

// wishFor is given the verdict that a pod would have without repair.
func (p *planner) wishFor(c *Case) wish {
	held := func(s fault.Staging) bool { return p.Progress[s.Volume].Stage == Holding }
	tainting := func(s fault.Staging) bool { return p.Progress[s.Volume].Deadline.After(p.Now) }
	switch {
	case Untouchable(c.Pod, p.Config), c.Pod.Terminating(), c.Pod.Finished, slices.ContainsFunc(c.Stagings, held):
		return noRepair
	case slices.ContainsFunc(c.Stagings, tainting) && c.Verdict.Action != Spare:
		return noRepair // the taint may be on already, and would have been for nothing
	case c.HeldUp, p.Repairs[c.Pod.Key].HeldUp:
		return wholeRepair
	case p.removed(c.Pod.Key) && c.Verdict.Action != Spare: // a deletion that has failed is not sent again to a spared pod
		return noRepair
	case p.Config.Repair == config.RepairFirst, c.Verdict.Reason == HostPathNotListed, c.Verdict.Reason == SharedRepair:
		return wholeRepair
	case p.Config.Repair == config.RepairNever && c.Verdict.Action != Spare:
		return noRepair // only a spared pod's Event mentions repair, and asking further could cost a look-up
	case slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return p.driverWouldRepair(c.Pod, f) }):
		return wholeRepair // the pod stays, as it would have, and no known driver begins as soon
	case p.eligible(c).Action == Spare, c.Verdict.Reason == DriverMountDead && c.Verdict.Action == Spare, prefersRepair(c):
		return wholeRepair
	case c.Verdict.Reason == UserInTheWay, c.Verdict.Reason == ClearingOff, c.Verdict.Reason == RestagingOff:
		return stagingOnly
	default:
		return noRepair
	}
}

// prefersRepair is for pods that could be replaced, and would lose by that. A StatefulSet's pod may be a notebook, and has no stand-in until it has gone.
// A sidecar's pod has just started its daemon again. A new pod would get a folder without the host's mount in it.
func prefersRepair(c *Case) bool {
	losesByIt := func(f fault.Fault) bool {
		return f.InEmptyDir() || f.Kind == fault.HostPath && f.Nested && f.State.Lost() && f.Supply != fault.Fresh
	}
	return c.Pod.Annotation != AnnotationDelete && (c.Pod.Owner.Kind == "StatefulSet" || slices.ContainsFunc(c.Faults, losesByIt))
}
