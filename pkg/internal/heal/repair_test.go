package heal

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// barePod starts an agent that repairs, and returns a running pod that has no owner.
func (w *world) barePod(repair config.Repair, volumes ...*simVolume) *simPod {
	w.workload(1, time.Second, volumes...).Owner = policy.Owner{}
	return w.beginRepairing(repair)
}

// ownedPod is barePod for a pod that can be replaced.
func (w *world) ownedPod(repair config.Repair, volumes ...*simVolume) *simPod {
	w.workload(1, time.Second, volumes...)
	return w.beginRepairing(repair)
}

// beginRepairing returns the newest pod, once that runs.
func (w *world) beginRepairing(repair config.Repair) *simPod {
	w.cfg.Repair = repair
	w.begin()
	w.run(time.Second, tick, nil)
	return w.pods[len(w.pods)-1]
}

func TestARepairSurvivesAnAccidentAtEachStep(t *testing.T) {
	for kind, steps := range map[string][]helperStep{"staged": stagedSteps, "direct": directSteps} {
		for _, step := range steps {
			for _, what := range accidents {
				if what == doesNothing && !step.callsTheDriver() {
					continue
				}
				for name, c := range map[string]struct {
					repair     config.Repair
					crashLoops bool
				}{
					"first":                    {config.RepairFirst, false},
					"fallback":                 {config.RepairFallback, false},
					"while containers restart": {config.RepairFirst, true},
				} {
					t.Run(fmt.Sprint(kind, "/", step, " ", what, "/", name), func(t *testing.T) {
						simulate(t, 0, func(w *world) {
							v := w.volume(kind == "staged", unstageFailsOnDead)
							w.workload(1, time.Second, v)
							bare := w.barePod(c.repair, v)
							w.change(func() { w.crashLoops = c.crashLoops })
							w.strike(step, what)
							w.killAll()
							w.change(func() { w.workload(1, time.Second, v) })
							working := func() bool {
								return w.settled() && len(w.pods) == 3 && !slices.ContainsFunc(w.pods, func(p *simPod) bool { return !p.whole() || !p.Ready })
							}
							w.run(3*time.Minute, tick, working)
							w.run(2*time.Second, tick, nil)
							w.expect("the accident", func() bool { return w.helper.rate == 0 })
							w.expect("every pod to work, and nothing left behind", func() bool { return working() && !bare.Terminating() })
						})
					})
				}
			}
		}
	}
}

// strike has an accident happen to the next step of a kind.
func (w *world) strike(step helperStep, what accident) {
	w.change(func() { w.helper = helperTrouble{rate: 1, only: step, accident: what, once: true} })
}

func TestAProcessThatKeepsTheDeadMountIsNamedAndItsPodReplacedIfItMayBe(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true)
		w.workload(1, time.Second, v)
		bare := w.barePod(config.RepairFirst, v)
		w.change(func() { w.pods[0].clings, bare.clings = forever, time.Minute })
		w.killAll()
		w.run(30*time.Second, tick, nil)
		w.expect("one deletion with no hold of its own, and an Event", func() bool {
			return len(w.deletions) == 1 && w.node.holds == 1 && w.saw(bare.Name, "PID 7") && !w.saw("FuseRepairedInPlace")
		})
		w.run(time.Minute, tick, nil)
		w.expect("the repair once the process has let go", func() bool { return w.saw(bare.Name, "FuseRepairedInPlace") })
	})
}

func TestTwoAgentsDoNotFightOverTheTaintOfARemount(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true)
		bare := w.barePod(config.RepairFirst, v)
		w.start()
		other := w.agents[1]
		w.strike(publishStep, hangs)
		w.change(func() { other.crashed = true }) // for long enough to leave the remount to the first
		w.killAll()
		w.run(time.Minute, tick, func() bool { return v.mount.live() })
		w.change(func() { other.crashed = false })
		w.run(2*time.Minute, tick, func() bool { return bare.whole() && w.settled() })
		w.expect("a repair with few holds", func() bool { return bare.whole() && w.node.holds <= 3 })
	})
}

func TestAProcessIsLookedForThoughTheHelperDiesAfterItsSwap(t *testing.T) {
	simulate(t, 0, func(w *world) {
		bare := w.barePod(config.RepairFirst, w.volume(false))
		w.change(func() { bare.clings = forever })
		w.strike(swapStep, helperKilled)
		w.killAll()
		w.run(time.Minute, tick, nil)
		w.expect("an Event that names the process", func() bool { return w.saw("PID 7") })
	})
}

func TestAProcessIsRememberedThroughTheRepairOfAnotherVolume(t *testing.T) {
	for _, what := range []accident{doesNothing, helperKilled} {
		simulate(t, 0, func(w *world) {
			kept, other := w.volume(false), w.volume(false)
			bare := w.barePod(config.RepairFirst, kept, other)
			w.change(func() { bare.clings = 2 * time.Minute; bare.container[kept].kill() })
			w.run(10*time.Second, tick, nil)
			w.strike(publishStep, what)
			w.change(bare.container[other].kill)
			w.run(time.Minute, tick, nil)
			w.expect("live mounts, and no Event of a repair", func() bool { return bare.whole() && !w.saw("FuseRepairedInPlace") })
			w.run(time.Minute, tick, nil)
			w.expect("the Event once the process has let go", func() bool { return w.saw("FuseRepairedInPlace") })
		})
	}
}

