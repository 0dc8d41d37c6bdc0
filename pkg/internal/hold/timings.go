package hold

import "time"

const (
	// A node is held for at most budget in any window.
	budget = 5 * time.Minute
	window = 30 * time.Minute

	requestTimeout = 5 * time.Second
	// A failed request is tried again after retryPause, and one that is denied or has no effect after refusalPause.
	retryPause   = 500 * time.Millisecond
	refusalPause = 5 * time.Second
	// While the taint is on or wanted, the Node is read every checkPause.
	checkPause = time.Second
	// The taint's deadline is a little later than the work's, so that a slow write needs no second one.
	deadlineSlack = 3 * time.Second
	// While no taint is on or wanted, a failed read or watch is tried again after a pause that doubles from firstIdleRetry.
	// An API server that is starting denies requests for a moment. With restaging off it does for good, so denials go up to noRightsPause.
	firstIdleRetry = time.Second
	noRightsPause  = 10 * time.Minute
)

// Turns.
const (
	// A Lease is renewed every renewalPause. No taint is put on with less than two requests' time of it left.
	leaseDuration = 30 * time.Second
	renewalPause  = 10 * time.Second
	turnValidity  = leaseDuration - 2*requestTimeout
	// A node that waits tries leasesTried Leases at a time, with a pause that doubles between these two.
	leasesTried                   = 2
	firstTurnPause, lastTurnPause = 100 * time.Millisecond, 4 * time.Second
	// The fleet's nodes are counted again after countValidity.
	countValidity = time.Minute
	// A node whose agent has not come back counts against the limit until abandonedAfter its taint's deadline.
	abandonedAfter = 90 * time.Second
	// A node that could not be tainted for taintTime leaves the turns to other nodes for yieldTime.
	taintTime, yieldTime = 10 * time.Second, time.Minute
	// giveBackTime is for an agent that is stopping.
	giveBackTime = time.Second
)
