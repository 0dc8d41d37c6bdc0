package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// user is a pod that wants some volumes of a group.
type user struct {
	*Case
	broken  bool    // it has a fault of its own
	waiting bool    // it is yet to start on one of the volumes
	mounted bool    // kubelet has one of the volumes mounted for it, or on record
	alone   Verdict // if it did not have to wait for the others
}

// working reports whether the pod runs on a live mount of its own.
func (u *user) working() bool { return !u.broken && !u.waiting && !u.Pod.Terminating() }

// group is volumes that must be restaged together, and their users.
type group struct {
	volumes   []*StagedVolume
	users     []*user
	holding   bool // the node is tainted for one of the volumes
	obstacles []Obstacle
}

func (p *planner) planStagedVolumes() {
	stagings := map[fault.Volume]fault.Staging{}
	for volume, progress := range p.Progress {
		if progress.Retained.Supply == fault.Retained {
			stagings[volume] = progress.Retained
		}
	}
	maps.Copy(stagings, p.Snapshot.Stagings)
	for volume, staging := range stagings {
		if !p.Config.DriverSettings.Of(volume.Driver).NoHold {
			r := &StagedVolume{Staging: staging}
			p.findUsers(r)
			p.plan.StagedVolumes[volume] = r
		}
	}
	for _, volumes := range groups(p.plan.StagedVolumes) {
		g := p.newGroup(volumes)
		verdict, needed := p.need(g)
		if needed {
			verdict = p.judge(g)
		}
		if verdict.Action == Spare && p.mayHealWithoutHold(g) {
			p.dissolve(g)
		} else {
			p.conclude(g, verdict, needed)
		}
	}
}

// mayHealWithoutHold is for a mount that a driver keeps, where no hold can begin. There is no bare
// directory for a replacement to land on, and some drivers mount again if only the daemon has died.
func (p *planner) mayHealWithoutHold(g *group) bool {
	for _, r := range g.volumes {
		mayMountAgain := p.Config.DriverSettings.Of(r.Volume.Driver).Restores == profile.RestoresDead
		if !r.DriversOwn {
			return false
		}
		if p.Config.Restage && !mayMountAgain {
			return false
		}
	}
	return !g.holding
}

// dissolve leaves each of a group's users to be judged by itself.
func (p *planner) dissolve(g *group) {
	for _, r := range g.volumes {
		delete(p.plan.StagedVolumes, r.Volume)
	}
	for _, u := range g.users {
		u.Stagings, u.Faults = nil, slices.DeleteFunc(u.Faults, func(f fault.Fault) bool { return f.Where == fault.AtStaging })
	}
}

func (p *planner) newGroup(volumes []*StagedVolume) *group {
	g := &group{volumes: volumes}
	byKey := map[fault.PodUID]*user{}
	for _, r := range volumes {
		g.holding = g.holding || p.Progress[r.Volume].Stage == Holding
		for _, pod := range r.Users {
			u := byKey[pod.Key]
			if u == nil {
				c := p.plan.Cases[pod.Key]
				u = &user{Case: cmp.Or(c, &Case{Pod: pod}), broken: c != nil}
				byKey[pod.Key], g.users = u, append(g.users, u)
			}
			u.Stagings = append(u.Stagings, r.Staging)
			u.mounted, u.waiting = u.mounted || slices.Contains(r.Pods, pod.Key), u.waiting || r.waiting(pod)
			if !slices.ContainsFunc(u.Faults, func(f fault.Fault) bool { return f.Volume == r.Volume && f.State != fault.Hung }) {
				u.Faults = append(u.Faults, p.wantOf(pod, r))
				slices.SortStableFunc(u.Faults, byRank)
			}
		}
	}
	for _, u := range g.users {
		u.alone = p.decide(u.Case)
	}
	return g
}

// wantOf is the fault of a pod that has no broken mount of a volume, but keeps that staged.
func (p *planner) wantOf(pod *Pod, r *StagedVolume) fault.Fault {
	use := fault.Use{Pod: pod.Key, Kind: fault.CSI, Name: r.Volume.Handle, Volume: r.Volume}
	for _, claim := range pod.Claims() {
		if source := p.Claims[claim].Value; source.Volume == r.Volume {
			use.Name = source.Name
		}
	}
	return fault.Fault{Use: use, Condition: r.Condition, Where: fault.AtStaging, Supply: r.Supply}
}

