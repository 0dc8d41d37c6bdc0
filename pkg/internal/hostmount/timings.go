package hostmount

import "time"

const (
	// tidyTime is how long a remount that has been told to stop gets to cover its paths.
	tidyTime = 2 * time.Second
	// exitTime bounds the wait for a helper that has answered, or has been killed.
	exitTime = 100 * time.Millisecond
	// A remount begins no further target after publishingTime, so that the last has time left. The next remount takes the rest.
	publishingTime = 10 * time.Second
	// A new daemon gets answerTime for its first answer. Some reach their back end before they give one.
	answerTime = 10 * time.Second
	// lockPoll is how often another agent's lock is tried.
	lockPoll = 20 * time.Millisecond
)
