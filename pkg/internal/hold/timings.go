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
	// While the taint is on or wanted, the Node is read every checkPause. No pod is deleted on a reading older than staleAfter.
	checkPause = time.Second
	staleAfter = requestTimeout + 2*checkPause
	// The taint's deadline is a little later than the work's, so that the agent that does the work is the one to end it.
	deadlineSlack = 3 * time.Second
	// A taint goes abandonedAfter its deadline, even if the agent cannot list its pods to judge it.
	// That is longer than client-go's longest pause between two lists.
	abandonedAfter = 90 * time.Second

	// These two matter only while the Node cannot be watched. The API server gives a request up after a minute.
	lateCommitTime = 2 * time.Minute
	unwatchedPause = time.Minute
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
	// giveBackTime is for an agent that is stopping.
	giveBackTime = time.Second
)
