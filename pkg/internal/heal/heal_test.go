package heal

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var seeds = flag.Uint64("seeds", 40, "how many random histories to try")

const tick = 250 * time.Millisecond

// simulate also fails if a goroutine outlives the agent.
func simulate(t *testing.T, seed uint64, scenario func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, seed)
		defer func() { w.agent.stop() }()
		scenario(w)
	})
}

func TestRandomHistories(t *testing.T) {
	deletions := 0
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			simulate(t, seed, func(w *world) {
				w.populate()
				w.start()
				for range 80 {
					w.disturb()
					w.run(time.Duration(w.random.IntN(12))*tick, tick, nil)
				}
				w.change(func() { w.driverDown, w.informerLags, w.daemonsDie, w.errorRate = false, false, false, 0 })
				w.run(time.Hour, time.Second, func() bool { return !w.tainted && len(w.unplaced) == 0 && len(w.owed()) == 0 })
				w.run(5*time.Second, time.Second, nil)
				w.change(func() {
					if deletions += len(w.deletions); w.tainted || len(w.owed()) > 0 {
						w.t.Errorf("at the end the taint is %v, and these were never deleted: %v", w.tainted, w.owed())
					}
				})
			})
		})
	}
	t.Logf("%d deletions were checked", deletions)
}

func (w *world) populate() {
	w.uneven = true
	if w.random.IntN(4) == 0 {
		w.cfg.Method = config.Evict
	}
	for i := range 5 {
		w.volume(i < 3)
	}
	for range 6 {
		volumes := slices.Clone(w.volumes)
		w.random.Shuffle(len(volumes), func(i, j int) { volumes[i], volumes[j] = volumes[j], volumes[i] })
		template := w.workload(1+w.random.IntN(3), 10*time.Second, volumes[:1+w.random.IntN(2)]...)
		template.RunsToCompletion = w.random.IntN(6) == 0
		switch w.random.IntN(16) {
		case 0:
			template.Owner = policy.Owner{}
		case 1:
			template.PassesTaint = true
		}
	}
}

func (w *world) disturb() {
	if w.random.IntN(25) == 0 {
		crash := w.random.IntN(2) == 0
		w.change(func() { w.agent.crashed = crash })
		w.agent.stop()
		w.run(time.Duration(w.random.IntN(8))*tick, tick, nil)
		w.start()
		return
	}
	w.change(func() {
		if len(w.pods) == 0 {
			return
		}
		p := w.pods[w.random.IntN(len(w.pods))]
		v := p.volumes[w.random.IntN(len(p.volumes))]
		switch n := w.random.IntN(20); {
		case n < 7:
			kill(p.mounts[v])
		case n < 9:
			w.repair(p, v)
		case n < 10:
			p.Annotation = []string{"", "", policy.AnnotationReport}[w.random.IntN(3)]
			p.update()
		case n < 11 && !p.Terminating():
			w.terminate(p)
		case n < 12 && p.RunsToCompletion:
			p.Finished, p.mounts = true, nil
			p.Pending = false
			p.update()
		case n < 13 && len(w.unplaced) > 0: // it lands, whatever the taint says
			w.place(w.unplaced[0])
			w.unplaced = w.unplaced[1:]
		case n < 15:
			w.errorRate = []float64{0, 0, 0.3, 1}[w.random.IntN(4)]
		case n < 17:
			w.informerLags = w.random.IntN(3) == 0
		case n < 19:
			w.driverDown = w.random.IntN(4) == 0
		default:
			w.daemonsDie = w.random.IntN(3) == 0
		}
	})
}

func (w *world) repair(p *simPod, v *simVolume) {
	broken, fresh := p.mounts[v], w.connect()
	if !dead(broken) {
		return
	}
	if v.staging == broken {
		v.staging = fresh
	}
	for _, user := range w.users(v) {
		if user.mounts[v] == broken {
			user.mounts[v] = fresh
		}
	}
}

// owed lists the broken pods that nothing excuses the agent from deleting.
func (w *world) owed() (names []string) {
	blocked := map[*simVolume]bool{}
	held := func(p *simPod) bool {
		return slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return blocked[v] })
	}
	for range w.volumes {
		for _, v := range w.volumes {
			blocked[v] = dead(v.staging) && slices.ContainsFunc(w.users(v), func(p *simPod) bool {
				return !p.Terminating() && (p.spared() || p.PassesTaint || held(p))
			})
		}
	}
	for _, p := range w.pods {
		if p.Terminating() || p.Pending || p.broken() && !p.spared() && !p.Finished && !held(p) {
			names = append(names, p.Name)
		}
	}
	return names
}

func (w *world) killAll() {
	w.change(func() {
		for _, p := range w.pods {
			for _, c := range p.mounts {
				kill(c)
			}
		}
	})
	time.Sleep(tick)
}

func (w *world) settled() bool { return len(w.unplaced) == 0 && len(w.owed()) == 0 }

func (w *world) saw(texts ...string) bool {
	return slices.ContainsFunc(w.events, func(event string) bool {
		return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(event, text) })
	})
}

func TestAKillLoopSlowsDownAndEnds(t *testing.T) {
	const replicas = 100
	simulate(t, 0, func(w *world) {
		w.workload(replicas, time.Second, w.volume(false))
		w.start()
		w.run(time.Minute, tick, w.settled)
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
		if !w.saw("FuseBackingOff") || !w.saw("FuseHealed", "live mount") {
			w.t.Error("there was no Event for the back-off, or none for the healing")
		}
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

func TestANodeIsHeldAtMostFiveMinutesInThirty(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, 90*time.Second, w.volume(true))
		w.start()
		w.run(time.Minute, tick, w.settled)
		w.change(func() { w.keepStaged = true })
		w.killAll()
		var held time.Duration
		w.run(29*time.Minute, time.Second, func() bool {
			if w.tainted {
				held += time.Second
			}
			return false
		})
		if held < 2*time.Minute || held > 5*time.Minute || len(w.deletions) != 2 || !w.saw("BudgetSpent", "kubectl cordon") {
			w.t.Errorf("the node was held for %v, with %d deletions and the Events %q", held, len(w.deletions), w.events)
		}
		w.change(func() { w.keepStaged = false })
		if w.run(10*time.Minute, time.Second, w.settled); !w.settled() {
			w.t.Error("the volume was not healed once the budget was back")
		}
	})
}

func TestAHoldThatAchievedNothingIsFollowedByAnother(t *testing.T) {
	simulate(t, 0, func(w *world) {
		w.workload(1, time.Second, w.volume(true))
		w.start()
		w.run(time.Minute, tick, w.settled)
		w.change(func() { w.deletesFail = true })
		w.killAll()
		w.run(40*time.Second, tick, nil)
		w.change(func() { w.deletesFail = false })
		if w.run(time.Minute, tick, w.settled); !w.settled() {
			w.t.Error("the volume was not healed")
		}
	})
}

func TestEveryIncidentEnds(t *testing.T) {
	for want, after := range map[string]func(*world){
		"on another node":         func(w *world) { w.unplaced = nil },
		"still has no live mount": func(w *world) { w.pods, w.driverDown = nil, true },
	} {
		t.Run(want, func(t *testing.T) {
			simulate(t, 0, func(w *world) {
				w.workload(1, time.Second, w.volume(false))
				w.start()
				w.run(time.Minute, tick, w.settled)
				w.killAll()
				w.change(func() { after(w) })
				if w.run(6*time.Minute, time.Second, nil); !w.saw(want) {
					w.t.Errorf("the Events are %q", w.events)
				}
			})
		})
	}
}
