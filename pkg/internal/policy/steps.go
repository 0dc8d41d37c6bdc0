package policy

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Step is one way for a person to get a pod a working mount. A word in angle brackets stands for a value, which
// package advice fills in. The step is left out for a pod that has no such value.
type Step struct {
	Do string
	// OnNode is run as root on the pod's node. Command follows, on the operator's machine.
	OnNode, Command string
	// If is nil for a step that suits every pod.
	If func(Case) bool
}

// HelmUpgrade is to be run in the checkout, with a value to set.
const HelmUpgrade = "helm -n <agents> upgrade <release> deploy/chart --reuse-values "

const (
	kubectl        = "kubectl -n <namespace> "
	deletePod      = kubectl + "delete pod <pod> --wait=false"
	annotatePod    = kubectl + "annotate pod <pod> --overwrite " + Annotation + "="
	annotateDelete = "annotate its template " + Annotation + "=" + AnnotationDelete
)

// Pack is the command that archives a directory. It overwrites nothing, since a second try may find the directory gone.
func Pack(directory, name string) string {
	return "(set -C; tar -C " + directory + " -cf - . >" + name + ".tar)"
}

// RepairSteps come before any reason's own, since a repair in place loses least.
var RepairSteps = []Step{
	{
		Do: "let the agents read the volume's Secret, so that they can repair it in place",
		Command: "kubectl -n <secret-namespace> create role <grant> --verb=get --resource=secrets --resource-name=<secret> && " +
			"kubectl -n <secret-namespace> create rolebinding <grant> --role=<grant> --serviceaccount=<account>",
	},
	{Do: "set config.repair=fallback, so that it is repaired in place", Command: HelmUpgrade + "--set config.repair=fallback", If: func(c Case) bool { return c.Unrepaired == RepairIsOff }},
}

// AgentAtWork is for a pod that needs no person yet.
var AgentAtWork = []Step{{Do: "wait: the agent is at work"}}

// Overdue is for a pod on which the agent has been at work for too long.
var Overdue = []Step{{Do: "read its Events for what has failed; the agent keeps trying", Command: describePod}, UnblockByHand}

// UnblockByHand comes after any reason's own steps.
var UnblockByHand = Step{Do: "unmount the dead mount that keeps its container from starting", OnNode: "umount -l <blocking-mount>"}

// KeepThePod is for a pod that would be replaced, since its repair in place would be declined or would not be enough.
var KeepThePod = Step{Do: "annotate its template " + Annotation + "=" + AnnotationRepair + " to keep the pod, or =" + AnnotationDelete + " to accept that"}

var (
	packEmptyDirs  = Pack("<empty-dirs> --one-file-system", "<saved>") // a sidecar may have mounted a bucket there
	saveManifest   = "(set -C; " + kubectl + "get pod <pod> -o yaml ><saved>.yaml) && " + annotatePod + AnnotationDelete
	copyEphemeral  = Step{Do: "copy out what it needs of its generic ephemeral volume, before any other step", If: hasEphemeral}
	saveAndReplace = []Step{
		copyEphemeral,
		{Do: "save its emptyDirs, and have it replaced", OnNode: packEmptyDirs, Command: annotatePod + AnnotationDelete},
		{Do: "have it replaced, which loses its memory and its local data", Command: annotatePod + AnnotationDelete},
	}
	allowRepair = Step{Do: "let the agent repair it in place", Command: annotatePod + AnnotationRepair}
	readHistory = Step{Do: "find out why the daemon keeps dying; the agent tries again", Command: "fusewatch status --history --agent-namespace <agents> --node <node>"}
	describePod = kubectl + "describe pod <pod>"
	listPods    = "kubectl get pods -A --field-selector spec.nodeName=<node>"

	replaceDriver = Step{Do: "delete the driver's pod, which ends any other daemon in it", Command: "kubectl -n <driver-namespace> delete pod <driver-pod> --wait=false"}
	// removeOrigin has no command to paste: a driver that binds a dead mount would bind the bare directory too, and the guard does not know that one.
	removeOrigin = Step{
		Do: "if a cordon keeps all of its users away, remove the dead mount that new pods get: kubectl cordon <node>; run on the node: umount -l <origin> ; " +
			"have the driver mount there again, as by restarting its pod; kubectl uncordon <node>",
		If: func(c Case) bool { return !isStaged(c) && !c.Pod.PassesTaint && c.Pod.Owner.Kind != "DaemonSet" },
	}

	mendDaemon = []Step{
		{Do: "read the log of its daemon <daemon>, and check the back end", Command: "kubectl -n <daemon-namespace> logs <daemon-pod> --all-containers --tail=50", If: isUnanswered},
		{Do: "check its daemon <daemon> and the back end", If: func(c Case) bool {
			return isUnanswered(c) && (c.Faults[0].Daemon == nil || c.Faults[0].Daemon.Pod == "")
		}},
		{Do: "kill the daemon, which loses what it has not written; with config.abortHungAfter, the agent ends such connections", OnNode: "grep -qxFe <daemon-name> /proc/<daemon-pid>/comm && kill -KILL <daemon-pid>", If: isUnanswered},
	}
)

// ByHand is for a volume whose new pods would get its dead mount.
var ByHand = []Step{
	{
		Do: "restage it by hand: kubectl cordon <node>; delete every pod there that uses the volume, and wait until they are gone; " +
			"if the staging path is still mounted, run on the node: umount -l <stagings> ; restart the driver's pod there; kubectl uncordon <node>",
		If: func(c Case) bool { return !driverKeepsMount(c) && !isHeldBack(c) },
	},
	{
		Do: "have the driver let go: kubectl cordon <node>; delete every pod there that uses the volume; wait until they are gone, and any VolumeAttachment of it too; " +
			"unmount what is left of the driver's own mount; kubectl uncordon <node>",
		If: func(c Case) bool { return driverKeepsMount(c) && !isHeldBack(c) },
	},
}

// isHeldBack reports whether deleting every pod of the volume would lose what one of them is spared for.
func isHeldBack(c Case) bool {
	return slices.ContainsFunc(c.InTheWay, func(o Obstacle) bool {
		return slices.Contains([]Reason{LocalData, Protected, RepairOnly, PlainDirectory}, o.Why.Reason)
	})
}

func driverKeepsMount(c Case) bool { return len(c.Stagings) > 0 && c.Stagings[0].DriversOwn }

func hasEphemeral(c Case) bool { return c.Pod.Ephemeral != "" }

func isStaged(c Case) bool { return len(c.Stagings) > 0 }

func isUnanswered(c Case) bool { return len(c.Faults) > 0 && !c.Faults[0].State.Lost() }

func hasFault(match func(fault.Fault) bool) func(Case) bool {
	return func(c Case) bool { return slices.ContainsFunc(c.Faults, match) }
}
