package heal

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// These tests are about the paths that a remount leaves bare. The world fails any in which a container can write to one.

func TestAPodThatWaitsForAVolumeCannotWriteToWhatAKilledRemountHasLeft(t *testing.T) {
	for name, c := range map[string]struct {
		quirks []quirk
		noHold bool
	}{
		"a plain driver":               {},
		"a driver that remembers":      {quirks: []quirk{unstageFailsOnDead}},
		"with no taint and no restage": {noHold: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				v := w.volume(true, c.quirks...)
				if c.noHold {
					w.cfg.Restage, w.cfg.DriverSettings[plainDriver] = false, profile.Profile{NoHold: true}
				}
				bare := w.barePod(config.RepairFirst, v)
				w.change(func() {
					w.driverDown = true
					w.workload(1, time.Second, v).Owner = policy.Owner{}
					v.mount.kill()
				})
				w.run(time.Second, tick, nil)
				waiting := w.pods[1]
				w.strike(detachStagingStep, agentKilled)
				w.change(w.restartDriver)
				time.Sleep(15 * time.Second) // in which kubelet is still backing off
				w.expect("a bare staging directory, and a pod that is not published", func() bool { return v.mount == nil && len(waiting.targets) == 0 })
				w.stop(w.agents[0])
				w.run(time.Second, tick, nil)
				w.expect("a container that cannot write there", func() bool { return waiting.container != nil && !waiting.onDisk() })

				w.start()
				w.run(time.Minute, tick, nil)
				w.expect("an Event for a person", func() bool { return w.saw(waiting.Name, "FuseMountMissing") })
				w.change(func() { w.terminate(waiting) })
				w.calmDown()
				w.expect("a repair, and nothing left behind", func() bool { return bare.whole() && w.settled() })
			})
		})
	}
}

// failUnstage returns once a bare pod's remount has failed at the unstage, and the taint has gone.
func (w *world) failUnstage(what accident) (*simVolume, *simPod) {
	v := w.volume(true, unstageFailsOnDead)
	bare := w.barePod(config.RepairFirst, v)
	w.change(func() { w.helper = helperTrouble{rate: 1, only: unstageStep, accident: what} })
	w.killAll()
	w.run(2*time.Minute, tick, func() bool { return w.saw(bare.Name, "FuseRepairFailed") && !w.node.tainted })
	return v, bare
}

func TestAnUnstageThatIsCarriedOutLateLeavesNothingBare(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v, bare := w.failUnstage(hangs)
		for range 2 { // the calls of several attempts may be queued
			w.change(func() { v.mount, v.emptied = nil, time.Now() })
			w.run(tick, tick, nil)
			w.expect("a plug", func() bool { return v.mount != nil && v.mount.Plug })
		}
		w.change(func() { w.workload(1, time.Second, v) })
		w.calmDown()
		w.expect("a repair, and nothing left behind", func() bool { return bare.whole() && w.settled() })
	})
}

func TestALatePlugThatFailsIsReportedOnceAndTriedAgain(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v, bare := w.failUnstage(hangs)
		for _, timesBare := range []int{1, 2} {
			w.change(func() { v.mount, w.helper.changesFail, w.driverDown = nil, true, true })
			w.run(3*time.Minute, tick, nil)
			w.expect("one Event for each time", func() bool {
				return w.count("Pod/"+bare.Name, "cannot be plugged", "cordon the node") == timesBare
			})
			w.change(func() { w.helper.changesFail = false })
			w.run(10*time.Second, tick, nil)
			w.expect("a plug", func() bool { return v.mount != nil && v.mount.Plug })
		}
	})
}

func TestALatePlugThatFailsIsNotReportedAgainAfterEachRemount(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v, bare := w.failUnstage(hangs)
		w.change(func() {
			v.mount, w.helper = nil, helperTrouble{rate: 1, only: sealStep, accident: fails, changesFail: true}
		})
		w.run(15*time.Minute, tick, nil)
		w.expect("more remounts", func() bool { return w.repairs["step "+string(fails)] > 1 })
		w.expect("one Event", func() bool { return w.count("Pod/"+bare.Name, "cannot be plugged", "cordon the node") == 1 })
	})
}

func TestNoPlugGetsInADriversWayIfEveryCallWasAnswered(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v, _ := w.failUnstage(fails)
		w.change(func() { v.mount = nil })
		w.run(time.Second, tick, nil)
		w.expect("the path as the driver has left it", func() bool { return v.mount == nil })
	})
}

func TestAPodWithAnotherVolumeUnmountedIsReportedAndNotCalledRepaired(t *testing.T) {
	for _, failsAtFirst := range []bool{false, true} {
		simulate(t, 0, func(w *world) {
			dead, unmounted := w.volume(false), w.volume(false)
			bare := w.barePod(config.RepairFirst, dead, unmounted)
			if failsAtFirst {
				w.strike(publishStep, fails)
			}
			w.change(func() {
				bare.container[dead].kill()
				bare.stopContainer()
				w.runtimeDown, bare.targets[unmounted].conn = true, nil
			})
			w.run(time.Minute, tick, nil)
			w.expect("a remount, and no Event of a repair", func() bool { return bare.targets[dead].conn.live() && !w.saw("Repaired") })
			w.expect("an Event that names the path", func() bool { return w.saw("Pod/"+bare.Name, "FuseMountMissing", bare.path(unmounted)) })
		})
	}
}

func TestAPodThatWaitsForAnotherDeadVolumeIsNotCalledRepaired(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.cfg.Repair = config.RepairFirst
		direct, staged := w.volume(false), w.volume(true)
		staged.record, staged.mount = true, w.newPlug()
		w.workload(1, time.Second, direct, staged)
		w.run(time.Second, tick, nil)
		waiting := w.pods[0]
		w.change(waiting.targets[direct].conn.kill)
		// A new agent gives kubelet some seconds to unstage, before it asks which pods want the volume.
		w.start()
		w.run(3*time.Second, tick, nil)
		w.expect("a remount", func() bool { return waiting.targets[direct].conn.live() })
		w.run(10*time.Second, tick, nil)
		w.expect("a deletion, and no Event of a repair", func() bool { return w.saw("FusePodDeleted") && !w.saw("FuseRepairedInPlace") })
	})
}

func TestAPodThatIsBoundToTheSealOfAKilledRemountIsLeftToAPerson(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true)
		p := w.ownedPod(config.RepairFirst, v)
		w.stop(w.agents[0])
		w.change(func() {
			p.stopContainer()
			v.mount, v.sealed, p.targets[v] = nil, true, &target{bareBind: true}
			w.startContainer(p)
		})
		w.start()
		w.run(2*time.Minute, tick, nil)
		w.expect("an Event, no deletion, and nothing more owed", func() bool {
			return w.saw("Pod/"+p.Name, "FuseMountMissing") && len(w.deletions) == 0 && w.settled()
		})
	})
}
