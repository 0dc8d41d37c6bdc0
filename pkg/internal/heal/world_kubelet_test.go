package heal

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// deviceState is what kubelet believes of a staged volume.
type deviceState int

const (
	deviceUnmounted deviceState = iota
	deviceUncertain             // an unstage has failed
	deviceMounted
)

// backoff is kubelet's pause after a failed operation.
type backoff struct {
	pause time.Duration
	until time.Time
}

func (b *backoff) due() bool { return !time.Now().Before(b.until) }

func (b *backoff) failed() {
	b.pause = min(max(2*b.pause, 500*time.Millisecond), 2*time.Minute+2*time.Second)
	b.until = time.Now().Add(b.pause)
}

// step does a little of the scheduler's, kubelet's and the driver's work.
func (w *world) step() {
	if w.api.rate > 0 || w.informerLags || !slices.ContainsFunc(w.agents, func(a *simAgent) bool { return !a.crashed }) {
		w.lastBlind = time.Now()
	}
	for _, c := range w.unprobed {
		if c.live() {
			c.State = fault.Healthy
		}
	}
	w.unprobed = nil
	for _, p := range w.pods {
		switch {
		case p.Finished:
			w.unpublish(p)
		case p.Terminating() && !w.runtimeDown && time.Now().After(p.leaveAt):
			p.stopContainer()
			p.Finished, p.Pending = true, false
			p.update()
		case w.crashLoops && p.inContainer((*simConn).dead) && slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return !p.targets[v].emptied.IsZero() }):
			p.stopContainer()
			w.startContainer(p)
		case p.Terminating() || p.container != nil || w.uneven && w.random.IntN(2) == 0:
		case len(p.targets) < len(p.volumes):
			w.publishVolumes(p)
			for _, guard := range w.guards {
				guard.stopLatecomers()
			}
		default:
			w.startContainer(p)
		}
		for v, t := range p.targets {
			p.hadLive[v] = p.hadLive[v] || !p.Pending && t.conn != nil && !t.conn.dead()
		}
	}
	w.pods = slices.DeleteFunc(w.pods, func(p *simPod) bool { return p.Terminating() && p.Finished && len(p.targets) == 0 && !p.hasFinalizer })
	for _, v := range w.volumes {
		if v.staged && v.kubelet != deviceUnmounted && len(w.users(v)) == 0 && v.retry.due() {
			w.unstage(v)
		}
	}
	for len(w.unplaced) > 0 && !w.node.tainted {
		w.placeNext()
	}
}

func (w *world) publishVolumes(p *simPod) {
	for _, v := range p.volumes {
		switch {
		case w.driverDown || p.targets[v] != nil:
		case v.staged && v.kubelet != deviceMounted && !w.stage(v):
		case v.staged:
			p.targets[v] = &target{conn: v.mount, bareBind: v.mount == nil}
		case v.has(sharesOneMount):
			if v.mount == nil {
				v.mount = w.startDaemon()
				v.mount.Origin = "/driver/" + v.Handle
			}
			p.targets[v] = &target{conn: v.mount}
		default:
			p.targets[v] = &target{conn: w.startDaemon()}
		}
	}
}

// statFails reports whether kubelet can tell that a mount is dead.
func (v *simVolume) statFails() bool { return v.mount.dead() && (v.mount.Plug || !v.has(statIsCached)) }

func (w *world) stage(v *simVolume) bool {
	if v.retry = (backoff{}); v.statFails() {
		v.kubelet = deviceUnmounted // it cannot create the directory, and takes that as final
		return false
	}
	if !v.record {
		v.staging = fault.StagingID{Inode: v.staging.Inode + 1, Born: time.Now().UnixNano()}
	}
	if v.mount == nil && !v.remembered {
		v.mount, v.blamed = w.startDaemon(), time.Time{}
	}
	v.record, v.kubelet, v.remembered = true, deviceMounted, v.has(unstageFailsOnDead)
	return true
}

func (w *world) unstage(v *simVolume) {
	v.tried, v.kubelet = time.Now(), deviceUncertain
	switch {
	case w.driverDown, w.unstageFails, v.sealed, v.mount.dead() && v.has(unstageFailsOnDead):
		v.retry.failed()
	case v.statFails() && v.has(unstageLeavesDead):
		v.retry.failed()
	case v.mount.dead() && v.has(unstageLeavesDead):
		v.kubelet, v.retry = deviceUnmounted, backoff{} // kubelet sees a mount, removes nothing, and is content
	default:
		v.mount, v.record, v.remembered, v.kubelet, v.retry, v.blamed = nil, false, false, deviceUnmounted, backoff{}, time.Time{}
	}
}

func (w *world) startContainer(p *simPod) {
	if w.runtimeDown || slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return p.targets[v].conn.dead() }) {
		return
	}
	p.container, p.onDirectory = map[*simVolume]*simConn{}, map[*simVolume]*directory{}
	for v, t := range p.targets {
		if p.container[v] = t.conn; t.conn != nil {
			continue
		}
		if p.onDirectory[v] = &t.directory; t.bareBind {
			p.onDirectory[v] = &v.directory
		}
		w.checkStartOnDirectory(p, v, p.onDirectory[v])
		// The taint is all that protects a volume while no agent can see the node.
		unstoppable := p.pastTaint && !w.lastBlind.Before(v.blamed)
		if p.Pending && p.onDisk() && !v.blamed.IsZero() && p.Arrived.After(v.blamed) && !unstoppable {
			w.t.Errorf("%v: %s has started on the bare directory of %s, through the agent's doing", time.Now(), p.Name, v.Handle)
		}
	}
	p.Pending, p.Started, p.Ready = false, true, true
	p.update()
}

// stopContainer leaves it to kubelet to start the next.
func (p *simPod) stopContainer() {
	for _, k := range p.kept {
		k.until = policy.Earliest(k.until, time.Now())
	}
	p.container, p.Ready = nil, false
	p.update()
}

func (w *world) unpublish(p *simPod) {
	for v, t := range p.targets {
		empty := t.conn == nil && !t.bareBind && !t.plug
		switch {
		case !t.retry.due():
		case w.driverDown, t.conn.dead() && v.has(unpublishFailsOnDead), empty && v.has(unpublishFailsOnNone):
			t.retry.failed()
		case t.sealed: // the driver unmounts, and cannot remove the directory
			w.unmountTarget(v, t)
			t.bareBind = false
			t.retry.failed()
		default:
			w.unmountTarget(v, t)
			delete(p.targets, v)
		}
	}
}

// unmountTarget takes the top mount off. A plug on a bind of the bare directory is
// a peer of the one on the staging path, so unmounting either removes them all.
func (w *world) unmountTarget(v *simVolume, t *target) {
	if plug := t.conn; t.bareBind && plug != nil {
		if v.mount == plug {
			v.mount = nil
		}
		w.coverBareBinds(v, nil)
	}
	t.conn, t.plug = nil, false
}

func (w *world) coverBareBinds(v *simVolume, with *simConn) {
	for _, p := range w.pods {
		if t := p.targets[v]; t != nil && t.bareBind {
			t.conn = with
		}
	}
}
