package heal

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/incident"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// succeed takes the node over. The mounts are looked at with the journal in mind before anything is decided.
func (h *Healer) succeed(ctx context.Context, charge Charge) {
	h.Charge = charge
	earlier := charge.Earlier
	for _, round := range earlier.Rounds {
		h.rounds[policy.Subject{Workload: round.Workload, Volume: fault.Volume(round.Volume)}] = &policy.History{Count: round.Count, Last: round.Last}
	}
	for _, volume := range earlier.Bared {
		h.bared[fault.Volume(volume)] = time.Now()
	}
	h.spawn(func() {
		records := recordsOf(earlier.Restages)
		recollection := fault.Recollection{Mounts: incident.LostMounts(earlier.Incidents...)}
		for _, record := range records {
			recollection.Stagings = append(recollection.Stagings, record.staging)
		}
		if len(recollection.Mounts)+len(recollection.Stagings) > 0 {
			h.Faults.Recollect(recollection)
			if h.look(ctx) != nil {
				return
			}
		}
		if h.await(ctx, func() bool { return !h.scene.Snapshot.Surveyed.IsZero() }) != nil {
			return
		}
		h.incidents.Resume(h.scene.Situation, earlier)
		for _, record := range records {
			r := h.newRestage(record.staging.Volume, record)
			r.claim.Taint(r.Deadline)
			r.Stage, h.toldTaint.began = policy.Holding, true
			h.start(ctx, jobKey{kind: policy.Restage, volume: r.volume}, func(ctx context.Context, _ jobKey) { r.hold(ctx) })
		}
		if earlier.Tainted {
			h.Holder.Adopt()
		}
		h.acting, h.Earlier = true, journal.Journal{}
		h.replan.Raise()
		h.keepJournal(ctx)
	})
}

func recordsOf(restages []journal.Restage) (records []*stagedRecord) {
	for _, entry := range restages {
		// The connection may have gone without a trace, and so may what has shown that the driver needs the taint.
		dead := fault.Condition{State: fault.Dead, Cause: fault.Cause{Kind: fault.Unexplained}, Trigger: fault.Scan, Began: entry.Began, Noticed: entry.Began}
		record := &stagedRecord{began: entry.Began, staging: fault.Staging{
			Volume: fault.Volume(entry.Volume), ID: fault.StagingID{Inode: entry.Inode, Born: entry.Born}, Unrestored: true, Condition: dead,
		}}
		record.Deadline, record.Claims = policy.Earliest(entry.Deadline, time.Now().Add(policy.MaxHold)), map[policy.Claim]bool{}
		for _, claim := range entry.Claims {
			record.Claims[policy.Claim(claim)] = true
		}
		records = append(records, record)
	}
	return records
}

// keepJournal writes what changes, shortly afterwards. A job that must not act before the next agent could know of it calls save itself.
func (b *board) keepJournal(ctx context.Context) {
	for saved := b.scene; b.Journal != nil && b.await(ctx, func() bool { return b.scene != saved }) == nil; {
		b.sleep(ctx, journalDelay)
		b.within(ctx, burstPatience, func() bool { return !b.isInBurst() })
		saved = b.scene
		b.save()
	}
}

// saving lets one write of the journal run at a time.
type saving struct {
	sync.Mutex
	failing bool
}

// save costs only what the journal would have remembered if it fails.
func (b *board) save() {
	b.unlocked(b.saving.Lock)
	defer b.saving.Unlock()
	j := b.journal()
	var err error
	b.unlocked(func() { err = b.Journal.Save(j) })
	if err != nil && !b.saving.failing {
		b.Reporter.JournalFailed("The journal cannot be written, so the next agent will not know what this one has done", err)
	}
	b.saving.failing = err != nil
}

func (b *board) journal() journal.Journal {
	j := journal.Journal{Tainted: b.Holder.Status().Answerable}
	for subject, past := range b.rounds {
		j.Rounds = append(j.Rounds, journal.Round{Workload: subject.Workload, Volume: journal.Volume(subject.Volume), Count: past.Count, Last: past.Last})
	}
	for volume := range b.bared {
		j.Bared = append(j.Bared, journal.Volume(volume))
	}
	for volume, r := range b.staged {
		if r.began.IsZero() {
			continue
		}
		entry := journal.Restage{
			Volume: journal.Volume(volume), Inode: r.staging.ID.Inode, Born: r.staging.ID.Born, Began: r.began, Deadline: r.Deadline,
		}
		for claim := range r.Claims {
			entry.Claims = append(entry.Claims, journal.Claim(claim))
		}
		j.Restages = append(j.Restages, entry)
	}
	b.incidents.Record(b.scene, &j)
	return j
}

// windDownIfUninstalled is for an agent that has been told to stop while the node is tainted. In an upgrade or a restart,
// the next agent goes on from the journal. After an uninstall there is none, so this one ends its jobs as a pause would.
func (h *Healer) windDownIfUninstalled(jobs context.Context) {
	released := func() bool { return !h.Holder.Status().Answerable }
	if !h.acting || h.Pods.Get(h.Self) == nil || released() {
		return
	}
	waiting, cancel := context.WithTimeout(jobs, successorTime)
	defer cancel()
	h.loop(waiting, jobs, func() bool { return released() || h.HasSuccessor() })
	if now := h.Pods.Get(h.Self); released() || h.HasSuccessor() || now != nil && !now.Terminating() {
		return
	}
	h.uninstalling = true
	windingDown, cancel := context.WithTimeout(jobs, windDownTime)
	defer cancel()
	h.loop(windingDown, jobs, released)
}

// HasSuccessor reports whether the node has another pod of the agent's DaemonSet. It may be called from any goroutine.
func (h *Healer) HasSuccessor() bool {
	self := h.Pods.Get(h.Self)
	return self != nil && slices.ContainsFunc(h.Pods.All(), func(pod *policy.Pod) bool {
		return pod.Key != self.Key && pod.Workload() == self.Workload() && !pod.Terminating()
	})
}

// leave is the agent's last act: nothing guards the node until the next one has started.
func (h *Healer) leave() {
	if h.incidents.TellAll(); !h.acting || h.Journal == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTime)
	defer cancel()
	h.requests = ctx
	for _, volume := range slices.Collect(maps.Keys(h.bared)) {
		if err := h.plugStaging(ctx, volume, nil); err != nil {
			h.Log.Warn("cannot plug a bare staging directory", "volume", volume.Handle, "error", err)
		}
	}
	h.save()
}
