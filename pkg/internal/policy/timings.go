package policy

import (
	"slices"
	"time"
)

const (
	// TeardownTime is how long kubelet gets after a grace period to unmount and unstage.
	TeardownTime = 30 * time.Second
	// It gets crowdTime more for each crowd of pods that end at once. On two cores, 100 pods have taken it over 30 s.
	crowd, crowdTime = 10, 10 * time.Second
	// MaxHold is the longest that one restage may keep the node tainted.
	MaxHold = 2 * time.Minute
	// A driver gets RestoreTime to mount an empty target, or a bare staging directory for which a pod waits.
	RestoreTime = 30 * time.Second

	// A sidecar daemon also dies when its pod's work is done, some seconds before the API says so.
	completionWait = 10 * time.Second
	// An ordinary unstage may end the daemon before it unmounts, with the next pod already waiting.
	unstageTime = 5 * time.Second
	// A daemon that unmounts itself was told to stop, perhaps along with its
	// plugin, whose socket lingers. A restage begun then would have to be given up.
	pluginExitTime = 3 * time.Second
	// After each step of a driver's own repair, the next gets repairStepTime.
	repairStepTime = 20 * time.Second
	// A host's daemon that its supervisor restarts at once is not worth an Event of its own.
	hostPatience = 5 * time.Second
	// A process gets holderPatience to let go of a dead mount that its container no longer has.
	holderPatience = 5 * time.Second
	// A driver's sockets are found within discoveryTime of its first fault.
	discoveryTime = 5 * time.Second
	// StatusTime is within how long a container's end is in its pod's status. That has whole seconds, so a sidecar's end can seem sidecarLead early.
	StatusTime, sidecarLead = 3 * time.Second, 2 * time.Second
	// A plugin that ends along with its daemon has done so within driverExitTime, and kubelet starts it again.
	driverExitTime = time.Second
	// kubelet may stop a deleted pod's daemon up to informerLag before the agent hears of the deletion.
	informerLag = 500 * time.Millisecond
	// longAfter is beyond any wait that a user would configure.
	longAfter = 1000 * time.Hour
	// A driver that is merely restarting is not worth an Event.
	driverPatience = 30 * time.Second
	// A DaemonSet that has had no pod on the node for mounterMemory is taken to be gone for good.
	mounterMemory = 2 * time.Minute
	// Requests that fail without a denial are not worth an Event at first.
	apiPatience = 30 * time.Second
	// A plain directory is reported only once the guard has had guardTime to protect it.
	guardTime = time.Second

	// LateCommitTime is how long a removal that got no answer is taken to be able to commit.
	// None is sent for a staged volume with less of the hold left, and a hold that ends early waits for it.
	LateCommitTime = 15 * time.Second
	// No pod is deleted on a reading of the taint that is older than taintAge, which has room for one request to time out.
	taintAge = 7 * time.Second
	// budgetPause is how often a restage that does not fit in the node's budget is considered again.
	budgetPause = 10 * time.Second

	// After promptRounds of deletions, the next waits: from firstBackOff, doubling up to maxBackOff.
	promptRounds             = 3
	firstBackOff, maxBackOff = 10 * time.Second, 5 * time.Minute
	// StableTime is how long a mount must live after a remedy, and after its own start, to show that the remedy helped.
	StableTime = time.Minute
	// After notHelpingTime, deleting is tried again although nothing has changed.
	notHelpingTime = 24 * time.Hour
)

// Latest returns the later of two times.
func Latest(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

// Earliest returns the earlier of two times.
func Earliest(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
