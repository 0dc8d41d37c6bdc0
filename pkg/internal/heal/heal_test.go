package heal

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// begin starts an agent, and waits for the workloads to run.
func (w *world) begin() {
	w.start()
	w.run(time.Minute, tick, w.settled)
}

func (w *world) killAll() {
	w.change(func() {
		for _, p := range w.pods {
			for _, c := range p.container {
				c.kill()
			}
		}
	})
	time.Sleep(tick)
}

func (w *world) expect(what string, holds func() bool) {
	w.t.Helper()
	w.change(func() {
		if !holds() {
			w.t.Errorf("want %s; got %d holds, %d deletions, the changes %v and the Events %q", what, w.node.holds, len(w.deletions), w.changes, w.events)
		}
	})
}

func TestAKillLoopSlowsDownAndEnds(t *testing.T) {
	const replicas = 100
	simulate(t, 0, func(w *world) {
		w.workload(replicas, time.Second, w.volume(false))
		w.begin()
		w.change(func() { w.daemonsDie = true })
		w.killAll()
		w.run(time.Hour, time.Second, func() bool { return len(w.deletions) >= 10*replicas })

		// Each round takes all replicas, and begins this many seconds after the last at the earliest.
		for round, pause := range []float64{0, 0, 10, 20, 40, 80, 160, 300, 300} {
			got := w.deletions[(round+1)*replicas].Sub(w.deletions[round*replicas]).Seconds()
			if got < pause-1 || got > pause+3 {
				w.t.Errorf("round %d came %v s after the last, want %v", round+2, got, pause)
			}
		}
		w.change(func() { w.daemonsDie = false })
		w.run(11*time.Minute, 2*time.Second, func() bool { return w.saw("FuseHealed", "live mount") })
		w.expect("Events for the back-off and the healing", func() bool { return w.saw("FuseBackingOff") && w.saw("FuseHealed", "live mount") })
	})
}

func TestDeathsThatAreFarApartAreAllHealedAtOnce(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(false))
		w.start()
		for death := range 10 {
			w.run(90*time.Second, time.Second, nil)
			w.killAll()
			if synctest.Wait(); len(w.deletions) != death+1 {
				w.t.Fatalf("death %d was not healed at once", death+1)
			}
		}
	})
}

func TestEveryKindOfDriverIsHealedInOneRound(t *testing.T) {
	for name, c := range map[string]struct {
		quirks []quirk
		clears int
	}{
		"a kind one":                           {nil, 0},
		"unstaging leaves the dead mount":      {[]quirk{unstageLeavesDead}, 1},
		"and kubelet does not notice":          {[]quirk{unstageLeavesDead, statIsCached}, 1},
		"unstaging fails on it":                {[]quirk{unstageFailsOnDead}, 1},
		"unpublishing fails on it":             {[]quirk{unpublishFailsOnDead}, 2},
		"unpublishing fails on it and on none": {[]quirk{unpublishFailsOnDead, unpublishFailsOnNone}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				w.workload(2, 30*time.Second, w.volume(true, c.quirks...))
				w.begin()
				w.killAll()
				w.run(time.Minute, tick, nil)
				w.expect("both healed in one hold, with no staging plug", func() bool {
					told := w.count("ReplicaSet/", "FuseHealed") == 2 && w.count("PersistentVolumeClaim/", "FuseHealed") == 2 && w.count("FuseHealed") == 4
					return told && w.node.holds == 1 && len(w.deletions) == 2 && w.changes[fault.Clear] == c.clears && w.changes[fault.PlugStaging] == 0
				})
			})
		})
	}
}

func TestAnAgentLeavesAnothersTaintUntilItHasJudgedEveryDeath(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.abandonHold()
		w.change(func() { w.probesLag = true })
		w.start()
		w.run(5*time.Second, tick, nil)
		w.expect("the taint to stay", func() bool { return w.node.tainted })
		w.change(func() { w.troubles = troubles{} })
		w.run(time.Minute, tick, w.settled)
		w.expect("the pod healed in that one hold", func() bool { return w.settled() && w.node.holds == 1 && len(w.deletions) == 1 })
	})
}