func TestAProcessIsRememberedWhileAnotherVolumesDriverIsDown(t *testing.T) {
	simulate(t, 0, func(w *world) {
		kept, other := w.volume(false), w.volume(false)
		bare := w.barePod(config.RepairFirst, kept, other)
		w.change(func() { bare.clings = forever; bare.container[kept].kill() })
		w.run(10*time.Second, tick, nil)
		w.strike(publishStep, fails)
		w.change(bare.container[other].kill)
		w.run(5*time.Second, tick, nil)
		w.change(func() { w.driverDown = true })
		w.run(3*time.Minute, tick, nil)
		w.change(func() { w.driverDown = false })
		w.run(time.Minute, tick, nil)
		w.expect("live mounts, and no Event of a repair", func() bool { return bare.whole() && !w.saw("FuseRepairedInPlace") })
	})
}

func TestAPodThatHasLostItsMountsIsNotCalledRepaired(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(false)
		bare := w.barePod(config.RepairFirst, v)
		w.killAll()
		w.run(time.Minute, tick, bare.whole)
		w.change(func() {
			bare.stopContainer()
			w.informerLags, w.runtimeDown, bare.targets[v].conn = true, true, nil
		})
		w.run(10*time.Second, tick, nil)
		w.expect("no Event of a repair", func() bool { return !w.saw("FuseRepairedInPlace") })
	})
}

func TestTheSealOfAnAgentThatWasKilledIsLiftedByOneThatRanBesideIt(t *testing.T) {
	for _, crashLoops := range []bool{false, true} {
		simulate(t, 0, func(w *world) {
			bare := w.barePod(config.RepairFirst, w.volume(false))
			w.start()
			w.run(time.Second, tick, nil)
			other := w.agents[1]
			w.strike(publishStep, agentKilled)
			w.change(func() { other.crashed, w.crashLoops = true, crashLoops }) // for long enough to leave the remount to the first
			w.killAll()
			w.run(time.Minute, tick, func() bool { return len(w.agents) == 1 })
			w.change(func() { other.crashed = false })
			w.run(time.Minute, tick, nil)
			w.expect("a pod that works, and no seal", func() bool { return bare.whole() && w.settled() })
		})
	}
}

func TestDaemonsThatEndBeforeTheSwapAreNotRemountedForEver(t *testing.T) {
	for _, staged := range []bool{false, true} {
		simulate(t, 0, func(w *world) {
			w.workload(1, time.Second, w.volume(staged))
			w.barePod(config.RepairFirst, w.volume(staged))
			w.change(func() { w.helper.daemonsEndAtOnce = true })
			w.killAll()
			w.run(10*time.Minute, tick, nil)
			w.expect("few calls, an Event, and the pod that has an owner replaced", func() bool {
				return w.repairs["publishings"] < 20 && w.saw("FuseRepairFailed", "each new daemon has ended") && len(w.deletions) == 1
			})
		})
	}
}

func TestAPodWhoseProcessLetsGoJustInTimeStays(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(false))
		w.barePod(config.RepairFirst, w.volume(false))
		w.change(func() { w.pods[0].clings = 4500 * time.Millisecond })
		w.killAll()
		w.run(20*time.Second, tick, nil)
		w.expect("a repair and no deletion", func() bool { return w.saw(w.pods[0].Name, "FuseRepairedInPlace") && len(w.deletions) == 0 })
	})
}

func TestWithRepairOffAHelperThatCannotRunIsLeftAlone(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.helper.cannotRun = true
		w.barePod(config.RepairNever, w.volume(false))
		w.run(5*time.Minute, tick, nil)
		w.expect("no more than the first searches", func() bool { return w.repairs["searches for seals"] == promptRounds })
	})
}

func TestARemountThatFailsAfterAnotherAgentsRepairIsNotHeldAgainstThePod(t *testing.T) {
	simulate(t, 0, func(w *world) {
		pod := w.ownedPod(config.RepairFirst, w.volume(false))
		w.strike(coverStep, hangs)
		givenUp := time.Now().Add(remountTime + 2*time.Second) // a helper that hangs gets 2 s to exit
		w.killAll()
		w.run(5*time.Second, tick, nil)
		w.start()
		w.run(10*time.Second, tick, nil)
		w.stop(w.agents[1])
		w.run(time.Until(givenUp)+2*tick, tick, nil)
		w.expect("a repair, and no word of a failure", func() bool { return pod.whole() && !w.saw("FuseRepairFailed") })

		w.killAll()
		w.run(20*time.Second, tick, nil)
		w.expect("the next death to be repaired too", func() bool { return pod.whole() && len(w.deletions) == 0 })
	})
}

func TestAPodThatIsSparedAfterAFailedDeletionIsRepaired(t *testing.T) {
	simulate(t, 0, func(w *world) {
		pod := w.ownedPod(config.RepairFallback, w.volume(false))
		w.change(func() { w.api = apiTrouble{rate: 1, only: "/pods/", mishap: serverError} })
		w.killAll()
		w.run(time.Second, tick, nil)
		w.change(func() {
			pod.Annotation, w.api = policy.AnnotationRepair, apiTrouble{}
			pod.update()
		})
		w.run(20*time.Second, tick, nil)
		w.expect("a repair", func() bool { return pod.whole() && len(w.deletions) == 0 })
	})
}
