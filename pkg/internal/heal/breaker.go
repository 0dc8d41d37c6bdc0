package heal

import (
	"fmt"
	"maps"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// breaker stops kill loops. It counts rounds of deletions for each workload or staged volume.
type breaker map[subject]*history

// subject is a workload, or else a staged volume.
type subject struct {
	workload string
	volume   fault.Volume
}

type history struct {
	rounds      int
	last, asked time.Time
	// connection is the dead one that the last round was for, and repeats is how many rounds in a row have found it still there.
	connection uint64
	repeats    int
	setting    setting
}

// setting is what could make another round on the same dead connection go better than the last.
type setting struct {
	config                      *config.Config
	driverStarted, mounterReady int64
	origin                      string
}

// round is a deletion or a hold that the breaker is asked about.
type round struct {
	subject subject
	born    time.Time // the pod's arrival; zero for a volume, each of whose holds is a round
	dead    fault.Condition
	setting setting
}

func (h *Healer) settingOf(volume fault.Volume) setting {
	p := &h.pass
	return setting{config: p.Config, driverStarted: p.Snapshot.Drivers[volume.Driver].Started.UnixNano(), mounterReady: p.Mounters.LastReady().UnixNano()}
}

func (h *Healer) roundOfPod(c *policy.Case) round {
	f := c.Faults[0]
	r := round{subject: subject{workload: c.Pod.Workload()}, born: c.Pod.Arrived, dead: f.Condition, setting: h.settingOf(f.Volume)}
	r.setting.origin = f.Origin
	if !h.WholeNode {
		// The Quobyte monitor would not see the change that ends NotHelping. With no ID, a round never counts as a repeat, and only backs off.
		r.dead.ID = 0
	}
	return r
}

func (h *Healer) roundOfVolume(v *policy.StagedVolume) round {
	return round{subject: subject{volume: v.Volume}, dead: v.Condition, setting: h.settingOf(v.Volume)}
}

// joins reports whether a pod was there when the last round began. Such pods are part of it, however many they are.
func (past *history) joins(r round) bool { return !r.born.IsZero() && r.born.Before(past.last) }

// repeatedBy reports whether the last round has left the same dead mount, or a plug in its place.
func (past *history) repeatedBy(r round) bool {
	return past.connection != 0 && (r.dead.ID == past.connection || r.dead.Plug)
}

// helped reports whether the mount has worked for a while since the last round.
func (past *history) helped(r round) bool {
	return !past.repeatedBy(r) && r.dead.Noticed.Sub(policy.Latest(past.last, r.born)) > stableTime
}

// shut reports whether a round must wait.
func (b breaker) shut(r round, now time.Time) (policy.Verdict, bool) {
	past := b[r.subject]
	if past == nil {
		return policy.Verdict{}, false
	}
	past.asked = now
	if past.helped(r) || past.joins(r) {
		return policy.Verdict{}, false
	}
	var pause time.Duration
	switch {
	case past.repeatedBy(r) && past.repeats > 0 && r.setting == past.setting:
		return policy.Verdict{Action: policy.Spare, Reason: policy.NotHelping}, true
	case past.rounds >= promptRounds:
		pause = wake.Doubled(firstBackoff, maxBackoff, past.rounds-promptRounds)
	case past.repeatedBy(r):
		pause = firstBackoff
	}
	until := past.last.Add(pause)
	detail := fmt.Sprintf("round %d comes %v after the last", past.rounds+1, pause)
	return policy.Verdict{Action: policy.Spare, Reason: policy.BackingOff, Detail: detail, Until: until}, now.Before(until)
}

// count records that a round has begun.
func (b breaker) count(r round, now time.Time) {
	past := b[r.subject]
	switch {
	case past == nil || past.helped(r):
		past = &history{}
		b[r.subject] = past
	case past.joins(r):
		return
	}
	repeats := 0
	if past.repeatedBy(r) {
		repeats = past.repeats + 1
	}
	*past = history{rounds: past.rounds + 1, last: now, asked: now, connection: r.dead.ID, repeats: repeats, setting: r.setting}
}

// ranOut is for a hold that has ended at its deadline. The pause before the next counts from now.
func (b breaker) ranOut(volume fault.Volume, now time.Time) {
	if past := b[subject{volume: volume}]; past != nil {
		past.last = now
	}
}

// inconclusive is for a hold that ended before all users were deleted. It says nothing about whether deleting helps.
func (b breaker) inconclusive(volume fault.Volume) {
	if past := b[subject{volume: volume}]; past != nil {
		past.connection = 0
	}
}

func (b breaker) forgetOld(now time.Time) {
	maps.DeleteFunc(b, func(_ subject, past *history) bool { return now.Sub(past.asked) > 2*maxBackoff })
}
