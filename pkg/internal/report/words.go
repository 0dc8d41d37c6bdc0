package report

import (
	"fmt"
	"slices"
	"strings"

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
		if f.HostPath != "" {
			volume += fmt.Sprintf(" at the host's path %.200q", f.HostPath)
		}
		switch {
		case f.State == fault.Missing && f.Detail != "" && !f.Plug:
			sentences = append(sentences, fmt.Sprintf("Volume %.100q of driver %.70q is a plain directory on the node's disk: nothing was mounted at its staging path. "+
				"If the driver means that (%s), list it under drivers.exclude.", f.Name, f.Volume.Driver, f.Detail))
		case f.Where == fault.Overlaid:
			sentences = append(sentences, volume+" was repaired by its driver, but would be dead again once another of its pods has gone.")
		case f.State == fault.Missing:
			sentences = append(sentences, volume+" has become a plain directory: what the pod writes there does not reach the volume.")
		case f.Plug:
			sentences = append(sentences, volume+" is dead: its staging mount was gone, and fusewatch has put a dead mount in its place.")
		case f.State == fault.Dead:
			sentences = append(sentences, fmt.Sprintf("%s is dead: %s (seen by %s).", volume, f.Cause, f.Trigger))
		default:
			sentences = append(sentences, fmt.Sprintf("%s is %s: %s.", volume, f.State, f.Detail))
		}
	}
	return strings.Join(sentences, " ")
}

const sharedAdvice = " If the driver starts a new daemon once the volume has left the node, set its holdUntil in driverSettings."

// remedy is empty where the verdict says it all, and otherwise begins with a space.
func remedy(c policy.Case, node string) string {
	reason, origin := c.Verdict.Reason, c.Faults[0].Origin
	switch {
	case reason == policy.DryRun, reason == policy.PlainDirectory:
		return ""
	case reason == policy.HostPath, reason == policy.BareHostPath, c.Faults[0].Kind == fault.HostPath:
		return hostRemedy(c, node)
	case len(c.Stagings) > 0 && c.Stagings[0].DriversOwn:
		return releaseRemedy(c.Stagings[0], node)
	case len(c.Stagings) > 0:
		return restageRemedy(c.Stagings, node)
	case reason == policy.NotHelping && origin != "":
		return fmt.Sprintf(" New pods get the dead mount at %q. Restart its daemon or the driver's pod on node %s, or run there: %s", origin, node, unmountCommand(origin)) + " ." + sharedAdvice
	case reason == policy.NotHelping:
		return fmt.Sprintf(" New pods get the same dead mount. Restart the driver's pod on node %s.", node) + sharedAdvice
	default:
		return ""
	}
}

// hostRemedy says what would heal a pod's hostPath or local volume, as the host's path is now.
func hostRemedy(c policy.Case, node string) string {
	restart := fmt.Sprintf(" Start the daemon again on node %s.", node)
	for _, f := range c.Faults {
		switch {
		case f.Kind != fault.HostPath:
		case f.State == fault.Missing:
			return fmt.Sprintf(" Copy out what lies beneath %.200q on node %s, see that the daemon has mounted there, and delete the pod.", f.HostPoint, node)
		case f.State != fault.Dead:
		case f.Supply == fault.Fresh:
			if c.Verdict.Reason != policy.HostPath {
				return " The host's path works again, so a new pod would get a working mount."
			}
		case f.Supply == fault.Bare:
			return restart + " Until then a new pod would write to the node's disk. After that, deleting the pod heals it, which the agent does under hostPaths or the delete annotation."
		default:
			return restart + " After that, deleting the pod heals it, which the agent does under hostPaths or the delete annotation."
		}
	}
	return ""
}

// releaseRemedy is for a driver that keeps a dead mount for as long as the node has a use for the volume.
func releaseRemedy(s fault.Staging, node string) string {
	text := fmt.Sprintf(" To heal it by hand: kubectl cordon %[1]s; delete every pod there that uses the volume; wait until they are gone, and any VolumeAttachment of it too; ", node)
	if s.Path != "" {
		text += "if the driver's mount is still there, run on the node: " + unmountCommand(s.Path) + " ; "
	}
	return text + "kubectl uncordon " + node + "."
}

// restageRemedy serves drivers that leave the dead mount behind, and those that remember a volume which they have failed to unstage.
func restageRemedy(stagings []fault.Staging, node string) string {
	var paths []string
	for _, s := range stagings {
		if s.Path != "" {
			paths = append(paths, s.Path)
		}
	}
	return fmt.Sprintf(" To heal it by hand: kubectl cordon %[1]s; delete every pod there that uses the volume, and wait until they are gone; "+
		"if the staging path is still mounted, run on the node: %[2]s ; restart the driver's pod on the node; kubectl uncordon %[1]s.", node, unmountCommand(paths...))
}

func teardownRemedy(t *policy.Teardown, whyNot, node string) string {
	if t == nil {
		return ""
	}
	if whyNot != "" {
		whyNot = " The agent has not done so: " + whyNot + "."
	}
	if dead := t.Of(fault.DeadMount); len(dead) > 0 {
		var paths []string
		for _, leftover := range dead {
			paths = append(paths, leftover.Path)
		}
		return fmt.Sprintf(" A dead mount may be in the way.%s Once its containers have stopped, run on node %s: %s", whyNot, node, unmountCommand(paths...))
	}
	if empty := t.Of(fault.EmptyTarget); len(empty) > 0 {
		return fmt.Sprintf(" The driver may need something to unmount.%s If so, run on node %s: mount -t tmpfs -o ro none %s", whyNot, node, shellQuote(empty[0].Path))
	}
	return ""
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
	if f.Supply == fault.Bare {
		text += " Data loss: nothing is mounted on the staging directory, so a new pod may write to the node's disk."
	}
	if f.DriversOwn {
		return text + releaseRemedy(f.Staging, node)
	}
	return text + restageRemedy([]fault.Staging{f.Staging}, node)
}

func describeChange(change fault.MountChange) string {
	switch change.Action {
	case fault.PlugStaging:
		return fmt.Sprintf("Nothing was mounted at %q, so a dead mount was put there: a new pod fails to start, and does not write to the node's disk.", change.Path)
	case fault.PlugTarget:
		return fmt.Sprintf("kubelet could not unpublish %q with nothing mounted there, so an empty file system was put there for the driver to unmount.", change.Path)
	default:
		return fmt.Sprintf("The mount at %q served no running container and was in kubelet's way, so it was detached.", change.Path)
	}
}

func unmountCommand(paths ...string) string {
	command := "umount -l"
	for _, path := range paths {
		command += " " + shellQuote(path)
	}
	return command
}

// shellQuote makes one word of a path, with nothing in it that a shell or a terminal would act on.
func shellQuote(path string) string {
	plain := func(b byte) bool { return b >= ' ' && b <= '~' && b != '\'' && b != '\\' }
	var escaped strings.Builder
	for _, b := range []byte(path) {
		if plain(b) {
			escaped.WriteByte(b)
		} else {
			fmt.Fprintf(&escaped, `\%03o`, b)
		}
	}
	if escaped.Len() == len(path) {
		return "'" + path + "'"
	}
	return "$'" + escaped.String() + "'"
}