// abandonHold leaves a hold with no agent, whose pod is terminating and whose volume kubelet will fail to unstage.
func (w *world) abandonHold() *simVolume {
	v := w.volume(true)
	w.workload(1, time.Second, v)
	w.begin()
	w.change(func() { w.runtimeDown, w.unstageFails = true, true })
	w.killAll()
	w.run(time.Minute, tick, func() bool { return len(w.deletions) == 1 })
	w.stop(w.agents[0])
	return v
}

func TestAStagingThatGoesBareBeforeItIsJudgedKeepsAnothersTaint(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.abandonHold()
		w.change(func() { w.probesLag, w.runtimeDown = true, false })
		w.start()
		w.run(5*time.Second, tick, nil)
		w.change(func() { v.mount, v.blamed, w.probesLag = nil, time.Now(), false })
		w.run(5*time.Second, tick, nil)
		w.expect("the taint to stay", func() bool { return w.node.tainted && w.node.holds == 1 })
	})
}

func TestAnAgentThatGivesUpTaintingFollowsAnothersHold(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true)
		w.workload(1, time.Second, v)
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "PATCH /api/v1/nodes", mishap: serverError} })
		w.killAll()
		w.run(time.Second, tick, nil)
		// Another agent has more luck, and goes away in the middle of its hold.
		w.change(func() {
			w.node.tainted, w.node.value = true, fmt.Sprint(time.Now().Add(30*time.Second).Unix())
			w.node.version++
			w.runtimeDown, v.mount, v.blamed = true, nil, time.Now()
			w.terminate(w.pods[0])
		})
		w.run(2*time.Second, tick, nil)
		w.change(func() { w.driverDown = true })
		w.run(2*time.Second, tick, nil)
		w.change(func() { w.api = apiTrouble{} })
		w.run(time.Minute, tick, func() bool { return !w.node.tainted })
		w.expect("a plug before the release", func() bool { return !w.node.tainted && v.mount != nil && v.mount.Plug })
	})
}

func TestAHoldThatEndsEarlyOutlastsAnotherAgentsDeletion(t *testing.T) {
	for name, overlap := range map[string]bool{"which runs beside it": true, "which has gone": false} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				w.workload(1, time.Second, w.volume(true))
				w.begin()
				w.change(func() { w.api = apiTrouble{rate: 1, only: "DELETE", mishap: lateCommit, sparesTrials: true} })
				w.killAll()
				w.run(time.Second, tick, nil)
				if w.change(func() { w.driverDown = true }); !overlap {
					w.stop(w.agents[0])
				}
				w.start()
				w.run(lateCommitTime+time.Second, tick, nil)
				w.expect("the late deletion, and then the release", func() bool { return len(w.deletions) == 1 && !w.node.tainted })
			})
		})
	}
}

// The daemon can die again before the deletion is committed.
func TestAHoldOutlastsADeletionThoughTheDriverHasRepairedTheVolume(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true)
		w.workload(1, time.Second, v)
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "DELETE", mishap: lateCommit, sparesTrials: true} })
		w.killAll()
		w.run(time.Second, tick, nil)
		w.change(func() { w.repair(w.pods[0], v, true) })
		w.run(requestTimeout-2*time.Second, tick, nil)
		w.expect("the taint to stay", func() bool { return len(w.deletions) == 0 && w.node.tainted })
		w.run(lateCommitTime, tick, nil)
		w.expect("the late deletion, and then the release", func() bool { return len(w.deletions) == 1 && !w.node.tainted })
	})
}

