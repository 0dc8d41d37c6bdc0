package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// Finding is a pod with a fault, as "fusewatch status" lists it.
type Finding struct {
	policy.Case
	Since       time.Time
	NeedsPerson bool
	Teardown    *policy.Teardown // of a pod that is stuck terminating, if it has leftovers
}

// advice is what a person can do about a reason. Settings are named as the chart's values.
type advice struct {
	cure string // for a pod that is broken
	// prevention is for a pod that still works. It is empty if that is the cure.
	prevention string
}

const (
	agentAtWork    = "wait: the agent is at work"
	replaceByHand  = "delete the pod and create it again"
	annotateDelete = "annotate it " + policy.Annotation + "=" + policy.AnnotationDelete
	// namedObstacles is how many pods in the way a next step names.
	namedObstacles = 2
)

var advices = map[policy.Reason]advice{
	policy.MountDead:    {cure: agentAtWork},
	policy.Terminating:  {cure: agentAtWork},
	policy.MayFinish:    {cure: agentAtWork},
	policy.LookingUp:    {cure: agentAtWork},
	policy.Restaging:    {cure: agentAtWork},
	policy.Repairing:    {cure: agentAtWork},
	policy.Finished:     {cure: "nothing: the pod has finished"},
	policy.DriverRepair: {cure: "wait for the driver's own repair"},
	policy.AwaitingTurn: {cure: "wait for another node's taint to go, or raise config.maxHeldNodes"},

	policy.NotDead:           {cure: "check the daemon and its back end; before you kill the daemon, see with --what-if who would stay broken"},
	policy.NotAborted:        {cure: "check the daemon and its back end; the pod's Event says who would stay broken after a kill"},
	policy.HostPath:          {cure: "start the daemon again on the node"},
	policy.HostPathNotListed: {"delete the pod, or add its path to config.hostPaths", "add its path to config.hostPaths"},
	policy.BareHostPath:      {cure: "data loss: copy the pod's files from beneath the mount point, start the daemon, then delete the pod"},
	policy.PlainDirectory:    {cure: "data loss: copy the pod's files from the node's disk, then delete the pod"},
	policy.SharedRepair:      {"delete all of the volume's pods on the node together", "give all of the volume's pods an owner"},
	policy.UnknownVolume:     {"cordon the node, delete the volume's pods there, and uncordon it", "check kubelet's vol_data.json for the volume"},
	policy.StaticPod:         {"move its manifest away and back", "run it as a DaemonSet"},
	policy.NoOwner:           {replaceByHand, "run it under a Deployment or a StatefulSet"},
	policy.OwnerKind:         {"delete the pod, or add its owner's kind to config.ownerKinds", "add its owner's kind to config.ownerKinds, if that replaces a deleted pod"},
	policy.JobWouldFail:      {"delete the pod, which counts as a failure of its Job", "give its Job a podFailurePolicy that ignores DisruptionTarget"},
	policy.Annotated:         {"delete the pod, or remove its annotation " + policy.Annotation, "remove its annotation " + policy.Annotation},
	policy.RepairOnly:        {"delete the pod, or " + annotateDelete, annotateDelete},
	policy.BadAnnotation:     {cure: "set its annotation " + policy.Annotation + " to report, delete or repair"},
	policy.DriverExcluded:    {cure: "let config.drivers include its driver"},
	policy.NamespaceExcluded: {cure: "let config.namespaces include its namespace"},
	policy.LabelsExcluded:    {cure: "let config.podSelector match it"},
	policy.LocalData:         {"save its local data, then delete the pod", "set config.spareLocalData=false"},
	policy.DryRun:            {cure: "set config.dryRun=false"},
	policy.BackingOff:        {cure: "find out in the driver's log why the daemon keeps dying; the agent tries again"},
	policy.RemountBackingOff: {cure: "find out in the driver's log why the daemon keeps dying; the agent tries again"},
	policy.NotHelping:        {cure: "restart the driver's pod on the node"},
	policy.NotMounted:        {cure: "read the pod's Events and the driver's log"},
	policy.EvictionRefused:   {cure: "relax its PodDisruptionBudget, or give that unhealthyPodEvictionPolicy: AlwaysAllow; or set config.method=delete"},
	policy.APIRefused:        {cure: "mend the RBAC, webhook or API server that its explanation names (-o wide)"},
	policy.ClearingOff:       {cure: "set config.clearDeadMounts=true, and give the agent hostPID"},
	policy.StuckTerminating:  {cure: "check its finalizers, its driver and kubelet's log."},
	policy.RestagingOff:      {cure: "set config.restage=true"},
	policy.UserInTheWay:      {cure: "replace the pods that its explanation names (-o wide)"},
	policy.BudgetSpent:       {cure: "find out why the node is tainted so often; the agent goes on within 30 minutes"},
	policy.DriverDown:        {cure: "get the driver's pod on the node running"},
	policy.PassesTaint:       {"cordon the node, stop its workload until the volume is unstaged, and uncordon", "remove its nodeName, or its toleration of " + policy.Taint},
	policy.LongGrace:         {cure: "set config.maxGracePeriod=90s"},
}

