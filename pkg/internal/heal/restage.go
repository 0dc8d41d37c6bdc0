package heal

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// restage is the work on one broken staged volume. It is kept for as long as the volume is listed as broken.
type restage struct {
	machine
	serial uint64
	volume *policy.StagedVolume // as last planned
	hold   holdRecord
	// end is the phase that follows plugging, or tainting that is given up.
	end phase
	// foreignSeen identifies, by its Foreign.Seen, the last taint of another agent that this restage has followed or worked under.
	foreignSeen time.Time
}

// holdRecord is what has happened in one hold.
type holdRecord struct {
	began, deadline time.Time
	users           map[fault.PodUID]*policy.Pod // all that there have been
	second          bool                         // an earlier hold has run out
	hadMounts       bool                         // kubelet had the volume mounted for a pod
	leftDead        bool                         // the dead mount has outlived the last user
}

func (r *restage) holding() bool {
	return slices.Contains([]phase{removing, unmounting, clearing, retrying}, r.phase)
}

// underWay also counts the phases just before and after a hold.
func (r *restage) underWay() bool {
	return r.holding() || r.phase == following || r.phase == tainting || r.phase == plugging
}

func (h *Healer) holding(v *policy.StagedVolume) bool {
	r := h.work.restages[v.Volume]
	return r != nil && r.holding()
}

// taintCovers reports whether the taint has been read back for this hold, and lately.
func (p *pass) taintCovers(r *restage) bool {
	return p.taint.Covers(r.volume.Volume, r.hold.began, p.Now)
}

// coveredByTaint reports whether a user of broken staged volumes may be deleted now.
func (h *Healer) coveredByTaint(c *policy.Case) bool {
	p := &h.pass
	committedBy := p.Now.Add(lateCommitTime)
	for _, s := range c.Stagings {
		r := h.work.restages[s.Volume]
		if r.phase != removing || !p.taintCovers(r) || committedBy.After(r.hold.deadline) || committedBy.After(p.taint.Deadline) {
			return false
		}
	}
	// A pod that has landed during the hold may mean that the taint has gone.
	if arrived := c.Pod.Arrived; !p.taint.ReadSince(arrived) {
		if h.polls.readNode.Before(arrived) {
			h.polls.readNode = p.Now
			h.Holder.Read()
		}
		return false
	}
	return true
}

func (h *Healer) restageOf(s fault.Staging) *restage {
	r := h.work.restages[s.Volume]
	// A hold goes on if the path shows another dead mount, as when one was beneath the first.
	if r == nil || r.serial != s.Serial && !r.holding() {
		r = &restage{machine: machine{subject: "restage " + cmp.Or(s.Path, s.Volume.Handle), phase: idle}}
		h.work.restages[s.Volume] = r
	}
	r.serial = s.Serial
	return r
}

// progress tells the plan how far each restage has come.
func (h *Healer) progress() map[fault.Volume]policy.Progress {
	all := map[fault.Volume]policy.Progress{}
	for volume, s := range h.pass.Snapshot.Stagings {
		r := h.restageOf(s)
		progress := policy.Progress{Began: r.hold.began, Thorough: r.hold.second || r.phase == failed}
		if r.volume != nil {
			progress.Claims = r.volume.Claims
		}
		switch {
		case r.holding():
			// A clear is due, which needs certainty that no pod is waiting for the volume.
			clearDue := s.Supply == fault.DeadShared && (r.phase == clearing || r.phase == unmounting && h.pass.passed(r.entered.Add(unstageTime)))
			progress.Stage, progress.Thorough = policy.Holding, progress.Thorough || clearDue
		case r.phase == following, r.phase == tainting && r.end == following:
			progress.Stage = policy.Following
		case r.phase == tainting:
			progress.Stage = policy.Tainting
		case r.phase != idle:
			progress.Stage = policy.Ended
		}
		all[volume] = progress
	}
	return all
}

// deadlineOf returns when a hold that began now would end. A hold that is taken over
// from another agent keeps that agent's deadline, unless there are pods left to delete.
func (h *Healer) deadlineOf(v *policy.StagedVolume, w policy.Work) time.Time {
	if h.pass.Progress[v.Volume].Stage == policy.Following && len(w.Cases) == 0 {
		return h.pass.taint.Foreign.WorkDeadline()
	}
	return v.Verdict.Until
}

