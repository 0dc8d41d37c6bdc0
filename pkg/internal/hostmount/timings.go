package hostmount

import "time"

const (
	// exitTime bounds the wait for a helper that has been killed.
	exitTime = 100 * time.Millisecond
	// The next spare helper starts after sparePause, which leaves the processor to what follows a job.
	sparePause = time.Second
	// While a call to publish lasts, a target that containers may follow is looked at every mountPoll.
	mountPoll = 2 * time.Millisecond
	// A remount's calls together get callsTime, which leaves the helper time for its swaps. Some drivers start a pod in one.
	callsTime = 45 * time.Second
	// A remount begins no further target after publishingTime, so that the last has time left. The next remount takes the rest.
	publishingTime = 10 * time.Second
	// A new daemon gets answerTime for its first answer. Some reach their back end before they give one.
	answerTime = 10 * time.Second
)