const restageByHand = "cordon the node, delete all of the volume's pods there, wait for the unstage, and uncordon"

// stagedCures stand in for the cures that delete one pod. Its replacement would get the dead staging mount, or write to the node's disk.
var stagedCures = map[policy.Reason]string{
	policy.NoOwner:        "delete the pod, and create it again only once the volume is unstaged",
	policy.StaticPod:      "move its manifest away, and back only once the volume is unstaged",
	policy.OwnerKind:      annotateDelete + ", if its owner replaces a deleted pod",
	policy.JobWouldFail:   annotateDelete + "; the deletion counts as a failure of its Job",
	policy.Annotated:      "remove its annotation " + policy.Annotation,
	policy.RepairOnly:     annotateDelete,
	policy.LocalData:      "save its local data, then " + restageByHand,
	policy.PlainDirectory: "data loss: copy the pod's files from the node's disk, then " + restageByHand,
}

// NextStep says in one line what would get a broken pod a working mount.
func NextStep(f Finding, node string) string {
	switch reason := f.Verdict.Reason; {
	case reason == policy.StuckTerminating:
		return advices[reason].cure + teardownRemedy(f.Teardown, "", node)
	case reason == policy.HostPath && f.Faults[0].Supply == fault.BrokenLink:
		return "restart the daemon of the driver's own mount, to which the pod's volume is a link"
	case !f.NeedsPerson && (f.Verdict.Action == policy.Delete || f.Verdict.Action == policy.Mend):
		return agentAtWork
	}
	return withRepair(f.Case, adviceFor(f.Case, func(reason policy.Reason) string {
		if cure, differs := stagedCures[reason]; differs && len(f.Stagings) > 0 {
			return cure
		}
		return advices[reason].cure
	}))
}

// Prevention says what to change so that a pod could be healed.
func Prevention(c policy.Case) string {
	return withRepair(c, adviceFor(c, func(reason policy.Reason) string { return cmp.Or(advices[reason].prevention, advices[reason].cure) }))
}

// Caveat says how a pod that the agent could not heal may be lucky all the same. It is empty, or begins with a semicolon.
func Caveat(c policy.Case, profiles profile.Table) string {
	switch driver := profiles.Of(c.Faults[0].Volume.Driver); {
	case driver.Wait > 0:
		return "; its driver may repair the mount by itself"
	case driver.Restores == profile.RestoresMissing && len(c.InTheWay) > 0:
		return "; no pod blocks another if the dead staging mount is unmounted, as geesefs's is under systemd"
	default:
		return ""
	}
}

// OwnVerdict is the verdict on a pod, or else why the pod itself keeps its volume from being staged again.
func OwnVerdict(c policy.Case) policy.Verdict {
	if i := slices.IndexFunc(c.InTheWay, func(o policy.Obstacle) bool { return o.Pod.Key == c.Pod.Key }); i >= 0 && c.Verdict.Reason == policy.UserInTheWay {
		return c.InTheWay[i].Why
	}
	return c.Verdict
}

// adviceFor leads to the pods in the way, if those are all that is wrong.
func adviceFor(c policy.Case, text func(policy.Reason) string) string {
	own := OwnVerdict(c).Reason
	if own != policy.UserInTheWay || len(c.InTheWay) == 0 {
		return text(own)
	}
	var steps []string
	for _, o := range c.InTheWay[:min(len(c.InTheWay), namedObstacles)] {
		steps = append(steps, fmt.Sprintf("for %s, %s", o.Pod, text(o.Why.Reason)))
	}
	if more := len(c.InTheWay) - namedObstacles; more > 0 {
		steps = append(steps, fmt.Sprintf("and %d more pods are in the way", more))
	}
	return strings.Join(steps, "; ")
}

func withRepair(c policy.Case, advice string) string {
	switch {
	case c.Unrepaired == "", c.Verdict.Reason == policy.DryRun:
		return advice
	case c.Unrepaired == policy.RepairIsOff:
		return "set config.repair=fallback; or " + advice
	default:
		return advice + ". It is not repaired in place: " + c.Unrepaired
	}
}
