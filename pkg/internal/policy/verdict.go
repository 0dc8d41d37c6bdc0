package policy

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// Action is what to do with a pod.
type Action string

// The actions. A decision is made anew whenever anything changes, so none but Delete is final.
const (
	Ignore Action = "ignore"
	Wait   Action = "wait"
	Spare  Action = "spare"
	Delete Action = "delete"
	Mend   Action = "repair" // in place
	Clear  Action = "clear"  // for the mounts of a pod that has stopped
)

// Verdict is a decision and its reason.
type Verdict struct {
	Action Action
	Reason Reason
	Detail string    // the particulars, such as the pod that is in the way
	Until  time.Time // when time alone may change the verdict
}

func (v Verdict) String() string {
	if v.Detail == "" {
		return reasons[v.Reason]
	}
	return reasons[v.Reason] + " (" + v.Detail + ")"
}

// NeedsPerson reports whether a pod stays broken until someone acts.
func (v Verdict) NeedsPerson() bool {
	return v.Action == Spare && v.Reason != Finished && v.Reason != NotDead
}

// Trouble is a request to the API server that keeps failing. It is zero if the last attempt succeeded.
type Trouble struct {
	Error  string // quoted
	Denial Reason // APIRefused or EvictionRefused, if the request was denied and did not merely fail
	Since  time.Time
}

// Failing reports whether the last attempt failed.
func (t Trouble) Failing() bool { return !t.Since.IsZero() }

// Verdict is for a pod whose healing needs the request. Until the trouble is worth an Event, the pod waits for the given reason.
func (t Trouble) Verdict(waiting Reason, now time.Time) Verdict {
	if !t.Failing() {
		return Verdict{Action: Wait, Reason: waiting}
	}
	if until := t.Since.Add(apiPatience); t.Denial == "" && now.Before(until) {
		return Verdict{Action: Wait, Reason: waiting, Until: until}
	}
	return Verdict{Action: Spare, Reason: cmp.Or(t.Denial, APIRefused), Detail: t.Error}
}

// Reason is why a pod is or is not deleted. The values appear in metrics and Events.
type Reason string

// The reasons.
const (
	MountDead   Reason = "MountDead"
	Terminating Reason = "Terminating"

	DriverRepair Reason = "DriverRepair"
	MayFinish    Reason = "MayFinish"
	LookingUp    Reason = "LookingUp"
	Restaging    Reason = "Restaging"
	Repairing    Reason = "Repairing"
	AwaitingTurn Reason = "AwaitingTurn"

	NotDead           Reason = "NotDead"
	HostPath          Reason = "HostPath"
	HostPathNotListed Reason = "HostPathNotListed"
	BareHostPath      Reason = "BareHostPath"
	NotAborted        Reason = "NotAborted"
	SharedRepair      Reason = "SharedRepair"
	PlainDirectory    Reason = "PlainDirectory"
	UnknownVolume     Reason = "UnknownVolume"
	Finished          Reason = "Finished"
	StaticPod         Reason = "StaticPod"
	NoOwner           Reason = "NoOwner"
	OwnerKind         Reason = "OwnerKind"
	JobWouldFail      Reason = "JobWouldFail"
	Annotated         Reason = "Annotated"
	RepairOnly        Reason = "RepairOnly"
	BadAnnotation     Reason = "BadAnnotation"
	DriverExcluded    Reason = "DriverExcluded"
	NamespaceExcluded Reason = "NamespaceExcluded"
	LabelsExcluded    Reason = "LabelsExcluded"
	LocalData         Reason = "LocalData"
	DryRun            Reason = "DryRun"
	BackingOff        Reason = "BackingOff"
	RemountBackingOff Reason = "RemountBackingOff"
	EvictionRefused   Reason = "EvictionRefused"
	APIRefused        Reason = "APIRefused"
	NotHelping        Reason = "NotHelping"
	ClearingOff       Reason = "ClearingOff"
	StuckTerminating  Reason = "StuckTerminating"

	RestagingOff Reason = "RestagingOff"
	UserInTheWay Reason = "UserInTheWay"
	BudgetSpent  Reason = "BudgetSpent"
	DriverDown   Reason = "DriverDown"

	// Only "fusewatch status" gives these. In Events and metrics, the first two are UserInTheWay.
	PassesTaint Reason = "PassesTaint"
	LongGrace   Reason = "LongGrace"
	NotMounted  Reason = "NotMounted"
)