func TestARepairIsToldThoughItReachesTheContainerBeforeTheClaimIsRead(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(false)
		w.cfg.DriverSettings[v.Driver] = profile.Profile{Wait: time.Minute}
		w.workload(1, time.Second, v)
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "/persistent", mishap: noAnswer} })
		w.killAll()
		w.change(func() { w.repair(w.pods[0], v, false) })
		w.run(time.Second, tick, nil)
		w.change(func() { w.pods[0].container[v] = w.pods[0].targets[v].conn })
		w.run(5*time.Second, tick, nil)
		w.expect("the repair to be told", func() bool { return w.saw("FuseMountRepaired") && len(w.deletions) == 0 })
	})
}

func TestATaintThatDoesNotStickIsNotWrittenWithoutPause(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(true))
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "PATCH /api/v1/nodes", mishap: emptyOK} })
		w.killAll()
		w.run(time.Minute, tick, nil)
		w.expect("about one write a second", func() bool { return w.node.asked > 0 && w.node.asked <= 70 })
	})
}

func TestABurstOfOtherWritesToTheNodeDelaysAHoldOnlyBriefly(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(true))
		w.begin()
		w.change(func() { w.node.contested = 7 })
		w.killAll()
		w.run(2*time.Second, tick, nil)
		w.expect("the deletion", func() bool { return len(w.deletions) == 1 })
	})
}

func TestAnAgentThatTaintsLateKnowsThatTheDriverLeftTheDeadMount(t *testing.T) {
	simulate(t, 0, func(w *world) {
		v := w.volume(true, unstageLeavesDead, statIsCached)
		w.workload(1, time.Second, v)
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "PATCH /api/v1/nodes", mishap: serverError} })
		w.killAll()
		// Another agent has more luck, clears the mount, and goes away.
		w.change(func() {
			w.node.tainted, w.node.value = true, fmt.Sprint(time.Now().Add(40*time.Second).Unix())
			w.node.version++
			w.terminate(w.pods[0])
		})
		w.run(4*time.Second, tick, nil)
		w.change(func() { v.mount, v.blamed = nil, time.Now() })
		w.run(time.Second, tick, nil)
		w.change(func() { w.api = apiTrouble{} })
		w.run(time.Minute, tick, func() bool { return !w.node.tainted })
		w.run(2*time.Second, tick, nil)
		w.expect("a release with no failure", func() bool { return !w.node.tainted && !w.saw("FuseRestageFailed") })
	})
}

func TestRoundsThatDoNotHelpStopUntilSomethingChanges(t *testing.T) {
	for name, c := range map[string]struct {
		staged bool
		cure   func(*world, *simVolume)
	}{
		"unstaging keeps failing":          {true, func(w *world, _ *simVolume) { w.unstageFails = false; w.restartDriver() }},
		"replacements get the same daemon": {false, func(_ *world, v *simVolume) { v.mount.Origin, v.mount = "", nil }},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				v := w.volume(c.staged, sharesOneMount)
				w.workload(1, time.Second, v)
				w.begin()
				w.change(func() { w.unstageFails = true })
				w.killAll()
				w.run(time.Hour, time.Second, nil)
				w.expect("two rounds and a Warning", func() bool { return len(w.deletions) == 2 && !w.node.tainted && w.saw("[NotHelping]", "umount -l '") })
				w.change(func() { c.cure(w, v) })
				w.run(time.Minute, tick, nil)
				w.expect("a third round that heals", func() bool { return len(w.deletions) == 3 && w.settled() })
			})
		})
	}
}

func TestANodeIsHeldAtMostFiveMinutesInThirty(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, 90*time.Second, w.volume(true))
		w.begin()
		w.change(func() { w.unstageFails = true })
		w.killAll()
		var held time.Duration
		w.run(29*time.Minute, time.Second, func() bool {
			if w.node.tainted {
				held += time.Second
			} else if w.saw("NotHelping") && !w.saw("BudgetSpent") {
				w.restartDriver() // which would be worth a third round
			}
			return false
		})
		w.expect("two holds of two minutes", func() bool {
			return held > 2*time.Minute && held < 5*time.Minute && len(w.deletions) == 2 && w.saw("BudgetSpent", "kubectl cordon")
		})
		w.change(func() { w.unstageFails = false })
		w.run(10*time.Minute, time.Second, w.settled)
		w.expect("healing once the budget is back", w.settled)
	})
}

