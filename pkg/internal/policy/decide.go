// Package policy decides whether to delete, wait for or spare a pod, and why. It does no I/O.
package policy

import (
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// A sidecar daemon also dies when its pod's work is done, some seconds before the API says so.
const completionWait = 10 * time.Second

// Ailment is one of a pod's volumes that is not working.
type Ailment struct {
	Source
	// Connection is nil if the volume has become a plain directory.
	Connection *fault.Connection
	// Staged is set if the pod only wants a volume whose staging is broken.
	Staged bool
}

// Dead reports whether a new pod could do better.
func (a Ailment) Dead() bool {
	return a.Connection != nil && a.Connection.State == fault.Dead && a.Kind != fault.HostPath
}

// JobRule is what is known of the Job that owns a pod.
type JobRule int

// What a Job makes of a deleted pod.
const (
	JobUnknown JobRule = iota
	JobCountsFailure
	JobIgnoresDisruption
)

// Case is a pod with at least one ailment.
type Case struct {
	Pod      *Pod
	Ailments []Ailment
	Job      JobRule
}

// Decide judges one pod by itself; Restage has the last word on users of a staged
// volume. Mounts were last seen at surveyed, so no wait ends without a second look.
func Decide(c Case, cfg *config.Config, surveyed time.Time) Verdict {
	pod := c.Pod
	if pod.Terminating() {
		return Verdict{Action: Ignore, Reason: Terminating}
	}
	if pod.Finished {
		return spare(Finished)
	}
	if slices.ContainsFunc(c.Ailments, func(a Ailment) bool { return a.Connection == nil }) {
		return spare(PlainDirectory)
	}
	var noticed, repairBy time.Time
	refusal := NotDead
	for _, a := range c.Ailments {
		switch {
		case a.Connection.State != fault.Dead:
		case a.Kind == fault.HostPath:
			refusal = HostPath
		case a.Volume.Driver == "":
			return spare(UnknownVolume)
		case !cfg.Drivers.Passes(a.Volume.Driver):
			refusal = DriverExcluded
		default:
			// The pod goes as soon as one of its volumes is past repair.
			if by := a.Connection.Noticed.Add(cfg.DriverSettings[a.Volume.Driver].Wait); noticed.IsZero() || by.Before(repairBy) {
				noticed, repairBy = a.Connection.Noticed, by
			}
		}
	}
	if noticed.IsZero() {
		return spare(refusal)
	}
	if by := noticed.Add(completionWait); pod.RunsToCompletion && !pod.Pending && surveyed.Before(by) {
		return Verdict{Action: Wait, Reason: MayFinish, Until: by}
	}
	if verdict := eligible(c, cfg); verdict.Action != Delete {
		return verdict
	}
	if repairBy.After(noticed) && surveyed.Before(repairBy) {
		return Verdict{Action: Wait, Reason: DriverRepair, Until: repairBy}
	}
	return Verdict{Action: Delete, Reason: MountDead}
}

func spare(reason Reason) Verdict { return Verdict{Action: Spare, Reason: reason} }

// eligible says whether a pod may be deleted, whatever its mounts are.
func eligible(c Case, cfg *config.Config) Verdict {
	pod := c.Pod
	optedIn, kind := pod.Annotation == AnnotationDelete, pod.Owner.GroupKind()
	switch {
	case pod.Static:
		return spare(StaticPod)
	case pod.Annotation == AnnotationReport:
		return spare(Annotated)
	case pod.Annotation != "" && !optedIn:
		return Verdict{Action: Spare, Reason: BadAnnotation, Detail: fmt.Sprintf("%.40q", pod.Annotation)}
	case !cfg.Namespaces.Passes(pod.Namespace):
		return spare(NamespaceExcluded)
	case !cfg.PodSelector.Matches(labels.Set(pod.Labels)):
		return spare(LabelsExcluded)
	case cfg.SpareLocalData && pod.LocalData:
		return spare(LocalData)
	case !optedIn && kind.Kind == "":
		return spare(NoOwner)
	case !optedIn && !slices.Contains(cfg.OwnerKinds, kind):
		return Verdict{Action: Spare, Reason: OwnerKind, Detail: fmt.Sprintf("%.80q", kind)}
	case kind == config.JobKind && c.Job == JobUnknown:
		return Verdict{Action: Wait, Reason: LookingUp}
	case kind == config.JobKind && c.Job == JobCountsFailure && !optedIn:
		return spare(JobWouldFail)
	default:
		return Verdict{Action: Delete, Reason: MountDead}
	}
}

// Grace returns the grace period to delete a pod with. It is never zero: that
// frees the pod's name while it may still run, and skips waiting for its unmounts.
func Grace(pod *Pod, cfg *config.Config) time.Duration {
	grace := pod.Grace
	if cfg.MaxGracePeriod > 0 {
		grace = min(grace, cfg.MaxGracePeriod)
	}
	return max(grace.Truncate(time.Second), time.Second)
}
