package heal

import "time"

// Requests.
const (
	requestTimeout = 10 * time.Second
	// A failed request is tried again after a pause that doubles from firstRetry to lastRetry.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 5 * time.Second
	// maxRetryAfter caps the pause that a busy API server may ask for.
	maxRetryAfter = 30 * time.Second
	// A removal that got no answer is taken to be able to commit for this long after it was sent.
	// None is sent for a staged volume with less of the hold left, and a hold that ends early waits for it.
	lateCommitTime = 15 * time.Second
	// A pod that is not terminating this long after its removal was accepted is removed again.
	removalCheck = 10 * time.Second
	// In a burst, a pass for each answer would take the processor from the deletions.
	burstPause = 3 * time.Millisecond
)

// Polls, for what neither the kernel nor the API server announces.
const (
	syncPoll     = 50 * time.Millisecond  // the first list of pods
	unstagePoll  = 25 * time.Millisecond  // an unstage, while the node is closed for it
	driverPoll   = 200 * time.Millisecond // a driver's return, while a pod waits for it
	foldersPoll  = 500 * time.Millisecond // kubelet's records of pods, during a hold
	stoppingPoll = 2 * time.Second        // a terminating pod's last process
	slowPoll     = 5 * time.Second        // any of these, once a person has been told
	outcomePoll  = 100 * time.Millisecond // open incidents
)

// The phases of work.
const (
	// A hold begins only if the driver has answered a call within answerAge.
	answerAge = 5 * time.Second
	// kubelet unstages a volume within 100 ms of its last pod, and unmounts a stopped pod's volumes as fast.
	// A dead mount that is still there after these times is in its way.
	unstageTime = 2 * time.Second
	unmountTime = 3 * time.Second
	// kubelet's pause after a failure doubles from half a second, so it is about as long as the
	// failures have lasted. A retry is waited for that long and retryMargin, up to maxQuiet.
	retryMargin = 5 * time.Second
	maxQuiet    = 15 * time.Second
	// kubeletsLongestPause is a little above the cap on that doubling.
	kubeletsLongestPause = 130 * time.Second
	// A mount change that fails is tried again every changePause. A teardown's clear, and the plug
	// after a remount, are given up after clearTime; a restage's or a teardown's plug after plugTime.
	changePause = time.Second
	clearTime   = 10 * time.Second
	plugTime    = 30 * time.Second
	// A teardown that has failed begins again after teardownPause.
	teardownPause = 5 * time.Minute
	// A node that could not be tainted in its turn leaves the turns to other nodes for yieldTime.
	yieldTime = time.Minute
	// budgetPause is how often a restage that does not fit in the node's budget is considered again.
	budgetPause = 10 * time.Second
)

// Repairs in place.
const (
	// A remount gets taintTime for the taint, and remountTime for all of its calls. Some drivers start a pod in one.
	taintTime   = 10 * time.Second
	remountTime = 45 * time.Second
	// remountHold is the longest that a remount may keep the node tainted.
	remountHold = taintTime + remountTime + clearTime
	// A pod that has not been reattached this long after its remount goes by what the mount tables show.
	remountedTime = 30 * time.Second
	// Failures that may pass count as one that does not after repairPatience.
	repairPatience = 20 * time.Second
	// A process that keeps a dead mount is looked for again after holderPoll, and then less often.
	holderPoll = 500 * time.Millisecond
	// After promptRemounts whose daemons have not lasted for stableTime, the next waits: from firstRemountPause, doubling up to lastRemountPause.
	promptRemounts                      = 5
	firstRemountPause, lastRemountPause = time.Second, time.Minute
	// maxHelpers bounds the remounts, and the reattaches, that run at once. Each is a process within the agent's memory limit.
	maxHelpers = 6
	// unsealWarning is how many attempts to lift seals fail before a warning. They take longer than another agent's remount.
	unsealWarning = 20
)

// Back-off.
const (
	// After promptRounds of deletions, the next waits: from firstBackoff, doubling up to maxBackoff.
	// A failed repair has the same pauses, and promptRounds also bounds the repair steps that have no effect.
	promptRounds = 3
	firstBackoff = 10 * time.Second
	maxBackoff   = 5 * time.Minute
	// A mount that lives this long after a round, and after its own start, shows that the round helped.
	stableTime = time.Minute
)

// Incidents.
const (
	// A pod that has waited for silenceLimit gets an Event, whatever it waits for.
	silenceLimit = 50 * time.Second
	// A pod whose mounts are cleared or plugged is stuck only helpedTeardownTime after its grace period.
	// kubelet tries again 16 and 32 s after its first failure, and on a busy node a plug misses the first of those.
	helpedTeardownTime = time.Minute
	// An Event whose particulars have changed is renewed, but not more often than renewalPause.
	renewalPause = 5 * time.Second
	// A daemon that hangs again within flapTime gets no second Event.
	flapTime = 5 * time.Minute
	// A pod leaves its Service once it has been broken for gateDelay. Most are deleted or repaired sooner.
	gateDelay = time.Second
	// settleTime is how long a mount must have worked to count.
	settleTime = time.Second
	// After arrivalTime with no replacement here, there may be one on another node.
	arrivalTime = 30 * time.Second
	// A driver gets restoreTime to mount an empty target, or a staging mount that it is said to restore for a replacement.
	restoreTime = 30 * time.Second
	// startTime is how long a replacement gets to have its volume mounted.
	startTime = 5 * time.Minute
	// Incidents are followed up during a burst of deletions too, but only after burstPatience.
	burstPatience = time.Second
)

// Shutdown. Together these stay within the chart's grace period.
const (
	// An agent that is stopped during a hold waits successorTime for the pod that will take over.
	successorTime = 2 * time.Second
	// With none, it takes up to windDownTime to plug and to release the node.
	windDownTime = 4 * time.Second
	// Requests under way then get drainTime to finish.
	drainTime = time.Second
)