func (h *Healer) advanceRestages(admittedWork []policy.Work) {
	p := &h.pass
	deadlines := map[fault.Volume]time.Time{}
	for _, w := range admittedWork {
		for _, v := range w.Volumes {
			deadlines[v.Volume] = h.deadlineOf(v, w)
		}
	}
	for volume, r := range h.work.restages {
		v := p.plan.StagedVolumes[volume]
		if v == nil {
			if r.phase != idle && r.phase != done {
				h.enter(&r.machine, restageFacts{standing: healed}.next(r.phase, r.end))
			}
			delete(h.work.restages, volume)
			continue
		}
		r.volume = v
		deadline, passedGate := deadlines[volume]
		// Work that ends in this pass was planned as it stood before, so it has to pass the gate anew.
		mayBegin := passedGate && !r.holding() && r.phase != plugging
		h.advance(&r.machine, func() phase { return h.restageFacts(r, mayBegin).next(r.phase, r.end) }, func(from phase) {
			h.restageEntered(r, from, deadline)
		})
		if r.phase == tainting {
			r.hold.deadline = deadline // the hold's time counts from when the taint is on
		}
		h.stepRestage(r)
	}
}

func (h *Healer) restageFacts(r *restage, mayBegin bool) restageFacts {
	p, v := &h.pass, r.volume
	f := restageFacts{supply: v.Supply, vacant: v.Deserted()}
	mayGoOn := r.holding() && !p.passed(r.hold.deadline) && v.Verdict.Action == policy.Delete && !h.paused()
	if mayGoOn || mayBegin && !r.holding() {
		f.standing = admitted
	}
	if p.taintCovers(r) && r.phase != following {
		f.taint = ownTaint
	} else if p.taint.On() {
		f.taint = foreignTaint
	}
	switch r.phase {
	case following:
		f.overdue = p.passed(p.taint.Foreign.Deadline) || h.lockedOut(v) || h.work.stopping
		f.touched = p.taint.Foreign.Names(v.Volume) || v.UnderWay()
	case unmounting:
		f.overdue, f.mayClear = v.Supply == fault.DeadShared && h.seenSince(r.entered.Add(unstageTime)), h.mayClear(r)
	case retrying:
		f.kubeletDone = h.kubeletDone(r)
	case plugging:
		f.overdue = p.passed(r.entered.Add(plugTime))
		deletionPending := slices.ContainsFunc(v.Users, h.removalPending) || h.foreignRemovalMayArrive(r)
		f.safeToRelease = h.lookedAfterChange(&r.machine) && !h.needsPlug(r) && !deletionPending
	}
	return f
}

// mayClear needs the taint and a current list of pods: the path is bare from the clear until kubelet has unstaged.
func (h *Healer) mayClear(r *restage) bool {
	p := &h.pass
	return p.MayChangeMounts() && r.volume.Unused && p.taintCovers(r) && !h.Pods.Trouble().Failing()
}

// kubeletDone reports whether the hold may end although kubelet's record of the staging is still there.
//
// kubelet counts a volume as unstaged, and yet keeps the record, if stat of the dead mount was answered from the kernel's cache
// or a new pod has failed on that mount. It then stages the volume for the next pod. That is safe only if the driver
// has forgotten the volume too: a driver that remembers it would say OK and mount nothing.
func (h *Healer) kubeletDone(r *restage) bool {
	p, v := &h.pass, r.volume
	// A driver that repairs its volumes must remember them.
	settings := p.Config.DriverSettings.Of(v.Volume.Driver)
	restarted := p.Snapshot.Drivers[v.Volume.Driver].Started.After(v.Condition.Noticed)
	mayRemember := (v.Condition.Plug || settings.Remembers || settings.Wait > 0) && !restarted
	switch {
	case !r.hold.leftDead, mayRemember, v.Watched.IsZero():
		return false
	case v.Tried.After(r.entered):
		return false // it has failed on the empty path too, and will go on
	case r.hold.hadMounts && v.Tried.Before(r.hold.began):
		return false // it has not even begun
	case len(v.Users) > 0:
		return true // kubelet stages the volume for this pod, whether or not it had finished
	default:
		return p.passed(r.entered.Add(min(r.entered.Sub(v.Vacant)+retryMargin, maxQuiet)))
	}
}

// needsPlug also holds while the supply is unknown, as it is for a moment after any change.
func (h *Healer) needsPlug(r *restage) bool {
	return h.pass.MayChangeMounts() && !r.change.needless && r.volume.Supply != fault.DeadShared && !r.volume.DriversOwn
}

