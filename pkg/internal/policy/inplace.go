package policy

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// RepairStage is what a pod's last step of a repair in place has come to.
type RepairStage int

// The stages of a repair.
const (
	Unrepaired   RepairStage = iota // there has been none since the last that was verified
	Remounted                       // the host has a live mount, and the containers have not been looked at
	Lingering                       // the containers have it too, but a process keeps the dead one
	RepairFailed                    // the other remedies have their turn
)

// RepairProgress is what the agent remembers of a pod's repair.
type RepairProgress struct {
	Stage RepairStage
	Since time.Time
	// Running is the step that is under way, or whose result is not in the snapshot yet.
	Running WorkKind
	// Faults are those that the last reattach was for. The mount tables may no longer show them.
	Faults []fault.Fault
	// Unverified are dead mounts that a process may have, whatever the tables show. They call for a reattach, and never for a deletion.
	Unverified []fault.Fault
	// Failed is the step that has failed. Why says how, or names the processes that linger.
	Failed WorkKind
	Why    string
	// RetryAt is when to try that step again, or to look for those processes again.
	RetryAt time.Time
	// Looked is when the last reattach began that has ended.
	Looked time.Time
	// BackOffUntil holds up the next remount, after several deaths in a row.
	BackOffUntil time.Time
	// HeldUp is set if the gate or the API server has refused the pod's deletion.
	HeldUp bool
}

// Repair is the particulars of a Remount or a Reattach.
type Repair struct {
	Users []RepairUser // a reattach has one

	Reattach fault.Reattach

	Volume fault.Volume
	Stages bool // the staging mount has to be made again
	Taints bool // and the node is held meanwhile
	// AwaitedBy is as in fault.Remount.
	AwaitedBy string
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
}

// wish is how much of a repair a pod should get.
type wish int

const (
	noRepair wish = iota
	stagingOnly
	wholeRepair
)

// addLingering keeps a pod broken for as long as a process of its has a dead mount that no table shows.
func (p *planner) addLingering() {
	for key, progress := range p.Repairs {
		pod := p.Pods.Get(key)
		if pod == nil || progress.Stage != Lingering || p.Config.Repair == config.RepairNever {
			continue
		}
		for _, f := range progress.Faults {
			if f.Kind == fault.HostPath {
				p.findHostSupply(pod, &f)
			}
			p.addFault(pod, f)
		}
	}
}

// planRepairs takes the pods that are to be repaired in place out of the other remedies' work.
func (p *planner) planRepairs() {
	taken, staged := map[fault.PodUID]bool{}, maps.Clone(p.Remounting)
	if staged == nil {
		staged = map[fault.Volume]bool{}
	}
	remounts := map[fault.Volume]*Repair{}
	var work []Work
	for _, c := range p.repairCandidates() {
		next := p.nextStep(c)
		c.Unrepaired = next.refusal
		if next.reattach != nil {
			work = append(work, Work{Kind: Reattach, Repair: next.reattach})
		}
		for _, r := range next.remounts {
			if remounts[r.Volume] == nil {
				if r.Stages {
					r.AwaitedBy = p.awaitedBy(r.Volume)
				}
				remounts[r.Volume], work = r, append(work, Work{Kind: Remount, Repair: r})
			} else {
				remounts[r.Volume].Users = append(remounts[r.Volume].Users, r.Users...)
			}
		}
		if next.verdict.Action == "" {
			continue
		}
		c.Verdict = next.verdict
		p.plan.Cases[c.Pod.Key] = c
		taken[c.Pod.Key] = true
		for _, s := range c.Stagings {
			staged[s.Volume] = true
		}
	}
	p.putOffReplacing(taken, staged)
	p.plan.Work = append(p.plan.Work, work...)
}

// repairCandidates adds the pods whose repair is yet to be verified, though they may look well.
func (p *planner) repairCandidates() []*Case {
	all := slices.Collect(maps.Values(p.plan.Cases))
	for key, progress := range p.Repairs {
		if pod := p.Pods.Get(key); pod != nil && len(progress.Unverified) > 0 && p.plan.Cases[key] == nil {
			all = append(all, &Case{Pod: pod, Faults: progress.Unverified})
		}
	}
	slices.SortFunc(all, byPodName)
	return all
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
		// In the middle of a remount, a pod may have a sealed directory for a moment.
		passing := c.Verdict.Reason == UserInTheWay || c.Verdict.Reason == PlainDirectory && p.Remounting[c.Faults[0].Volume]
		if passing && !isTaken(c) && slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return staged[f.Volume] }) {
			c.Verdict = wait
		}
	}
}

// wishFor is given the verdict that a pod would have without repair.
func (p *planner) wishFor(c *Case) wish {
	progress := p.Repairs[c.Pod.Key]
	_, isUntouchable := untouchable(c.Pod, p.Config)
	held := func(s fault.Staging) bool {
		return p.Progress[s.Volume].Stage == Holding || p.Progress[s.Volume].Stage == Tainting
	}
	switch {
	case isUntouchable, c.Pod.Terminating(), c.Pod.Finished, slices.ContainsFunc(c.Stagings, held):
		return noRepair
	case progress.HeldUp, len(progress.Unverified) > 0, progress.Stage == Lingering:
		return wholeRepair
	case p.Removed(c.Pod.Key) && c.Verdict.Action != Spare: // a deletion that has failed is not sent again to a spared pod
		return noRepair
	case p.Config.Repair == config.RepairFirst, c.Verdict.Reason == HostPathNotListed, c.Verdict.Reason == SharedRepair:
		return wholeRepair
	case p.Config.Repair == config.RepairNever && c.Verdict.Action != Spare:
		return noRepair // only a spared pod's Event mentions repair, and asking further could cost a look-up
	case p.eligible(c).Action == Spare:
		return wholeRepair
	case c.Verdict.Reason == UserInTheWay, c.Verdict.Reason == ClearingOff, c.Verdict.Reason == RestagingOff:
		return stagingOnly
	default:
		return noRepair
	}
}
