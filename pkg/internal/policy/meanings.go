package policy

import (
	"maps"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Meaning is all that is said about a reason: in Events, in "fusewatch status", by the gauges and in docs/reasons.md.
type Meaning struct {
	Means string
	// Person is set if a pod that is spared for the reason stays broken until someone acts.
	Person bool
	// Steps are alternatives, and the one that loses least comes first. Settings are named as the chart's values.
	Steps []Step
	// Prevention is for a pod that still works. It is empty if the steps serve.
	Prevention string
}

// Meaning returns the reason's row of the table.
func (r Reason) Meaning() Meaning { return meanings[r] }

// Reasons lists every reason.
func Reasons() []Reason { return slices.Sorted(maps.Keys(meanings)) }

var meanings = map[Reason]Meaning{
	// The agent is at work.
	MountDead:    {Means: "its replacement will get a working mount", Steps: AgentAtWork},
	Terminating:  {Means: "it is already terminating", Steps: AgentAtWork},
	MayFinish:    {Means: "it runs to completion and may just be finishing", Steps: AgentAtWork},
	LookingUp:    {Means: "its volumes, its Job or its local data are being looked up", Steps: AgentAtWork},
	Restaging:    {Means: "the volume is about to be staged again", Steps: AgentAtWork},
	Repairing:    {Means: "the volume is being repaired in place", Steps: AgentAtWork},
	KeptOpen:     {Means: "a process still has the dead mount, and may let go of it", Steps: AgentAtWork},
	Restarting:   {Means: "its container keeps the dead mount and is being restarted, since deleting the pod would lose its local data", Steps: AgentAtWork},
	BlocksDaemon: {Means: "the dead mount keeps its daemon's container from starting, and is being cleared", Steps: AgentAtWork},
	DriverRepair: {Means: "the driver may repair the mount by itself", Steps: []Step{{Do: "wait for the driver's own repair"}}},
	Finished:     {Means: "it has finished", Steps: []Step{{Do: "nothing: the pod has finished"}}},
	AwaitingTurn: {
		Means: "healing the volume takes a taint, and as many nodes have one as maxHeldNodes allows",
		Steps: []Step{{Do: "wait for another node's taint to go, or raise config.maxHeldNodes"}},
	},

	// The pod may not be replaced.
	LocalData: {
		Means: "it has local data, which would go with it", Person: true,
		Steps:      saveAndReplace,
		Prevention: "if its local data may be lost, " + annotateDelete,
	},
	NoOwner: {
		Means: "it has no owner, so it would not come back", Person: true,
		Steps: []Step{
			copyEphemeral,
			{Do: "save its emptyDirs and its manifest, and have it deleted; create it again once the node is untainted", OnNode: packEmptyDirs, Command: saveManifest},
			{Do: "save its manifest only, and have it deleted; create it again once the node is untainted", Command: saveManifest},
		},
		Prevention: "run it under a Deployment or a StatefulSet",
	},
	OwnerKind: {
		Means: "its owner's kind is not listed in ownerKinds, so it might not come back", Person: true,
		Steps: append([]Step{{
			Do:      "if its owner replaces a deleted pod, add that kind to config.ownerKinds",
			Command: HelmUpgrade + "--set-json config.ownerKinds=<owner-kinds>",
		}}, saveAndReplace...),
	},
	JobWouldFail: {
		Means: "its Job has no podFailurePolicy that ignores disruptions, so deleting would count as a failure", Person: true,
		Steps:      saveAndReplace,
		Prevention: "give its Job a podFailurePolicy that ignores DisruptionTarget",
	},
	StaticPod: {
		Means: "it is a static pod, which deleting does not restart", Person: true,
		Steps:      []Step{{Do: "move its manifest away, and back once the volume is unmounted"}},
		Prevention: "run it as a DaemonSet",
	},
	RepairOnly: {
		Means: "it is annotated " + Annotation + ": " + AnnotationRepair, Person: true,
		Steps: saveAndReplace, Prevention: annotateDelete,
	},
	Protected: {
		Means: "an autoscaler's annotation protects it from disruption", Person: true,
		Steps: saveAndReplace, Prevention: annotateDelete,
	},
	StaleProcess: {
		Means: "the volume works again, apart from what a process has kept of the dead mount",
		Steps: []Step{{Do: "restart it: <detail>"}},
	},
	Sandboxed: {
		Means: "its runtime class gives its containers mounts that the agent can neither see nor swap", Person: true,
		Steps: []Step{{Do: "if it still cannot use the volume, delete it, and create it again if it has no owner", Command: deletePod}},
	},
	SharedRepair: {
		Means: "deleting it would take the driver's repair from another pod", Person: true,
		Steps:      []Step{{Do: "delete all of the volume's pods on the node together"}},
		Prevention: "give all of the volume's pods an owner",
	},
	PlainDirectory: {
		Means: "what it has written is on the node's disk and would be lost with it, so copy that out before deleting any user of the volume", Person: true,
		Steps: []Step{
			{Do: "save what it has written, and restage the volume by hand", OnNode: Pack("<directory>", "<saved>"), If: isStaged},
			{Do: "save what it has written, and delete it", OnNode: Pack("<directory>", "<saved>"), Command: deletePod, If: func(c Case) bool { return !isStaged(c) }},
		},
	},
	UnknownVolume: {
		Means: "kubelet's record is unreadable, or the mount could be any of several volumes, so the volume may be staged", Person: true,
		Steps:      []Step{{Do: "cordon the node, delete the volume's pods there, and uncordon it"}},
		Prevention: "check kubelet's vol_data.json for the volume",
	},

	// The user has said so.
	DryRun: {
		Means: "this is a dry run", Person: true,
		Steps: []Step{{Do: "set config.dryRun=false", Command: HelmUpgrade + "--set config.dryRun=false"}},
	},
	Annotated: {
		Means: "it is annotated " + Annotation + ": " + AnnotationReport, Person: true,
		Steps: []Step{allowRepair}, Prevention: "take the annotation " + Annotation + " out of its template",
	},
	BadAnnotation: {
		Means: "its " + Annotation + " annotation is none of report, delete and repair", Person: true,
		Steps: []Step{allowRepair}, Prevention: "correct the annotation " + Annotation + " in its template",
	},
	DriverExcluded: {
		Means: "the configuration excludes the driver", Person: true,
		Steps: []Step{{Do: "let config.drivers include its driver", Command: HelmUpgrade + "--set-json config.drivers=<drivers>"}},
	},
	NamespaceExcluded: {
		Means: "the configuration excludes its namespace", Person: true,
		Steps: []Step{{Do: "let config.namespaces include its namespace", Command: HelmUpgrade + "--set-json config.namespaces=<namespaces>"}},
	},
	LabelsExcluded: {
		Means: "the configuration's podSelector does not match it", Person: true,
		Steps: []Step{{Do: "label it so that config.podSelector matches"}, {Do: "let the agents act on every pod", Command: HelmUpgrade + "--set config.podSelector="}},
	},
	RestagingOff: {
		Means: "the volume is staged and restaging is switched off", Person: true,
		Steps: append([]Step{{Do: "set config.restage=true", Command: HelmUpgrade + "--set config.restage=true"}}, ByHand...),
	},
	ClearingOff: {
		Means: "the agent may not clear or plug mounts, which takes clearDeadMounts and hostPID", Person: true,
		Steps: append([]Step{{Do: "set config.clearDeadMounts=true, and see that the agent has hostPID", Command: HelmUpgrade + "--set config.clearDeadMounts=true"}}, ByHand...),
	},

	// A staged volume cannot be restaged.
	UserInTheWay: {
		Means: "the volume is staged and not all of its users can be replaced", Person: true,
		Steps: append([]Step{{Do: "take the next step of each pod that is in the way"}}, ByHand...),
	},
	PassesTaint: {
		Means: "it tolerates the taint or names its node, so its replacement would inherit the dead mount", Person: true,
		Steps:      append([]Step{{Do: "scale its workload to zero until the volume's other pods are healed"}}, ByHand...),
		Prevention: "remove its nodeName, or its toleration of " + Taint,
	},
	LongGrace: {
		Means: "it takes too long to stop for the node to be tainted meanwhile; see maxGracePeriod", Person: true,
		Steps: []Step{{Do: "set config.maxGracePeriod=90s", Command: HelmUpgrade + "--set config.maxGracePeriod=90s"}},
	},
	EndsSlowly: {
		Means: "it is terminating, but its grace period ends too late for the node to be tainted until then", Person: true,
		Steps: []Step{{Do: "wait for it to end, or give it only a minute more", Command: deletePod + " --grace-period=60"}},
	},
	BudgetSpent: {
		Means: "the volume is staged and the node has been held too long lately", Person: true,
		Steps: []Step{readHistory},
	},

	// The daemon or its driver is not well.
	NotDead: {Means: "the kernel has not ended the connection, so it may recover", Steps: mendDaemon},
	NotAborted: {
		Means: "its daemon has been hung for abortHungAfter, but aborting the connection would leave a pod broken for good", Person: true,
		Steps: mendDaemon,
	},
	DriverDown: {
		Means: "its driver is down, so kubelet could neither unmount the volume nor mount it again", Person: true,
		Steps: []Step{{Do: "get the driver's pod on the node running", Command: listPods}},
	},
	DriverMountDead: {
		Means: "the driver's own mount is dead, and until its pod is replaced the driver may neither mount nor unmount a volume", Person: true,
		Steps: []Step{replaceDriver},
	},
	DriverInUse: {
		Means: "it is a driver's pod that runs another FUSE daemon, which would die with it", Person: true,
		Steps: []Step{replaceDriver},
	},
	BackingOff: {
		Means: "deleting or restarting has not helped, so the agent is backing off", Person: true,
		Steps: []Step{readHistory},
	},
	RemountBackingOff: {
		Means: "its daemon has died again after each of several remounts, so the agent is backing off", Person: true,
		Steps: []Step{readHistory},
	},
	NotHelping: {
		Means: "deleting has twice left the volume as broken as before, so the agent waits for something to change", Person: true,
		Steps: slices.Concat([]Step{
			replaceDriver,
			removeOrigin,
			{Do: "if the driver starts a new daemon once the volume has left the node, set its holdUntil in config.driverSettings", If: func(c Case) bool { return !isStaged(c) }},
		}, ByHand),
	},
	NotMounted: {
		Means: "it replaces a deleted pod, and still has no live mount", Person: true,
		Steps: []Step{{Do: "read its Events, and the driver's log", Command: describePod}},
	},
	StuckTerminating: {
		Means: "it was deleted but is still terminating", Person: true,
		Steps: slices.Concat(mendDaemon, []Step{
			{Do: "once its containers have stopped, unmount the dead mount", OnNode: "umount -l <dead-mounts>"},
			{Do: "give the driver something to unmount", OnNode: "mount -t tmpfs -o ro none <empty-target>"},
			{Do: "check its finalizers, its driver and kubelet's log", Command: describePod},
		}),
	},

	// The mount is the host's.
	HostPath: {
		Means: "the host has no working mount at the volume's path, so a replacement would fail to start, or write to the node's disk", Person: true,
		Steps: []Step{
			{Do: "restart the daemon to whose mount the volume is a link; if the driver does that for a new pod, set restores: missing for it", If: hasFault(func(f fault.Fault) bool { return f.Supply == fault.BrokenLink })},
			{Do: "see to the container that runs the daemon", Command: describePod, If: hasFault(fault.Fault.InEmptyDir)},
			{Do: "start the daemon again on node <node>"},
		},
	},
	HostPathNotListed: {
		Means: "the host's path works again, but is not in hostPaths, and the pod is not annotated " + Annotation + ": " + AnnotationDelete, Person: true,
		Steps: []Step{{Do: "add its path to config.hostPaths, so that every pod with a dead mount there is replaced", Command: HelmUpgrade + "--set-json config.hostPaths=<host-paths>"}},
	},
	BareHostPath: {
		Means: "it has the directory beneath the host's mount point, so what it writes there is on the node's disk", Person: true,
		Steps: []Step{{Do: "copy out what lies beneath <host-point> on node <node>, see that the daemon has mounted there, and delete the pod"}},
	},
	AutomounterGone: {
		Means: "it has the root of an automounter that has gone, so nothing is mounted below that any more", Person: true,
		Steps: []Step{{Do: "once the automounter runs on the node, delete the pod", Command: deletePod}},
	},

	// The API server refuses.
	EvictionRefused: {
		Means: "its eviction was refused and will be tried again", Person: true,
		Steps: []Step{
			{Do: "relax its PodDisruptionBudget, or give that unhealthyPodEvictionPolicy: AlwaysAllow", Command: kubectl + "get poddisruptionbudgets"},
			{Do: "have the agents ignore all budgets", Command: HelmUpgrade + "--set config.method=delete"},
		},
	},
	APIRefused: {
		Means: "the API server refuses or fails a request that healing needs", Person: true,
		Steps: []Step{{Do: "mend the RBAC, webhook or API server that its explanation names"}},
	},
}
