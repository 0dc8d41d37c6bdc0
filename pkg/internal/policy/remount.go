package policy

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// remountStep is for a pod with volumes that have no live mount on the host. It remounts all of them, or none.
func (p *planner) remountStep(user RepairUser, unmounted []fault.Fault, wanted wish) step {
	progress := p.Repairs[user.Pod.Key]
	if p.Now.Before(progress.RetryAt) {
		return step{refusal: progress.Why, ungranted: progress.Ungranted}
	}
	next := step{verdict: Verdict{Action: Mend, Reason: Repairing}}
	var wait Verdict
	for _, f := range unmounted {
		staging, isBroken := p.Snapshot.Stagings[f.Volume]
		r := &Repair{Volume: f.Volume, Stages: isBroken && !staging.DriversOwn}
		if refusal := p.checkRemountable(user.Pod, f, r); refusal.refusal != "" {
			return refusal
		}
		if verdict := p.awaitRemount(user.Pod, f, r); verdict.Action != "" {
			wait = verdict
		}
		user.Name, user.Replaced = f.Name, wanted == stagingOnly && r.Stages
		user.Reattach.Swaps = append(user.Reattach.Swaps, fault.Swap{Dead: f.Device, Name: f.Name})
		r.Users = []RepairUser{user}
		if !slices.ContainsFunc(next.work, func(w Work) bool { return w.Repair.Volume == r.Volume }) {
			next.work = append(next.work, Work{Kind: Remount, Repair: r})
		}
	}
	for _, w := range next.work {
		w.Repair.Users[0].Reattach.Swaps = nil
	}
	if user.Replaced {
		user.afterRemount = Replaced
	} else if len(next.work) == 1 {
		next.work[0].Repair.Users[0].Reattach = user.Reattach
	}
	switch {
	case wait.Action != "":
		return step{verdict: wait}
	case p.Now.Before(progress.BackOffUntil):
		return step{verdict: Verdict{Action: Spare, Reason: RemountBackingOff, Until: progress.BackOffUntil}}
	default:
		return next
	}
}

// checkRemountable returns a refusal that names the fix, or nothing.
func (p *planner) checkRemountable(pod *Pod, f fault.Fault, r *Repair) step {
	driver := p.Snapshot.Drivers[f.Volume.Driver]
	onBare := func(other fault.Fault) bool {
		return other.Volume == f.Volume && other.State == fault.Missing && other.Where == fault.OnHost
	}
	switch {
	case f.Volume.Handle == "":
		return refuse("volume %.100q is not known to be a CSI driver's, so only a live mount on the host could be swapped in", f.Name)
	case p.Config.DriverSettings.Of(f.Volume.Driver).NoRemount:
		return refuse("driverSettings has \"remount: false\" for driver %.70q", f.Volume.Driver)
	case isServedByItsPod(f):
		return refuse("the daemon of volume %.100q is a sidecar, which only a new pod starts again", f.Name)
	case f.Supply == fault.BrokenLink:
		return refuse("the target of volume %.100q is a link to the driver's own mount, whose daemon has to be restarted", f.Name)
	case r.Stages && !p.Remounting[f.Volume] && slices.ContainsFunc(p.Snapshot.Faults, onBare):
		return refuse("another pod has the bare staging directory of volume %.100q, and has to go first", f.Name)
	case driver.Endpoint == "" && driver.State != fault.DriverDown && !p.Now.Before(f.Noticed.Add(discoveryTime)):
		return refuse("the socket of driver %.70q was not found below kubelet's directory", f.Volume.Driver)
	}
	if volume, _ := p.withBystander(pod, f, r); volume.bystanderEndedWith(f) {
		return refuse("a container that does not mount volume %.100q has ended along with its daemon or since, so that is taken for a sidecar, which only a new pod starts again", f.Name)
	}
	return step{}
}

func isServedByItsPod(f fault.Fault) bool { return f.Daemon != nil && f.Daemon.Pod == f.Pod }

// bystanderEndedWith is the sign of a sidecar whose process was never found. A pod's status has only a
// container's latest end, and a sidecar that has lost its descriptor keeps ending.
func (v PodVolume) bystanderEndedWith(f fault.Fault) bool {
	return !v.BystanderEnded.IsZero() && v.BystanderEnded.After(f.Began.Add(-sidecarLead))
}

// withBystander returns a fault's volume if its daemon could be one of the pod's own containers. A staged volume's cannot.
func (p *planner) withBystander(pod *Pod, f fault.Fault, r *Repair) (PodVolume, Verdict) {
	if r.Stages {
		return PodVolume{}, Verdict{}
	}
	return p.declarationOf(pod, f, func(v PodVolume) bool { return v.HasBystander })
}

// awaitRemount returns the reason not to call the driver yet, or nothing.
func (p *planner) awaitRemount(pod *Pod, f fault.Fault, r *Repair) Verdict {
	driver, staging := p.Snapshot.Drivers[f.Volume.Driver], p.Snapshot.Stagings[f.Volume]
	// After an unstage, a driver repairs only the targets that have been published again.
	if by, may := p.driverMayRepair(pod, f); may && r.Stages && p.onlyDriverHeals(p.plan.StagedVolumes[f.Volume]) {
		return Verdict{Action: Wait, Reason: DriverRepair, Until: by}
	}
	// A driver whose pod is not going to be replaced may yet mount again when it is asked to.
	if verdict, depends := p.awaitDriverPod(f); depends && (verdict.Action == Wait || verdict.Reason == DryRun) {
		return verdict
	}
	volume, lookingUp := p.withBystander(pod, f, r)
	switch {
	case driver.State == fault.DriverDown:
		return p.driverDown(f.Noticed, "")
	case driver.Endpoint == "":
		return Verdict{Action: Wait, Reason: LookingUp, Until: f.Noticed.Add(discoveryTime)}
	case f.Supply == fault.SupplyUnknown, r.Stages && staging.Supply == fault.SupplyUnknown:
		return Verdict{Action: Wait, Reason: LookingUp}
	case volume.HasBystander && pod.RunsToCompletion && !pod.Pending && p.Now.Before(f.Noticed.Add(completionWait)):
		return Verdict{Action: Wait, Reason: MayFinish, Until: f.Noticed.Add(completionWait)}
	case volume.HasBystander && p.Now.Before(f.Noticed.Add(StatusTime)):
		return Verdict{Action: Wait, Reason: Repairing, Until: f.Noticed.Add(StatusTime)}
	default:
		return lookingUp
	}
}
