package incident

import (
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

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
	// A pod that goes within unansweredTime of a request with no answer counts as removed by the agent.
	unansweredTime = policy.LateCommitTime + 10*time.Second
	// settleTime is how long a mount must have worked to count.
	settleTime = time.Second
	// After arrivalTime with no replacement here, there may be one on another node.
	arrivalTime = 30 * time.Second
	// A replacement gets mountTime to have its volume mounted, and startTime to start.
	mountTime, startTime = time.Minute, 5 * time.Minute
	// A volume's deaths within episodeTime are one line of the history.
	episodeTime = 2 * time.Second
	// kubelet reports how a daemon's container has ended within causeTime.
	causeTime = time.Minute
	// containerPoll is how often a replacement's container is searched for a host mount.
	containerPoll = 2 * time.Second
)
