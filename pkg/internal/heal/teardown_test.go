package heal

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// needsClearAndPlug kills the daemon of a pod whose driver can unpublish neither a dead mount nor none.
func (w *world) needsClearAndPlug() *simPod {
	w.workload(1, time.Second, w.volume(false, unpublishFailsOnDead, unpublishFailsOnNone))
	w.begin()
	old := w.pods[0]
	w.killAll()
	return old
}

func (w *world) runUntilChange(action fault.MountAction) {
	w.run(2*time.Minute, tick, func() bool { return w.changes[action] > 0 })
}

func TestATeardownKeepsItsPlaceThroughItsOwnClear(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.needsClearAndPlug()
		w.runUntilChange(fault.Clear)
		w.run(teardownTime[retrying]+2*tick, tick, nil)
		w.expect("a plug after one turn of kubelet's", func() bool { return w.changes[fault.PlugTarget] == 1 })
	})
}

func TestAPodThatWasDeletedByForceIsRememberedThroughTheClear(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.run(2*time.Second, tick, nil)
		w.change(func() { old.deletedByForce = true })
		w.run(time.Minute, tick, nil)
		w.expect("its target to go", func() bool { return len(old.targets) == 0 })
	})
}

func TestAPodThatWasDeletedByForceIsRememberedThroughAnothersUnmount(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.run(2*time.Second, tick, nil)
		target := old.targets[old.volumes[0]]
		w.change(func() { old.deletedByForce = true })
		w.change(func() { target.conn, target.midUnmount = nil, true })
		w.change(func() { target.midUnmount = false })
		w.run(time.Minute, tick, nil)
		w.expect("its target to go", func() bool { return len(old.targets) == 0 })
	})
}

func TestAPodIsNotCalledStuckWhileALateTeardownIsUnderWay(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.change(func() { w.runtimeDown = true })
		w.run(time.Until(old.Deadline)+28*time.Second, tick, nil)
		w.change(func() { w.runtimeDown = false })
		w.run(time.Minute, tick, nil)
		w.expect("a healing with no call for a person", func() bool { return w.saw("FuseHealed") && !w.saw("FusePodStuck") })
	})
}

func TestAPodIsNotCalledStuckBeforeKubeletHasTriedThePlug(t *testing.T) {
	simulate(t, 0, func(w *world) {
		// The plug misses kubelet's attempt at 16 s, and the next is at 32 s.
		w.helper.changeLag = 4 * time.Second
		old := w.needsClearAndPlug()
		w.run(time.Until(old.Deadline)+30*time.Second, tick, nil)
		w.expect("the pod to be there still", func() bool { return len(old.targets) == 1 })
		w.run(time.Minute, tick, nil)
		w.expect("a healing with no call for a person", func() bool { return w.saw("FuseHealed") && !w.saw("FusePodStuck") })
	})
}

func TestAPodIsCalledStuckWithinAMinuteWhateverIsCleared(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.run(time.Until(old.Deadline)+time.Minute+tick, tick, func() bool {
			// Each clear uncovers another dead mount.
			if target := old.targets[old.volumes[0]]; target.conn == nil {
				target.conn = w.newConn()
				target.conn.kill()
			}
			return false
		})
		w.expect("an Event, after several clears", func() bool { return w.saw("FusePodStuck") && w.changes[fault.Clear] > 2 })
	})
}

func TestAStuckPodIsReportedOnceThoughItIsClearedLater(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.change(func() { w.driverDown = true })
		w.stop(w.agents[0])
		w.start() // this agent has not deleted the pod, and knows it by its mount alone
		w.run(35*time.Second, tick, nil)
		w.change(func() { w.driverDown = false })
		w.run(2*time.Minute, tick, nil)
		w.expect("one Event, and the target to go", func() bool { return w.count("Pod/", "FusePodStuck") == 1 && len(old.targets) == 0 })
	})
}

func TestAMountThatDiesAfterATeardownGetsOneOfItsOwn(t *testing.T) {
	simulate(t, 0, func(w *world) {
		old := w.needsClearAndPlug()
		w.change(func() { old.hasFinalizer = true })
		w.run(time.Minute, tick, func() bool { return len(old.targets) == 0 })
		w.run(5*time.Second, tick, nil)
		w.change(func() {
			second := &target{conn: w.newConn()}
			second.conn.kill()
			old.targets[old.volumes[0]] = second
		})
		w.run(teardownTime[unmounting]+2*tick, tick, nil)
		w.expect("a second clear", func() bool { return w.changes[fault.Clear] == 2 })
	})
}

func TestAnothersPodIsNotCalledStuckOnceNothingIsLeft(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(false, unpublishFailsOnNone))
		w.begin()
		old := w.pods[0]
		w.change(func() {
			w.terminate(old)
			old.hasFinalizer, w.driverDown, old.targets[old.volumes[0]].conn = true, true, nil
		})
		w.run(time.Until(old.Deadline)+30*time.Second-2*tick, tick, nil)
		// No change of a mount announces this, so the next survey is the one that the agent asks for.
		w.mu.Lock()
		clear(old.targets)
		w.mu.Unlock()
		time.Sleep(time.Second)
		w.run(2*time.Minute, tick, nil)
		w.expect("no Event", func() bool { return !w.saw("FusePodStuck") })
	})
}
