package heal

import (
	"time"
)

// Requests.
const (
	requestTimeout = 10 * time.Second
	// A failed request is tried again after a pause that doubles from firstRetry to lastRetry.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 5 * time.Second
	// maxRetryAfter caps the pause that a busy API server may ask for.
	maxRetryAfter = 30 * time.Second
	// A pod that is not terminating this long after its removal was accepted is removed again.
	removalCheck = 10 * time.Second
	// While a burst of deletions lasts, which is asked every burstPoll, passes are burstPause apart, or burstShare times as long as one takes.
	burstPause, burstPoll, burstShare = 30 * time.Millisecond, 3 * time.Millisecond, 8
	// Only a pass stops the deletions that are queued, as for a pause.
	longestBurstPause = 200 * time.Millisecond
	// Incidents are followed up and the journal is written during a burst too, but only after burstPatience.
	burstPatience = time.Second
	// A readiness gate changes once the pod's state has lasted for gateDelay.
	gateDelay = time.Second
	// The journal follows a change after journalDelay, so that a burst is one write.
	journalDelay = 100 * time.Millisecond
)

// Polls, for what neither the kernel nor the API server announces.
const (
	syncPoll     = 50 * time.Millisecond  // the first list of pods
	unstagePoll  = 25 * time.Millisecond  // an unstage, while the node is closed for it
	driverPoll   = 200 * time.Millisecond // a driver's return, while a pod waits for it
	foldersPoll  = 500 * time.Millisecond // kubelet's records of pods, or a process that may let go of a dead mount
	stoppingPoll = 2 * time.Second        // a terminating pod's last process
	slowPoll     = 5 * time.Second        // any of these, once a person has been told
	outcomePoll  = 100 * time.Millisecond // open incidents
)

// Restages and teardowns.
const (
	// The trial removals are repeated if the node's turn has taken longer than promptTurn.
	promptTurn = time.Second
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
	// A step that fails is tried again after changePause, and a teardown's changeTries times.
	changePause = time.Second
	changeTries = 10
	// A teardown that has failed begins again after teardownPause.
	teardownPause = 5 * time.Minute
)

// Mount work.
const (
	// maxHelpers bounds the helpers of all jobs. Each is a process within the agent's memory limit.
	// Repairs can take a minute, so they leave one to the clears, for which a taint may be waiting, and to swaps after kubelet's publish.
	// A clear mostly reads the mount table, which each other clear puts out of date, so more of those gain nothing.
	maxHelpers, maxRepairs, maxChanges = 4, 3, 2
	// A repair's helper has repairTime, of which its calls to the driver may take 45 s.
	repairTime = time.Minute
	// A failure that may pass, as any of a driver's may, is tried again after one part in repairShare of the time
	// that it has lasted, from firstRetry up to repairPause. It counts after repairPatience.
	repairShare, repairPause, repairPatience = 10, 500 * time.Millisecond, 20 * time.Second
	// kubelet is prompted to publish again every promptPause, and gets kubeletPatience, as the agent's own calls do. Unprompted, it syncs a pod every 60 to 90 s.
	promptPause, kubeletPatience, kubeletsLongestSync = 5 * time.Second, 45 * time.Second, 100 * time.Second
	// After promptRemounts whose daemons have not lasted, the next waits: from firstRemountPause, doubling up to lastRemountPause.
	promptRemounts                      = 5
	firstRemountPause, lastRemountPause = time.Second, time.Minute
	// A volume that a job has worked on is guarded whatever the settings say, until it is mounted again or has been absent for baredTime.
	baredTime = 10 * time.Minute
	// A drill waits drillPatience for its pod and its connection to be known.
	drillPatience = 5 * time.Second
	// A remount that lacks a Secret calls no driver, and a person may grant that at any moment. So it waits for grantPause at most.
	grantPause = 30 * time.Second
	// The guard waits syncPatience for the first list of pods.
	syncPatience = time.Second
)

// Shutdown. Together these stay within the chart's grace period.
const (
	// An agent that is stopped during a hold waits successorTime for the pod that will take over.
	successorTime = 2 * time.Second
	// With none, it takes up to windDownTime to plug and to release the node.
	windDownTime = 3 * time.Second
	// Requests and helpers that are under way then get drainTime, and the last plugs leaveTime.
	drainTime, leaveTime = 2 * time.Second, time.Second
)
