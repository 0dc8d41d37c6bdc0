package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// repairBy returns when the wait for a driver's own repair ends.
func (p *planner) repairBy(pod *Pod, f fault.Fault) time.Time {
	if f.Kept.By != "" && !p.goesWithPeers[pod.Key] {
		return f.Kept.Since.Add(holderPatience) // the repair is over, and only the process can help
	}
	wait := p.Config.DriverSettings.Of(f.Volume.Driver).Wait
	progress := p.Repairs[pod.Key]
	// A plug that a failed remount has left stands for the dead mount, which the driver may still repair.
	neverHadMount := f.Plug && progress.Failed != Remount
	remounted := Latest(progress.LastRemount, p.StagedAgain[f.Volume]).After(f.Noticed)
	if !p.driverWouldRepair(pod, f) || neverHadMount || remounted || p.goesWithPeers[pod.Key] || p.isForgotten(f.Volume) {
		return f.Noticed
	}
	// Each step that the driver is seen to take earns it time for the next, up to a second wait.
	extended := f.Mended.Add(min(wait, repairStepTime))
	return Latest(f.Noticed.Add(wait), Earliest(extended, f.Noticed.Add(2*wait)))
}

// driverWouldRepair reports whether a fault's driver makes repairs of its own that can get to a pod.
func (p *planner) driverWouldRepair(pod *Pod, f fault.Fault) bool {
	return p.Config.DriverSettings.Of(f.Volume.Driver).Wait > 0 && !p.beyondRepair(pod, f)
}

// onlyDriverHeals reports whether a volume has a user that the agent may neither repair nor replace.
func (p *planner) onlyDriverHeals(v *StagedVolume) bool {
	return v != nil && slices.ContainsFunc(v.Users, func(pod *Pod) bool {
		cannotBeSwapped := slices.ContainsFunc(pod.Volumes, PodVolume.hidesAMount)
		return !pod.Terminating() && (Untouchable(pod, p.Config) || cannotBeSwapped && p.eligible(&Case{Pod: pod}).Action == Spare)
	})
}

// isForgotten reports whether a plugin that repairs only what it remembers has started since a volume was staged.
func (p *planner) isForgotten(volume fault.Volume) bool {
	staged := p.Snapshot.Stagings[volume].ID.Born
	return p.Config.DriverSettings.Of(volume.Driver).Forgets && staged != 0 && p.Snapshot.Drivers[volume.Driver].Started.After(time.Unix(0, staged))
}

// driverMayRepair reports whether the wait for a driver's own repair still lasts, and until when.
// The wait ends only once the mounts have been looked at after that time.
func (p *planner) driverMayRepair(pod *Pod, f fault.Fault) (until time.Time, may bool) {
	until = p.repairBy(pod, f)
	return until, until.After(f.Noticed) && p.Snapshot.Surveyed.Before(until)
}

// beyondRepair reports whether a driver's repair cannot get to one of a pod's containers. In doubt, it can.
func (p *planner) beyondRepair(pod *Pod, f fault.Fault) bool {
	if p.Sandboxed(pod) && p.awaitStatus(f).Action != Wait {
		return true
	}
	// A repair that is seen to go on top does not show this: the driver may enter the containers next.
	onTop := p.Config.DriverSettings.Of(f.Volume.Driver).Reach == profile.Propagated
	if !onTop || pod.Pending || f.Where == fault.AtStaging {
		return false
	}
	cutOff := func(mount VolumeMount) bool { return mount.Propagation == NoPropagation && !mount.DuringInit }
	return slices.ContainsFunc(p.volumeNamed(pod, f.Name).Mounts, cutOff)
}

// peers are the users of a dead connection that is repaired by mounting on top. When one of
// them is unpublished, the kernel takes that mount off all, and the driver does not put it back.
type peers map[fault.PodUID]*Case

func (all peers) overlap(others peers) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(all)), func(key fault.PodUID) bool { return others[key] != nil })
}

func (p *planner) findPeers() (found []peers) {
	byConnection := map[uint64]peers{}
	add := func(id uint64, c *Case) {
		if byConnection[id] == nil {
			byConnection[id] = peers{}
		}
		byConnection[id][c.Pod.Key] = c
	}
	for _, overlay := range p.Snapshot.Overlays {
		for _, use := range overlay.Uses {
			if pod := p.Pods.Get(use.Pod); pod != nil {
				add(overlay.ID, cmp.Or(p.plan.Cases[pod.Key], &Case{Pod: pod, Faults: p.overlaidFaults(pod)}))
			}
		}
	}
	for _, c := range p.plan.Cases {
		for _, f := range c.Faults {
			driver := p.Config.DriverSettings.Of(f.Volume.Driver)
			if Curable(f) && (driver.Wait > 0 && driver.Reach == profile.Propagated || byConnection[f.ID] != nil) {
				add(f.ID, c)
			}
		}
	}
	for _, group := range connect(slices.Collect(maps.Values(byConnection)), peers.overlap) {
		joined := peers{}
		for _, some := range group {
			maps.Copy(joined, some)
		}
		if len(joined) > 1 {
			found = append(found, joined)
		}
	}
	return found
}

