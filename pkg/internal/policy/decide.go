package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// JobRule is what is known of the Job that owns a pod.
type JobRule int

// What a Job makes of a deleted pod.
const (
	JobUnknown JobRule = iota
	JobCountsFailure
	JobIgnoresDisruption
)

// Case is a pod with at least one fault, and the verdict on it.
type Case struct {
	Pod    *Pod
	Faults []fault.Fault // those that deleting could cure come first
	Job    JobRule
	// Stagings are the broken staged volumes that the pod wants. It may be deleted only under a taint.
	Stagings []fault.Staging
	// InTheWay has the users of those volumes that cannot be replaced, perhaps the pod itself.
	InTheWay []Obstacle
	Verdict  Verdict
	// Unrepaired says why a repair in place that was wanted is declined, has failed, or has not reached every process.
	Unrepaired string
	// Ungranted is the Secret that the agent may not read, if that is why.
	Ungranted fault.Secret
	// HeldUp is set if the gate or the API server refuses its deletion.
	HeldUp bool
	// afterRemount is the remedy for which a repair only prepares the way, if there is one.
	afterRemount Remedy
}

// OwnVerdict is the verdict on a pod, or else why the pod itself keeps its volume from being staged again.
func (c *Case) OwnVerdict() Verdict {
	if i := slices.IndexFunc(c.InTheWay, func(o Obstacle) bool { return o.Pod.Key == c.Pod.Key }); i >= 0 && c.Verdict.Reason == UserInTheWay {
		return c.InTheWay[i].Why
	}
	return c.Verdict
}

func byPodName(a, b *Case) int {
	return cmp.Or(strings.Compare(a.Pod.Namespace, b.Pod.Namespace), strings.Compare(a.Pod.Name, b.Pod.Name))
}

// Curable reports whether a driver could give a new pod something better than this fault.
func Curable(f fault.Fault) bool {
	return f.State == fault.Dead && f.Kind != fault.HostPath && f.Where != fault.InDriver
}

// decide judges one pod by itself. For a user of a broken staged volume, that is only a part of the verdict.
func (p *planner) decide(c *Case) Verdict {
	pod, surveyed := c.Pod, p.Snapshot.Surveyed
	if pod.Terminating() {
		return Verdict{Action: Ignore, Reason: Terminating}
	}
	if pod.Finished {
		return spare(Finished)
	}
	cause, refusal := p.firstPastRepair(c)
	switch refusal {
	case "", HostPathNotListed:
	case HostPath:
		return p.awaitHost(cause)
	case PlainDirectory:
		return p.awaitGuard(cause)
	case AutomounterGone:
		return p.afterPatience(cause, AutomounterGone, hostPatience)
	default:
		return spare(refusal)
	}
	// No wait ends without a second look at the mounts.
	if by := cause.Noticed.Add(completionWait); pod.RunsToCompletion && !pod.Pending && surveyed.Before(by) {
		return Verdict{Action: Wait, Reason: MayFinish, Until: by}
	}
	// Nobody is called for a pod that may yet be well by itself.
	if by, may := p.driverMayRepair(pod, cause); may && cause.Kept.By != "" {
		return Verdict{Action: Wait, Reason: KeptOpen, Until: by}
	} else if may {
		return Verdict{Action: Wait, Reason: DriverRepair, Until: by}
	}
	if verdict, depends := p.awaitDriverPod(c.Faults...); depends && !Untouchable(pod, p.Config) {
		return verdict
	}
	if verdict := p.eligible(c); verdict.Action != Delete {
		return verdict
	}
	if refusal != "" {
		return spare(refusal)
	}
	if point := p.barePointOf(pod); point != "" {
		return Verdict{Action: Spare, Reason: HostPath, Detail: fmt.Sprintf("nothing is mounted at %.200q", point)}
	}
	if trouble, unread := p.unread[pod.Key]; unread {
		return trouble.Verdict(LookingUp, p.Now)
	}
	for _, f := range c.Faults {
		switch {
		case !Curable(f):
		case f.Supply == fault.SupplyUnknown:
			return Verdict{Action: Wait, Reason: LookingUp}
		case p.Snapshot.Drivers[f.Volume.Driver].State == fault.DriverDown:
			return p.driverDown(f.Noticed, "")
		}
	}
	return Verdict{Action: Delete, Reason: MountDead}
}

// firstPastRepair returns, of the faults that deleting the pod could cure, the one whose wait for a driver's repair ends first.
// The refusal is set if there is no such fault, or if another fault forbids the deletion.
func (p *planner) firstPastRepair(c *Case) (first fault.Fault, refusal Reason) {
	// lesser is the answer if no fault is curable, and none forbids the deletion.
	lesser, refusal := fault.Fault{}, NotDead
	for _, f := range c.Faults {
		onHost := f.Kind == fault.HostPath
		switch {
		case !f.State.Lost():
		case f.State == fault.Abandoned:
			if refusal == NotDead {
				lesser, refusal = f, AutomounterGone
			}
		case onHost && (f.State == fault.Missing || f.Supply != fault.Fresh):
			if lesser, refusal = f, HostPath; f.State == fault.Missing {
				refusal = BareHostPath
			}
			// A replacement would get no working mount there. A pod that only has the folder above may not need one.
			if f.Supply != fault.Fresh && (!f.Nested || p.isListed(c.Pod, f)) {
				return f, refusal
			}
		case f.State == fault.Missing && !f.SetAside:
			return f, PlainDirectory
		case f.Supply == fault.BrokenLink:
			return f, HostPath
		case onHost && !p.isListed(c.Pod, f):
			if refusal == NotDead || refusal == AutomounterGone {
				lesser, refusal = f, HostPathNotListed
			}
		case !onHost && f.Volume.Driver == "" && f.Kind != "":
			return f, UnknownVolume
		case p.excludesDriverOf(f.Volume):
			refusal = DriverExcluded
		case first.State == "" || p.repairBy(c.Pod, f).Before(p.repairBy(c.Pod, first)):
			first = f
		}
	}
	if first.State != "" {
		return first, ""
	}
	return lesser, refusal
}

// awaitGuard is the verdict on a pod that has a plain directory.
func (p *planner) awaitGuard(f fault.Fault) Verdict {
	if until := f.Noticed.Add(guardTime); p.MayChangeMounts() && p.Snapshot.Surveyed.Before(until) {
		return Verdict{Action: Wait, Reason: LookingUp, Until: until}
	}
	return Verdict{Action: Spare, Reason: PlainDirectory, Detail: fmt.Sprintf("its files are in %.400q", f.Directory)}
}

func (p *planner) driverDown(since time.Time, detail string) Verdict {
	if until := since.Add(driverPatience); p.Now.Before(until) {
		return Verdict{Action: Wait, Reason: DriverDown, Detail: detail, Until: until}
	}
	return Verdict{Action: Spare, Reason: DriverDown, Detail: detail}
}

func spare(reason Reason) Verdict { return Verdict{Action: Spare, Reason: reason} }

// Grace returns the grace period to delete a pod with. It is never zero: that
// frees the pod's name while it may still run, and skips waiting for its unmounts.
func Grace(pod *Pod, cfg *config.Config) time.Duration {
	grace := pod.Grace
	if cfg.MaxGracePeriod > 0 {
		grace = min(grace, cfg.MaxGracePeriod)
	}
	return max(grace.Truncate(time.Second), time.Second)
}