// need reports whether a group needs a restage, or may just be in an ordinary unstage. In the second case the verdict says how long to wait.
func (p *planner) need(g *group) (Verdict, bool) {
	wait := Verdict{Action: Wait, Reason: Restaging}
	anyWorking := slices.ContainsFunc(g.users, (*user).working)
	if g.holding {
		return wait, true
	}
	for _, u := range g.users {
		harmed := slices.ContainsFunc(u.Faults, func(f fault.Fault) bool { return f.Where != fault.AtStaging && Curable(f) })
		if harmed && !u.Pod.Terminating() && u.alone.Reason != MayFinish {
			return wait, true
		}
	}
	for _, r := range g.volumes {
		if !anyWorking && p.replacementsAreComing(r) {
			return wait, true
		}
		by, blocks := p.blocksBy(r, anyWorking)
		if blocks && !p.Snapshot.Surveyed.Before(by) && (len(r.Users) > 0 || r.Unused) {
			return wait, true
		}
		if blocks {
			wait.Until = Earliest(cmp.Or(wait.Until, by), by)
		}
	}
	return wait, false
}

// replacementsAreComing reports whether users have been deleted for another of their volumes.
func (p *planner) replacementsAreComing(r *StagedVolume) bool {
	deleted := func(pod *Pod) bool { return pod.Terminating() && p.removed(pod.Key) }
	return p.Progress[r.Volume].Stage == NotBegun && slices.ContainsFunc(r.Users, deleted)
}

// blocksBy returns from when a broken staging counts as blocking a Pending pod or, if no pod wants it, kubelet.
func (p *planner) blocksBy(r *StagedVolume, anyWorking bool) (time.Time, bool) {
	waiting := slices.DeleteFunc(slices.Clone(r.Users), func(pod *Pod) bool { return !r.waiting(pod) })
	if len(waiting) == 0 {
		return r.unstagedBy(), r.Deserted() && r.Supply == fault.DeadShared
	}
	arrived := slices.MinFunc(waiting, func(a, b *Pod) int { return a.Arrived.Compare(b.Arrived) }).Arrived
	switch {
	case r.Supply != fault.DeadShared:
		// A bare directory is also what kubelet is about to stage on, so only a pod's own long wait for it shows that it will not.
		if r.ID.BeganAfter(arrived) {
			arrived = time.Unix(0, r.ID.Born)
		}
		return arrived.Add(RestoreTime), r.Unrestored && p.Progress[r.Volume].Stage != Unstaged
	case anyWorking: // the driver may give the pod a mount of its own too
		return Latest(r.unstagedBy(), arrived.Add(unstageTime)), true
	default:
		return r.unstagedBy(), true
	}
}

// judge decides whether to taint the node and delete all of a group's users.
// kubelet unstages only when no pod on the node wants the volume, so deleting
// fewer than all, or letting a replacement land, heals nothing.
func (p *planner) judge(g *group) Verdict {
	if verdict, is := p.tooEarly(g); is {
		return verdict
	}
	for _, r := range g.volumes {
		switch {
		case !p.Config.Drivers.Passes(r.Volume.Driver):
			return spare(DriverExcluded)
		case !p.Config.Restage:
			return spare(RestagingOff)
		}
	}
	if g.obstacles = p.findObstacles(g); len(g.obstacles) > 0 {
		last := slices.MaxFunc(g.obstacles, func(a, b Obstacle) int { return a.Why.Until.Compare(b.Why.Until) })
		return Verdict{Action: Spare, Reason: UserInTheWay, Detail: describeObstacles(g.obstacles), Until: last.Why.Until}
	}
	if verdict, wait := p.awaitDriver(g); wait {
		return verdict
	}
	if verdict, wait := p.awaitStart(g); wait && !g.holding {
		return verdict
	}
	deadline := p.Now.Add(TeardownTime)
	for _, u := range g.users {
		deadline = Latest(deadline, p.goneBy(u.Pod))
	}
	return Verdict{Action: Delete, Reason: MountDead, Until: Earliest(deadline.Add(p.Crowding()), p.Now.Add(MaxHold))}
}

// Crowding is how much longer than TeardownTime kubelet gets, for all the pods that it has or will have to end.
func (s Situation) Crowding() time.Duration {
	staged := 0
	for _, staging := range s.Snapshot.Stagings {
		staged += len(staging.Pods)
	}
	return min(time.Duration(max(staged, len(s.Removals))/crowd)*crowdTime, MaxHold-TeardownTime)
}