// judgePeers makes one decision for all. It returns the pods that are to be deleted together.
func (p *planner) judgePeers(all peers) (together []*Case) {
	cases := slices.SortedFunc(maps.Values(all), byPodName)
	// A user of a staged volume may yet be held up with its restage.
	going := func(c *Case) bool {
		return c.Verdict.Action == Delete && len(c.Stagings) == 0 || c.Pod.Terminating() && p.removed(c.Pod.Key)
	}
	if !slices.ContainsFunc(cases, going) {
		p.keepRepairedWaiting(cases)
		return nil
	}
	var obstacle Verdict
	for _, c := range cases {
		verdict := p.asPeer(c)
		switch {
		case verdict.Action == Delete:
			together = append(together, c)
		case verdict.Action == Wait && !obstacle.NeedsPerson(), verdict.Reason == SharedRepair:
			obstacle = verdict
		}
	}
	for _, c := range together {
		switch {
		case obstacle.Action == "":
			c.Faults = p.faultsAsPeer(c)
			c.Verdict, p.plan.Cases[c.Pod.Key] = Verdict{Action: Delete, Reason: MountDead}, c
		case c.Verdict.Action == Delete:
			c.Verdict = obstacle
		}
	}
	if obstacle.Action != "" {
		p.keepRepairedWaiting(cases)
		return nil
	}
	return together
}

// asPeer says what a pod means for the deletion of its peers: it goes along, holds them up, or does not matter.
func (p *planner) asPeer(c *Case) Verdict {
	pod := c.Pod
	if pod.Terminating() || pod.Finished || len(c.Stagings) > 0 && c.Verdict.Action == Delete {
		return Verdict{Action: Ignore}
	}
	judged := &Case{Pod: pod, Faults: p.faultsAsPeer(c)}
	p.goesWithPeers[pod.Key] = true
	verdict := p.decide(judged)
	delete(p.goesWithPeers, pod.Key)
	c.Job = judged.Job
	isRepaired := len(p.overlaidFaults(pod)) > 0
	awaited := slices.IndexFunc(c.Faults, func(f fault.Fault) bool {
		_, may := p.driverMayRepair(pod, f)
		return may && Curable(f)
	})
	staysAnyway := (isRepaired || awaited >= 0) && p.Config.Repair != config.RepairNever && prefersRepair(judged)
	if verdict.Action != Spare && !staysAnyway && !p.usesBrokenStaging(pod) {
		return verdict
	}
	detail := fmt.Sprintf("pod %s is not to be replaced", pod)
	if isRepaired {
		return Verdict{Action: Spare, Reason: SharedRepair, Detail: detail}
	}
	if awaited >= 0 {
		return Verdict{Action: Wait, Reason: DriverRepair, Detail: detail, Until: p.repairBy(pod, c.Faults[awaited])}
	}
	return Verdict{Action: Ignore} // it has no repair to lose
}

func (p *planner) usesBrokenStaging(pod *Pod) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(p.plan.StagedVolumes)), func(r *StagedVolume) bool { return r.hasUser(pod) })
}

// overlaidFaults returns the dead mounts that a pod has beneath working ones.
func (p *planner) overlaidFaults(pod *Pod) (faults []fault.Fault) {
	for _, overlay := range p.Snapshot.Overlays {
		i := slices.IndexFunc(overlay.Uses, func(use fault.Use) bool { return use.Pod == pod.Key })
		if i >= 0 && !p.hasFaultOn(pod, overlay.ID) {
			faults = append(faults, fault.Fault{Use: overlay.Uses[i], Condition: overlay.Condition, Where: fault.Overlaid, Supply: fault.Fresh})
		}
	}
	return faults
}

// faultsAsPeer returns the faults that a pod would have once a peer has gone.
func (p *planner) faultsAsPeer(c *Case) []fault.Fault {
	own := slices.DeleteFunc(slices.Clone(c.Faults), func(f fault.Fault) bool { return f.Where == fault.Overlaid })
	return append(p.overlaidFaults(c.Pod), own...)
}

func (p *planner) hasFaultOn(pod *Pod, connection uint64) bool {
	c := p.plan.Cases[pod.Key]
	return c != nil && slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return f.ID == connection && f.Where != fault.Overlaid })
}

// keepRepairedWaiting puts off telling a pod that it is repaired, while a peer on the same connection may yet be deleted.
func (p *planner) keepRepairedWaiting(cases []*Case) {
	for _, c := range cases {
		if p.plan.Cases[c.Pod.Key] != nil || c.Pod.Terminating() || c.Pod.Finished {
			continue
		}
		undecided := func(peer *Case) bool { return peer.Verdict.Action == Wait && p.hasFaultOn(peer.Pod, c.Faults[0].ID) }
		if i := slices.IndexFunc(cases, undecided); i >= 0 {
			c.Verdict, p.plan.Cases[c.Pod.Key] = Verdict{Action: Wait, Reason: DriverRepair, Until: cases[i].Verdict.Until}, c
		}
	}
}
