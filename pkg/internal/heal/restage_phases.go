package heal

import "github.com/fusewatch/fusewatch/pkg/internal/fault"

// standing says whether a restage may go on.
type standing int

const (
	stopped  standing = iota // the plan or the gate no longer has it, or its deadline has passed
	admitted                 // it has passed the gate
	healed                   // kubelet has unstaged the volume, or the driver has repaired it
)

// taintState is what the taint means for one restage.
type taintState int

const (
	noTaint      taintState = iota
	foreignTaint            // another agent has written it, and no work of this agent's is known to be covered
	ownTaint                // it has been read back since this restage began
)

// restageFacts is all that a restage's next phase depends on.
type restageFacts struct {
	standing standing
	taint    taintState
	supply   fault.Supply
	// vacant is set if no pod is known to have or want the volume.
	vacant bool
	// touched is set if another agent may have deleted a user of the volume.
	touched bool
	// overdue is set if the phase has had its time, and the mounts have been looked at since.
	overdue bool
	// mayClear is set if the dead staging mount is certain to be unused, and may be detached.
	mayClear bool
	// kubeletDone is set if kubelet has stopped trying to unstage, though its record is still there.
	kubeletDone bool
	// safeToRelease is set if the path is not bare, or cannot be plugged, and no deletion can still arrive.
	safeToRelease bool
}

// next is the transition table of a restage. end is where plugging leads.
func (f restageFacts) next(now, end phase) phase {
	if f.standing == healed {
		return done
	}
	switch now {
	case idle, done, halted, failed:
		if f.standing == admitted {
			return tainting
		}
	case following:
		return f.afterFollowing()
	case tainting:
		switch {
		case f.standing != admitted:
			return end
		case f.taint == ownTaint:
			return removing
		}
	case removing, unmounting, clearing, retrying:
		return f.duringHold(now)
	case plugging:
		if f.safeToRelease || f.overdue {
			return end
		}
	}
	return now
}

func (f restageFacts) afterFollowing() phase {
	switch {
	case f.standing == admitted:
		return tainting
	case f.taint == noTaint && f.touched:
		return halted // by its owner, or by a person
	case f.taint == noTaint:
		return idle
	case !f.overdue:
		return following
	case !f.touched:
		return idle
	default:
		return plugging
	}
}

func (f restageFacts) duringHold(now phase) phase {
	switch {
	case now == retrying && f.kubeletDone && f.supply == fault.Bare:
		return done
	case f.standing != admitted:
		return plugging
	case !f.vacant:
		return removing
	case now == removing:
		return unmounting
	case now == retrying && f.supply == fault.DeadShared:
		return unmounting // another dead mount was beneath the first
	case now != retrying && f.supply == fault.Bare:
		return retrying
	case now == unmounting && f.supply == fault.DeadShared && f.overdue && f.mayClear:
		return clearing
	default:
		return now
	}
}
