package soak

import (
	"fmt"
	"strings"
)

// count is one kind of thing that can go wrong.
type count int

const (
	missedDeaths         count = iota // a workload that the repair mode promises to heal does not work again, or a pod does not end
	wrongDeletions                    // the pod was annotated or had a file, or its daemon was not killed
	failedUnmounts                    // an ordinary one, the driver's or the run's
	leftoverTaints                    // at the end
	diskWrites                        // a file lies beneath a target or a staging directory, or was set aside
	lostFiles                         // of an emptyDir, before the run removes the pod
	falseOutcomes                     // an Event calls a pod healed that has not worked since the death
	untoldPods                        // a pod stays broken with no Warning, other than for a hang, a deletion or a restart
	detachedMounts                    // a live mount goes from the target of a pod that is not terminating
	gainedRights                      // a container's mount has lost a restriction, shows another folder, or has gained propagation
	leakedMounts                      // one outlives its volume's pods, or is left beneath a repaired one
	leakedDaemons                     // one outlives its volume's pods
	immutableDirectories              // one stays so after its repair, or after its pods
	// Each of these is the agent's growth beyond its allowance.
	descriptors
	threads
	memoryKiB
	numberOfCounts
)

func (c count) String() string {
	return [numberOfCounts]string{
		"missed deaths", "wrong deletions", "failed unmounts", "leftover taints", "writes to the disk", "lost local files", "false outcomes",
		"untold pods", "detached live mounts", "gained rights", "leaked mounts", "leaked daemons", "immutable directories",
		"descriptors", "threads", "KiB of memory",
	}[c]
}

// Counts are what went wrong. In a good run, every one is zero.
type Counts [numberOfCounts]int

func (all Counts) String() string {
	var parts []string
	for c, n := range all {
		parts = append(parts, fmt.Sprint(n, " ", count(c)))
	}
	return strings.Join(parts, ", ")
}