// tooEarly keeps anybody from being called about an obstacle while the driver may yet make the restage needless, or
// before it is known whose files a restage by hand would lose.
func (p *planner) tooEarly(g *group) (Verdict, bool) {
	i := slices.IndexFunc(g.users, func(u *user) bool {
		_, searched := p.plan.Searches[u.Pod.Key]
		return u.alone.Reason == DriverRepair || u.alone.Reason == LookingUp && searched && !p.Contents[u.Pod.Key].Known
	})
	if i < 0 || g.holding {
		return Verdict{}, false
	}
	return g.users[i].alone, true
}

// goneBy returns by when a user will have let go of its volumes, if it is deleted now at the latest.
func (p *planner) goneBy(pod *Pod) time.Time {
	if pod.Terminating() {
		return pod.Deadline.Add(TeardownTime)
	}
	return p.Now.Add(Grace(pod, p.Config) + TeardownTime)
}

// awaitDriver also ends a hold: the taint could keep the driver's own pods off the node.
func (p *planner) awaitDriver(g *group) (Verdict, bool) {
	for _, r := range g.volumes {
		if r.Supply.Broken() && !r.AwaitsOnlyTheAPI() && p.Snapshot.Drivers[r.Volume.Driver].State != fault.DriverUp {
			return p.driverDown(r.Condition.Noticed, ""), true
		}
	}
	if m, lockedOut := p.Mounters.lockedOut(); lockedOut {
		return p.driverDown(m.Since, fmt.Sprintf("pod %s makes mounts and is being replaced, and the taint would keep its successor out", m.Name)), true
	}
	if m, starting := p.Mounters.starting(p.Now); starting && !g.holding {
		return p.driverDown(m.Since, fmt.Sprintf("pod %s makes mounts and is not Ready", m.Name)), true
	}
	return Verdict{}, false
}

// awaitStart returns the reason not to begin a hold yet. One that needs a person comes first.
func (p *planner) awaitStart(g *group) (Verdict, bool) {
	var waits []Verdict
	for _, r := range g.volumes {
		for _, trouble := range r.lookups {
			waits = append(waits, trouble.Verdict(LookingUp, p.Now))
		}
		tainting := p.Progress[r.Volume].Deadline.After(p.Now)
		switch until := r.Condition.Noticed.Add(pluginExitTime); {
		case r.Supply == fault.SupplyUnknown:
			waits = append(waits, Verdict{Action: Wait, Reason: LookingUp})
		case !p.MayChangeMounts() && (r.Supply == fault.Bare || r.Unused):
			// A hold that ran out would leave the replacements on the bare directory, or on plugs that may not be cleared.
			waits = append(waits, spare(ClearingOff))
		case r.Supply == fault.Bare && !tainting && !r.underWay() && p.Now.Before(until):
			waits = append(waits, Verdict{Action: Wait, Reason: Restaging, Until: until})
		}
	}
	for _, u := range g.users {
		if u.alone.Action == Wait || u.alone.Action == Spare {
			waits = append(waits, u.alone)
		}
	}
	if len(waits) == 0 {
		return Verdict{}, false
	}
	return waits[max(0, slices.IndexFunc(waits, Verdict.NeedsPerson))], true
}

// conclude gives a group's volumes and users their verdict.
func (p *planner) conclude(g *group, verdict Verdict, needed bool) {
	work := Work{Kind: Restage, Volumes: g.volumes}
	for _, r := range g.volumes {
		r.Verdict = verdict
	}
	_, early := p.tooEarly(g)
	for _, u := range g.users {
		u.InTheWay = g.obstacles
		u.Verdict = u.alone
		if u.alone.Action == Delete || early && needed && u.alone.NeedsPerson() && u.alone.Reason != PlainDirectory {
			u.Verdict = verdict
		}
		// A pod that works is told only if it has to go for the sake of another.
		if needed && u.waiting || u.Verdict.Action == Delete {
			p.plan.Cases[u.Pod.Key] = u.Case
		}
		if u.Verdict.Action == Delete {
			work.Cases = append(work.Cases, u.Case)
		}
	}
	if verdict.Action == Delete {
		p.plan.Work = append(p.plan.Work, work)
	}
}
