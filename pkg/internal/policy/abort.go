package policy

import (
	"fmt"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Hang is a connection to abort, and the healing that would follow. None of that may begin while the connection is up.
type Hang struct {
	*fault.Connection
	Cases   []*Case
	Volumes []*StagedVolume
}

// planAborts ends a connection that has been hung for too long, if each of its pods can then be healed.
// A hung daemon may recover and an aborted connection cannot, so any other pod would be worse off.
func (p *planner) planAborts() {
	if p.Config.AbortHungAfter == 0 {
		return
	}
	for _, conn := range p.Snapshot.Connections {
		if conn.State != fault.Hung {
			continue
		}
		users := p.casesOn(conn.ID)
		due := conn.Noticed.Add(p.Config.AbortHungAfter)
		// A sidecar's mount is hung until the sidecar has started.
		affected := func(c *Case) bool { return !c.Pod.Pending && !c.Pod.Finished || c.Pod.Terminating() && c.Pod.Started }
		if !slices.ContainsFunc(users, affected) {
			continue
		}
		verdict := Verdict{Action: Spare, Reason: NotDead, Until: due}
		if !p.Now.Before(due) {
			verdict = p.judgeAbort(conn, users)
		}
		for _, c := range users {
			if c.Verdict.Reason == NotDead {
				c.Verdict = verdict
			} else if c.Pod.Terminating() {
				c.Verdict.Until = verdict.Until
			}
		}
	}
}

func (p *planner) casesOn(connection uint64) (cases []*Case) {
	for _, c := range p.plan.Cases {
		if slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return f.ID == connection }) {
			cases = append(cases, c)
		}
	}
	slices.SortFunc(cases, byPodName)
	return cases
}

// judgeAbort adds the work if it can, and returns the verdict on the connection's pods until then.
func (p *planner) judgeAbort(conn *fault.Connection, users []*Case) Verdict {
	notYet := spare(NotDead)
	refuse := func(why string) Verdict { return Verdict{Action: Spare, Reason: NotAborted, Detail: why} }
	switch {
	case !p.Snapshot.SeesContainers:
		return refuse("without hostPID the agent cannot see all of its users")
	case conn.ServesOnlyHostPaths():
		return refuse("it is the host's own mount, and no driver would start another daemon")
	case conn.HoldersRead.Before(conn.Noticed):
		return notYet
	case !p.driverRenews(conn, conn.Holders):
		return refuse("its driver shares it among pods, and is not known to start another daemon")
	}
	for _, use := range conn.Uses {
		if p.Pods.Get(use.Pod) == nil {
			return refuse(fmt.Sprintf("nothing is known of the pod with the UID %.40q", use.Pod))
		}
	}
	for _, c := range users {
		if verdict, is := excluded(c.Pod, p.Config); is {
			return refuse(fmt.Sprintf("pod %s: %s", c.Pod, verdict))
		}
	}
	after := p.ifDead(conn)
	hang, undecided := &Hang{Connection: conn}, false
	for _, c := range after.casesOn(conn.ID) {
		switch {
		case c.Verdict.NeedsPerson():
			return refuse(fmt.Sprintf("pod %s: %s", c.Pod, c.Verdict))
		case c.Verdict.Action == Wait:
			undecided = true
		case c.Verdict.Action == Delete:
			hang.Cases = append(hang.Cases, c)
		}
	}
	for _, r := range after.plan.StagedVolumes {
		if r.Condition.ID == conn.ID {
			hang.Volumes = append(hang.Volumes, r)
		}
	}
	excludedDriver := func(use fault.Use) bool {
		return use.Kind != fault.HostPath && !p.Config.Drivers.Passes(use.Volume.Driver)
	}
	if slices.ContainsFunc(conn.Uses, excludedDriver) {
		return refuse(DriverExcluded.Meaning().Means)
	}
	if undecided {
		return notYet
	}
	work, holdup := Work{Kind: Abort, Hang: hang}, Verdict{}
	if p.Gate != nil && !p.Paused() {
		holdup = p.gateAbort(&work)
	}
	work.shut = holdup.Action != ""
	if p.plan.Work = append(p.plan.Work, work); holdup.Action == Spare {
		return holdup
	}
	return notYet
}

// driverRenews reports whether replacing a connection's pods gets them another daemon. A driver that mounts once, when it starts, would hand them the aborted one.
func (s Situation) driverRenews(conn *fault.Connection, holders []fault.PodUID) bool {
	if driver := s.Config.DriverSettings.Of(conn.Driver()); len(conn.Staged) > 0 || driver.KeepsMount() || driver.Wait > 0 {
		return true
	}
	isDriver := func(key fault.PodUID) bool {
		pod := s.Pods.Get(key)
		return pod != nil && pod.Mounter
	}
	return len(conn.HostMounts) == 0 && !conn.ServesSeveralPods() && !slices.ContainsFunc(holders, isDriver)
}
