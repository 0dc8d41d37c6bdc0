package detect

import "time"

const (
	// Deaths show in fusectl, so a healthy daemon is only asked now and then, to
	// find hangs. A probe's cost grows with the node's mounts, so on a large node
	// the daemons take turns in groups. Probing a group at once saves wake-ups.
	scansPerProbe = 6
	probeGroup    = 200

	// Reading mount tables is the agent's main cost on a busy node. Surveys get
	// one part in surveyShare of its time, apart from an occasional surveyBurst.
	surveyShare = 5
	surveyBurst = 100 * time.Millisecond
	// After a death, containers' tables are read once the deletions have had the processor.
	surveyAfterDeath = 50 * time.Millisecond
	// A survey gives way to a repair or a burst of deletions for at most yieldTime.
	yieldTime = 500 * time.Millisecond
	// A teardown of an unknown connection means that the tables are behind. A burst of them gets one survey.
	surveyAfterStranger = 10 * time.Millisecond

	// eBPF's event is in the ring before fusectl shows a death, and names the cause. This bounds the wait for a lost one.
	teardownPatience = 100 * time.Millisecond
	// A connection can end this long before a survey first comes across it.
	teardownLead = 2 * time.Second
	// A dying daemon fails the requests in flight this long before its connection ends, at most.
	dyingTime = 50 * time.Millisecond
	// During a burst of deaths, a snapshot is published this often, so that deletions start before the last probe.
	// On a large node, it is after burstShare times as long as the last one took.
	burstPublishing, burstShare = 2 * time.Millisecond, 4
	// From manyDeaths on, one copy of all pods' mounts costs less than one for each probe.
	manyDeaths = 8

	// A container has started at most containerStartTime after its image was mounted.
	// Until then, the users of host mounts are looked for every censusPause.
	containerStartTime = 5 * time.Second
	censusPause        = 2 * time.Second
	// While a mount stays dead and none changes, all containers are read again after viewAge.
	// That is for a runtime whose mounts do not show in the host's table.
	viewAge = 5 * time.Minute
	// A systemd unit that is set to unmount its daemon's mount point has done so within supervisorTime of the death.
	supervisorTime = 3 * time.Second
	// A daemon that unmounts its own staging mount ends within unmountingTime of that.
	unmountingTime = time.Second
	// While something else holds a hung connection that is mounted nowhere, the pause before the next search doubles between these.
	firstRelease, lastRelease = time.Second, time.Minute

	// A new connection's daemon is looked for after daemonDelay, which leaves the processor to a repair or a pod's start.
	// The next search waits daemonShare times as long as the last one took, up to longestDaemonPause.
	daemonDelay, daemonShare, longestDaemonPause = 100 * time.Millisecond, 50, 10 * time.Second
	// The preflight counts a process as keeping a mount if it has a file there twice, keeperPause apart.
	keeperPause = 50 * time.Millisecond

	// A survey waits this long for new drivers' answers, so that the first verdicts rest on them.
	discoveryPatience = 500 * time.Millisecond
	// A recheck calls the driver of a broken volume if its last answer is older than this.
	answerAge = 2 * time.Second
)
