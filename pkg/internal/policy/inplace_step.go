package policy

import (
	"fmt"
	"path"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// step is what comes next in one pod's repair.
type step struct {
	// verdict is zero if the pod is left to the other remedies. refusal may then say why.
	verdict   Verdict
	refusal   string
	ungranted fault.Secret
	work      []Work
}

// RepairIsOff is a Case's Unrepaired if nothing else is known to stand in the way.
const RepairIsOff = "repair in place is off"

func refuse(format string, args ...any) step { return step{refusal: fmt.Sprintf(format, args...)} }

func (p *planner) nextStep(c *Case) step {
	switch progress := p.Repairs[c.Pod.Key]; {
	case c.IsDriver():
		return step{}
	case progress.Running == 0 || c.Pod.Terminating():
	case progress.Restarted.After(progress.Worked):
		return step{verdict: Verdict{Action: Mend, Reason: Restarting}}
	default:
		return step{verdict: Verdict{Action: Mend, Reason: Repairing}}
	}
	wanted, broken := p.wishFor(c), p.brokenMounts(c)
	switch {
	case len(broken) == 0:
		return step{}
	case !slices.ContainsFunc(broken, p.mayBeRepaired):
		return refuse("it has a live mount again, but not all of its processes have let go of the dead one: %s", broken[0].Kept.By)
	case wanted == noRepair:
		return step{}
	case p.Config.Repair == config.RepairNever:
		return p.suggestRepair(c, broken)
	case !p.Snapshot.SeesContainers:
		return refuse("the agent lacks hostPID")
	case p.Sandboxed(c.Pod):
		return p.declineSandboxed(broken[0])
	}
	if next, settled := p.checkDeclarations(c, broken); settled {
		return next
	}
	user := RepairUser{Case: c, Broken: broken, Reattach: fault.Reattach{Pod: c.Pod.Key, Propagating: propagating(c.Pod), Containers: c.Pod.Containers}}
	var unmounted []fault.Fault
	for _, f := range broken {
		switch live, state := p.onHost(f); state {
		case fault.Healthy:
			user.Reattach.Swaps = append(user.Reattach.Swaps, p.swapsFor(c.Pod, f, live)...)
		case fault.Dead:
			unmounted = append(unmounted, f)
		case fault.Unprobed:
			return step{verdict: Verdict{Action: Wait, Reason: Repairing}}
		default:
			return refuse("the host's new mount of volume %.100q is %s", f.Name, state)
		}
	}
	if len(unmounted) > 0 {
		return p.remountStep(user, unmounted, wanted)
	}
	return p.reattachStep(user)
}

// mayBeRepaired is false for a mount that only a process keeps, once the host has a live one.
func (p *planner) mayBeRepaired(f fault.Fault) bool {
	if f.Kept.By == "" {
		return true
	}
	_, state := p.onHost(f)
	return state == fault.Dead
}

func (p *planner) swapsFor(pod *Pod, f fault.Fault, live string) []fault.Swap {
	if f.Kind != fault.HostPath || len(f.HostPoints) > 0 {
		return []fault.Swap{{Dead: f.Device, Live: live}}
	}
	// The dead connection was never seen on the host, so it may have been
	// mounted inside the live one. The pod gets no more of that than it declares.
	swaps := []fault.Swap{{Dead: f.Device, Live: live, Within: f.HostPath}}
	if volume := p.volumeNamed(pod, f.Name); !f.Nested {
		for _, mount := range volume.Mounts {
			if within := path.Join(volume.Source.HostPath, mount.SubPath); within != f.HostPath && fault.Within(within, live) {
				swaps = append(swaps, fault.Swap{Dead: f.Device, Live: live, Within: within})
			}
		}
	}
	return swaps
}

// brokenMounts returns the faults that a repair could cure now.
func (p *planner) brokenMounts(c *Case) (broken []fault.Fault) {
	for _, f := range c.Faults {
		switch {
		case f.State == fault.Missing && (f.Kind != fault.HostPath || !f.Nested):
			return nil // the pod's files would vanish from under its processes
		case f.State != fault.Dead, f.Where == fault.AtStaging, f.Where == fault.Overlaid, slices.ContainsFunc(broken, f.Same):
		case f.Kind == fault.HostPath && f.Supply.Broken():
		case p.excludesDriverOf(f.Volume):
		default:
			broken = append(broken, f)
		}
	}
	return broken
}

// suggestRepair has a spared pod's Event mention repair, if that might work. It asks for no look-up.
func (p *planner) suggestRepair(c *Case, broken []fault.Fault) step {
	repairable := func(f fault.Fault) bool {
		if liesInsideVolume(f) {
			return false
		}
		_, state := p.onHost(f)
		hadSidecar := isServedByItsPod(f) || slices.ContainsFunc(c.Pod.Volumes, func(v PodVolume) bool { return v.bystanderEndedWith(f) })
		return state == fault.Healthy || f.Volume.Handle != "" && !p.Config.DriverSettings.Of(f.Volume.Driver).NoRemount && !hadSidecar
	}
	if !p.Snapshot.SeesContainers || slices.ContainsFunc(c.Pod.Volumes, PodVolume.hidesAMount) || !slices.ContainsFunc(broken, repairable) {
		return step{}
	}
	return step{refusal: RepairIsOff}
}

// liesInsideVolume reports whether a dead mount is one that the volume's driver cannot make again. One below a hostPath is the host's.
func liesInsideVolume(f fault.Fault) bool { return f.Nested && f.Kind != fault.HostPath }

// checkDeclarations refuses a repair that would hide a mount inside the volume. It goes by the pod's spec,
// since the kernel drops such a mount from the container's table once a look-up in the dead mount has failed.
func (p *planner) checkDeclarations(c *Case, broken []fault.Fault) (next step, settled bool) {
	for _, f := range broken {
		if f.Kind == "" {
			return step{verdict: p.unread[c.Pod.Key].Verdict(LookingUp, p.Now)}, true
		}
		if liesInsideVolume(f) {
			return refuse("the dead mount lies inside volume %.100q, and is not the volume's own", f.Name), true
		}
		nesting, wait := p.declarationOf(c.Pod, f, PodVolume.hidesAMount)
		if wait.Action != "" {
			return step{verdict: wait}, true
		}
		for _, mount := range nesting.Mounts {
			// The swap is then refused too, but a container that is restarted gets all of its mounts. One that follows the host would get the new mount at once.
			isRestarted := mount.Propagation == NoPropagation && p.eligible(c).Reason == LocalData && p.mayRestart(c)
			if mount.Hides != "" && !isRestarted {
				return refuse("a new mount of volume %.100q would hide the mount at %.200q", f.Name, mount.Hides), true
			} else if mount.Hides != "" {
				c.afterRemount = Restarted
			}
		}
	}
	return step{}, false
}

// declarationOf finds a fault's volume among those of a pod that match. It looks up the claims of no others.
func (p *planner) declarationOf(pod *Pod, f fault.Fault, match func(PodVolume) bool) (found PodVolume, wait Verdict) {
	for _, volume := range pod.Volumes {
		if !match(volume) {
			continue
		}
		switch source := p.sourceOf(pod, volume); {
		case !source.Known:
			wait = source.Trouble.Verdict(LookingUp, p.Now)
		case source.Value.Name == f.Name, f.Kind == fault.HostPath && source.Value.Kind == fault.HostPath && fault.Within(f.HostPath, source.Value.HostPath):
			return volume, Verdict{}
		}
	}
	return PodVolume{}, wait
}

// onHost returns the path from which a container would get a fault's volume now, and the state of what is there.
// That is Dead for nothing, too.
func (p *planner) onHost(f fault.Fault) (string, fault.State) {
	if f.Kind == fault.HostPath {
		return f.HostPoint, p.Snapshot.HostMounts[f.HostPoint]
	}
	for _, conn := range p.connectionsOf(f.Pod) {
		for _, use := range conn.Uses {
			if use.Pod == f.Pod && use.IsTargetOf(f.Name) {
				return use.Path, conn.State
			}
		}
	}
	return "", fault.Dead
}

func (p *planner) connectionsOf(pod fault.PodUID) []*fault.Connection {
	if p.connections == nil {
		p.connections = map[fault.PodUID][]*fault.Connection{}
		for _, conn := range p.Snapshot.Connections {
			for _, use := range conn.Uses {
				p.connections[use.Pod] = append(p.connections[use.Pod], conn)
			}
		}
	}
	return p.connections[pod]
}

func propagating(pod *Pod) (all []fault.Propagating) {
	for _, volume := range pod.Volumes {
		for _, mount := range volume.Mounts {
			if mount.Propagation == NoPropagation || mount.DuringInit {
				continue
			}
			for _, path := range Spellings(mount.Path) {
				all = append(all, fault.Propagating{Container: mount.Container, Path: path, ToHost: mount.Propagation == ToHost})
			}
		}
	}
	return all
}

func (p *planner) reattachStep(user RepairUser) step {
	if progress := p.Repairs[user.Pod.Key]; progress.Failed == Reattach && p.Now.Before(progress.RetryAt) {
		return step{refusal: progress.Why}
	}
	first := user.Broken[0]
	repair := &Repair{Volume: first.Volume, Users: []RepairUser{user}}
	if first.Kind == fault.HostPath {
		repair.Volume.Handle = first.HostPoint
	}
	return step{verdict: Verdict{Action: Mend, Reason: Repairing}, work: []Work{{Kind: Reattach, Repair: repair}}}
}