func TestARemovalThatCannotSucceedGetsAnEventAndNoTaint(t *testing.T) {
	for name, what := range map[string]mishap{"400": denied, "429": busy, "500": serverError, "no answer": noAnswer, "no connection": unreachable} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				w.workload(1, time.Second, w.volume(true))
				w.workload(1, time.Second, w.volume(false))
				w.begin()
				w.change(func() { w.api = apiTrouble{rate: 1, only: "DELETE", mishap: what} })
				w.killAll()
				w.run(45*time.Second, tick, nil)
				for _, kind := range []string{"Pod/", "ReplicaSet/", "PersistentVolumeClaim/"} {
					w.expect("an Event for each "+kind, func() bool { return w.count(kind, "FusePodSpared", "[APIRefused]") == 2 })
				}
				w.expect("no hold", func() bool { return w.node.holds == 0 })
				w.change(func() { w.api = apiTrouble{} })
				w.run(time.Minute, tick, w.settled)
				w.expect("healing afterwards", w.settled)
			})
		})
	}
}

func TestAHoldThatAchievedNothingIsFollowedByAnother(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(true))
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "DELETE", mishap: serverError, sparesTrials: true} })
		w.killAll()
		w.run(3*time.Minute, tick, nil)
		w.change(func() { w.api = apiTrouble{} })
		w.run(5*time.Minute, tick, w.settled)
		w.expect("healing", func() bool { return w.settled() && w.node.holds > 2 })
	})
}

func TestANewAgentFindsTheClearedVolumesOfAHold(t *testing.T) {
	// The taint's value has no room to name eleven.
	for _, volumes := range []int{1, 11} {
		simulate(t, 0, func(w *world) {
			for range volumes {
				w.workload(1, time.Second, w.volume(true, unstageFailsOnDead))
			}
			w.begin()
			w.change(func() { w.unstageFails = true })
			w.killAll()
			w.run(time.Minute, tick, func() bool { return w.changes[fault.Clear] == volumes })
			w.stop(w.agents[0])
			w.start()
			w.run(time.Minute, tick, func() bool { return !w.node.tainted })
			w.expect("a plug on each before the release", func() bool { return w.changes[fault.PlugStaging] == volumes && !w.node.tainted })
		})
	}
}

func TestSomeoneElsesDeletionIsNotClaimed(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(false))
		w.begin()
		w.change(func() { w.api = apiTrouble{rate: 1, only: "DELETE", mishap: serverError} })
		w.killAll()
		w.change(func() { w.api.mishap = denied })
		w.run(time.Minute, tick, nil)
		w.change(func() { w.terminate(w.pods[0]) })
		w.run(time.Minute, tick, nil)
		w.expect("no Event of a deletion", func() bool { return w.saw("APIRefused") && !w.saw("FusePodDeleted") })
	})
}

func TestEveryIncidentEnds(t *testing.T) {
	for want, after := range map[string]func(*world){
		"FuseReplacementNotSeen":  func(w *world) { w.unplaced = nil },
		"still has no live mount": func(w *world) { w.pods, w.driverDown = nil, true },
		"FusePodStuck":            func(w *world) { w.runtimeDown = true },
	} {
		t.Run(want, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				w.workload(1, time.Second, w.volume(false))
				w.begin()
				w.killAll()
				w.change(func() { after(w) })
				w.run(6*time.Minute, time.Second, nil)
				w.expect(want+", and no healing", func() bool { return w.saw(want) && !w.saw("FuseHealed") })
			})
		})
	}
}
