package report

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// describedFaults is how many of a pod's faults an Event describes.
const describedFaults = 3

// describe says in a sentence or three what is wrong with a pod's volumes. Text from outside is quoted.
func describe(faults []fault.Fault) string {
	var sentences []string
	// One host mount often comes as several volumes, as lxcfs does.
	faults = slices.CompactFunc(slices.Clone(faults), func(a, b fault.Fault) bool {
		return a.Kind == fault.HostPath && b.Kind == fault.HostPath && a.ID == b.ID && a.HostPoint == b.HostPoint
	})
	for _, f := range faults[:min(describedFaults, len(faults))] {
		volume := fmt.Sprintf("FUSE volume %.100q", f.Name)
		if f.Volume.Driver != "" {
			volume += fmt.Sprintf(" of driver %.70q", f.Volume.Driver)
		}
		if f.HostPath != "" && !f.InEmptyDir() {
			volume += fmt.Sprintf(" at the host's path %.200q", f.HostPath)
		}
		switch {
		case f.State == fault.Missing && f.Detail != "" && !f.Plug:
			sentences = append(sentences, fmt.Sprintf("Volume %.100q of driver %.70q is a plain directory on the node's disk: nothing was mounted at its staging path. "+
				"If the driver means that (%s), list it under drivers.exclude.", f.Name, f.Volume.Driver, f.Detail))
		case f.Where == fault.InDriver:
			sentences = append(sentences, fmt.Sprintf("The mount that driver %.70q has at %.200q in its own pod, and from which it serves its volumes, is dead: %s (seen by %s).", f.Volume.Driver, f.Path, f.Cause, f.Trigger))
		case f.Where == fault.Overlaid:
			sentences = append(sentences, volume+" was repaired by its driver, but would be dead again once another of its pods has gone.")
		case f.SetAside:
			sentences = append(sentences, fmt.Sprintf("%s has become a plain directory: what the pod writes there goes to %.400q on the node.", volume, f.Directory))
		case f.State == fault.Missing && f.Nested:
			sentences = append(sentences, volume+" has been unmounted: what the pod writes there does not reach it.")
		case f.State == fault.Missing:
			sentences = append(sentences, volume+" has become a plain directory: what the pod writes there does not reach the volume.")
		case f.Plug && f.Kind == fault.HostPath:
			sentences = append(sentences, volume+" is dead: the container has the empty file system that fusewatch has put there for the daemon to mount on.")
		case f.Plug:
			sentences = append(sentences, volume+" is dead: its mount was gone, and fusewatch has put a dead mount in its place, or made the directory immutable.")
		case f.State == fault.Dead:
			sentences = append(sentences, fmt.Sprintf("%s is dead: %s (seen by %s).", volume, f.Cause, f.Trigger))
		default:
			sentences = append(sentences, fmt.Sprintf("%s is %s: %s.", volume, f.State, f.Detail))
		}
	}
	return strings.Join(slices.Compact(sentences), " ")
}

// whyUnrepaired is empty, or begins with a space. That repair is off is left to the next step.
func whyUnrepaired(c policy.Case) string {
	if c.Unrepaired == "" || c.Unrepaired == policy.RepairIsOff {
		return ""
	}
	return " It is not repaired in place: " + c.Unrepaired + "."
}

func describeTaint(volumes []fault.Volume, deadline time.Time) string {
	more := ""
	if len(volumes) > 1 {
		more = fmt.Sprintf(", along with %d more", len(volumes)-1)
	}
	return fmt.Sprintf("The node has the taint %s and takes no new pods, while FUSE volume %.100q of driver %.70q is mounted again%s. The deadline is %s.",
		policy.Taint, volumes[0].Handle, volumes[0].Driver, more, deadline.UTC().Format(time.RFC3339))
}

func describeFailure(f Restage, node string) string {
	text := fmt.Sprintf("FUSE volume %.100q of driver %.70q was not staged again before the hold on node %s ended", f.Volume.Handle, f.Volume.Driver, node)
	var left []string
	for _, pod := range f.Left {
		left = append(left, pod.String())
	}
	switch {
	case len(left) > 0:
		text += ": these pods still want it: " + strings.Join(left, ", ") + "."
	case len(f.Pods) > 0:
		text += ": kubelet has not unmounted it from every pod."
	case f.Supply == fault.Retained:
		text += ": a pod of it is still terminating, or it is still attached to the node."
	case f.Supply == fault.DeadShared && !f.Condition.Plug && !f.MayChange:
		text += ": the dead mount is still there, and " + policy.Verdict{Reason: policy.ClearingOff}.String() + "."
	default:
		text += ": kubelet has not unstaged it; its log and the driver's say why."
	}
	if f.Err != nil {
		text += " Changing the mount failed: " + pods.Quote(f.Err) + "."
	}
	return text
}

func (r *Reporter) describeLeft(left fault.LeftBehind) (items []string) {
	for _, folder := range left.SetAside {
		items = append(items, "Files that were set aside. To fetch them, run on the node: "+advice.Fetch(folder))
	}
	for _, seal := range left.Seals {
		items = append(items, "A sealed directory, which keeps its pod from ending. Once the pod is deleted, run on the node: "+advice.Unseal(seal.Path))
	}
	for _, plug := range left.Plugs {
		if plug.Pod == "" {
			items = append(items, "A plug on a staging path, on which new pods fail to start. Once no pod on the node uses the volume, run there: "+advice.Unmount(plug.Path))
		} else if pod := r.Advisor.Pods.Get(plug.Pod); pod != nil && !pod.Terminating() {
			items = append(items, fmt.Sprintf("A plug on volume %.100q of pod %s, whose containers cannot start on it. Delete the pod.", plug.Name, pod))
		} else {
			items = append(items, "A plug in the folder of a pod that was deleted. If it stays, run on the node: "+advice.Unmount(plug.Path))
		}
	}
	return items
}

func describeChange(change fault.MountChange, node string) string {
	switch change.Action {
	case fault.PlugStaging:
		return fmt.Sprintf("Nothing was mounted at %q, so a dead mount was put there: a new pod fails to start, and does not write to the node's disk.", change.Path)
	case fault.PlugTarget:
		return fmt.Sprintf("The volume was not mounted at %q, so a dead mount was put there: a container fails to start, and does not write to the node's disk.", change.Path)
	case fault.SetAside:
		return fmt.Sprintf("The directory %q was on the node's disk in place of a FUSE volume, so what was written there is not in the volume. "+
			"It is now %q, and stays until you remove it. To fetch it, run on node %s: %s", change.Path, change.To, node, advice.Fetch(change.To))
	case fault.Unblock:
		return fmt.Sprintf("The dead mount at %q kept its daemon's container from starting, so an empty file system with no room was put in its place, for the daemon to mount on.", change.Path)
	case fault.Fill:
		return fmt.Sprintf("kubelet could not unpublish %q with nothing mounted there, so an empty file system was put there for the driver to unmount.", change.Path)
	default:
		return fmt.Sprintf("The mount at %q served no running container and was in kubelet's way, so it was detached.", change.Path)
	}
}