var reasons = map[Reason]string{
	MountDead:   "its replacement will get a working mount",
	Terminating: "it is already terminating",

	DriverRepair: "the driver may repair the mount by itself",
	MayFinish:    "it runs to completion and may just be finishing",
	LookingUp:    "its volumes or its Job are being looked up",
	Restaging:    "the volume is about to be staged again",
	Repairing:    "the volume is being repaired in place",
	AwaitingTurn: "healing the volume takes a taint, and as many nodes have one as maxHeldNodes allows",

	NotDead:           "the kernel has not ended the connection, so it may recover",
	HostPath:          "the host has no working mount at the volume's path, so a replacement would get none either",
	HostPathNotListed: "the volume is a path on the host that is not in hostPaths, and the pod is not annotated " + Annotation + ": " + AnnotationDelete,
	BareHostPath:      "it started while the host had nothing mounted at the volume's path, so what it writes there is on the node's disk",
	NotAborted:        "its daemon has been hung for abortHungAfter, but aborting the connection would leave a pod broken for good",
	SharedRepair:      "deleting it would take the driver's repair from another pod",
	PlainDirectory:    "what it has written is on the node's disk and would be lost with it, so copy that out before deleting any user of the volume",
	UnknownVolume:     "kubelet's record is unreadable, or the mount could be any of several volumes, so the volume may be staged",
	Finished:          "it has finished",
	StaticPod:         "it is a static pod, which deleting does not restart",
	NoOwner:           "it has no owner, so it would not come back",
	OwnerKind:         "its owner's kind is not listed in ownerKinds, so it might not come back",
	JobWouldFail:      "its Job has no podFailurePolicy that ignores disruptions, so deleting would count as a failure",
	Annotated:         "it is annotated " + Annotation + ": " + AnnotationReport,
	BadAnnotation:     "its " + Annotation + " annotation is none of report, delete and repair",
	RepairOnly:        "it is annotated " + Annotation + ": " + AnnotationRepair,
	RemountBackingOff: "its daemon has died again after each of several remounts, so the agent is backing off",
	DriverExcluded:    "the configuration excludes the driver",
	NamespaceExcluded: "the configuration excludes its namespace",
	LabelsExcluded:    "the configuration's podSelector does not match it",
	LocalData:         "it has local data, which the configuration spares",
	DryRun:            "this is a dry run",
	BackingOff:        "deleting has not helped, so the agent is backing off",
	EvictionRefused:   "its eviction was refused and will be tried again",
	APIRefused:        "the API server refuses or fails a request that healing needs",
	NotHelping:        "deleting has twice left the volume as broken as before, so the agent waits for something to change",
	ClearingOff:       "the agent may not clear or plug mounts, which takes clearDeadMounts and hostPID",
	StuckTerminating:  "it was deleted but is still terminating",

	RestagingOff: "the volume is staged and restaging is switched off",
	UserInTheWay: "the volume is staged and not all of its users can be replaced",
	BudgetSpent:  "the volume is staged and the node has been held too long lately",
	DriverDown:   "its driver is down, so kubelet could neither unmount the volume nor mount it again",

	PassesTaint: "it tolerates the taint or names its node, so its replacement would inherit the dead mount",
	LongGrace:   "it takes too long to stop for the node to be tainted meanwhile; see maxGracePeriod",
	NotMounted:  "it replaces a deleted pod, and still has no live mount",
}

// Reasons lists every reason.
func Reasons() []Reason { return slices.Sorted(maps.Keys(reasons)) }