func (h *Healer) restageEntered(r *restage, from phase, deadline time.Time) {
	p, v := &h.pass, r.volume
	switch r.phase {
	case tainting:
		r.end, r.hold = from, holdRecord{began: p.Now, deadline: deadline, second: from == failed, users: map[fault.PodUID]*policy.Pod{}}
	case removing:
		if from == tainting {
			h.work.breaker.count(h.roundOfVolume(v), p.Now)
			h.Reporter.Held()
		}
	case plugging:
		r.end = halted
		due := r.hold.deadline
		if from == following {
			due = p.taint.Foreign.Deadline
		}
		if p.passed(due) {
			r.end = failed
		}
	case halted, failed:
		if from == plugging {
			h.restageEnded(r)
		}
	}
}

func (h *Healer) restageEnded(r *restage) {
	p, v := &h.pass, r.volume
	notDeleted := func(pod *policy.Pod) bool { return !pod.Terminating() && pod.Arrived.Before(r.hold.began) }
	if r.phase == halted || slices.ContainsFunc(v.Users, notDeleted) {
		h.work.breaker.inconclusive(v.Volume)
	}
	if r.phase == failed {
		h.work.breaker.ranOut(v.Volume, p.Now)
	}
	if r.phase == failed || v.Supply == fault.Bare && !r.change.needless {
		h.Reporter.RestageFailed(report.Restage{Staging: v.Staging, Users: r.allUsers(), Left: v.Users, MayChange: p.MayChangeMounts(), Err: r.change.err})
	}
}

func (r *restage) allUsers() []*policy.Pod {
	if len(r.hold.users) == 0 {
		return r.volume.Users
	}
	return slices.Collect(maps.Values(r.hold.users))
}

// stepRestage does what the phase calls for. The taint and the deletions are seen to for all volumes at once.
func (h *Healer) stepRestage(r *restage) {
	p, v := &h.pass, r.volume
	if r.holding() {
		for _, pod := range v.Users {
			r.hold.users[pod.Key] = pod
		}
		r.hold.hadMounts = r.hold.hadMounts || len(v.Pods) > 0
		r.hold.leftDead = r.hold.leftDead || r.phase != removing && v.Supply == fault.DeadShared
		if !v.AwaitsOnlyTheAPI() {
			h.recheckEvery(unstagePoll)
		}
	}
	switch r.phase {
	case following:
		h.recheckEvery(driverPoll)
	case tainting:
		// Another agent's hold may clear the mount before this one's begins.
		r.hold.leftDead = r.hold.leftDead || v.Deserted() && v.Supply == fault.DeadShared
		h.recheckEvery(slowPoll)
	case removing:
		if p.passed(r.entered.Add(foldersPoll)) {
			h.resurveyEvery(foldersPoll)
		}
		// A pod that is yet to start, or has got past the taint, starts sooner than a deletion may arrive.
		landed := func(pod *policy.Pod) bool { return !pod.Started || pod.Arrived.After(r.hold.began) }
		if slices.ContainsFunc(v.Users, landed) || r.hold.leftDead {
			h.plugIfBare(r)
		}
	case clearing:
		if v.Supply == fault.DeadShared && h.mayClear(r) {
			h.changeStaging(r, fault.MountChange{Action: fault.Clear, Path: v.Path, Device: v.Condition.Device})
		}
	case plugging:
		if h.needsPlug(r) {
			h.plugStaging(r)
		}
	}
	// After an agent's work, kubelet may publish the volume without having staged it.
	// A plug also goes when a bind of the bare directory is unmounted.
	workedOn := r.phase == done || r.phase == halted || r.phase == failed || v.Condition.Plug && !r.holding()
	if workedOn && len(v.Pods) > 0 && !h.paused() {
		h.plugIfBare(r)
	}
}

func (h *Healer) plugIfBare(r *restage) {
	if r.volume.Supply == fault.Bare && h.pass.MayChangeMounts() {
		h.plugStaging(r)
	}
}

func (h *Healer) plugStaging(r *restage) {
	h.changeStaging(r, fault.MountChange{Action: fault.PlugStaging, Path: r.volume.Path, Staging: r.volume.ID})
}

func (h *Healer) changeStaging(r *restage, what fault.MountChange) {
	users := r.allUsers()
	h.changeMount(&r.machine, what, func() { h.Reporter.MountChanged(what, users) })
}
