package heal

import (
	"flag"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

var seeds = flag.Uint64("seeds", 60, "how many random histories to try")

// The properties, and where each is checked:
//
//	no container starts on a bare directory through the agent's doing   startContainer
//	no live or used mount is detached                                   changeStaging, changeTarget
//	no pod is deleted that is spared or works                           checkRemovalSent, checkRemoval
//	no staged pod is deleted while the taint is not really on           checkRemoval
//	no broken pod goes untold for a minute                              checkSilence
//	no false "healed"                                                   checkHealed
//	no container can write to a directory that a remount has bared      checkStartOnDirectory
//	no live path is remounted, and none is staged without the taint     checkRemount, checkHeld
//	no mount of an excluded pod is touched                              checkMayTouch
//	no pod is deleted before its repair, if that comes first            checkRepairCameFirst
//	no false "repaired in place"                                        checkRepaired
//	no taint, seal or bare path is left, and all that can be healed is  below
func TestRandomHistories(t *testing.T) {
	totals := map[string]int{"stagings": 0, "publishings": 0, "swaps": 0, "holders": 0, "abandoned seals": 0, "starts on a seal": 0}
	for _, what := range accidents {
		totals["step "+string(what)] = 0
	}
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			simulate(t, seed, func(w *world) {
				w.cfg.Repair = []config.Repair{config.RepairNever, config.RepairFallback, config.RepairFirst}[seed%3]
				w.populate()
				w.start()
				for range 80 {
					w.disturb()
					if w.run(time.Duration(w.random.IntN(12))*tick, tick, nil); w.random.IntN(20) == 0 {
						w.run(70*time.Second, 2*tick, nil)
					}
				}
				w.calmDown()
				w.change(func() {
					if w.node.tainted || len(w.owed()) > 0 {
						w.t.Errorf("at the end the taint is %v, and these are not healed: %v", w.node.tainted, w.owed())
					}
					totals["deletions"] += len(w.deletions)
					totals["repaired in place"] += w.count("FuseRepairedInPlace")
					totals["failed repairs"] += w.count("FuseRepairFailed")
					for what, count := range w.repairs {
						totals[what] += count
					}
					totals["holds"] += w.node.holds
					totals["healed"] += w.count("FuseHealed")
					totals["failed restages"] += w.count("FuseRestageFailed")
					for _, action := range []fault.MountAction{fault.Clear, fault.PlugStaging, fault.PlugTarget} {
						totals[string(action)] += w.changes[action]
					}
				})
			})
		})
	}
	t.Logf("checked: %v", totals)
	for what, count := range totals {
		if count == 0 && flag.Lookup("test.run").Value.String() == "" {
			t.Errorf("the histories had no %s", what)
		}
	}
}

func (w *world) populate() {
	w.uneven, w.namesMounts = true, w.random.IntN(2) == 0
	if w.random.IntN(4) == 0 {
		w.cfg.Method = config.Evict
	}
	unstaging := [][]quirk{nil, {unstageLeavesDead}, {unstageLeavesDead, statIsCached}, {unstageFailsOnDead}}
	unpublishing := [][]quirk{nil, nil, nil, {unpublishFailsOnDead}, {unpublishFailsOnNone}, {unpublishFailsOnDead, unpublishFailsOnNone}}
	for i := range 5 {
		quirks := unpublishing[w.random.IntN(len(unpublishing))]
		if i < 3 {
			quirks = slices.Concat(quirks, unstaging[w.random.IntN(len(unstaging))])
		}
		w.volume(i < 3, quirks...)
	}
	for range 6 {
		volumes := slices.Clone(w.volumes)
		w.random.Shuffle(len(volumes), func(i, j int) { volumes[i], volumes[j] = volumes[j], volumes[i] })
		template := w.workload(1+w.random.IntN(3), 10*time.Second, volumes[:1+w.random.IntN(2)]...)
		template.RunsToCompletion = w.random.IntN(6) == 0
		switch w.random.IntN(24) {
		case 0:
			template.Owner = policy.Owner{}
		case 1:
			template.PassesTaint = true
		case 2:
			template.Annotation = policy.AnnotationRepair
		}
		if w.cfg.Repair != config.RepairNever {
			w.varyRepair(template)
		}
	}
}

func (w *world) disturb() {
	if w.random.IntN(12) == 0 {
		w.disturbAgents()
		return
	}
	w.change(func() {
		if len(w.pods) == 0 {
			return
		}
		p := w.pods[w.random.IntN(len(w.pods))]
		v := p.volumes[w.random.IntN(len(p.volumes))]
		switch n := w.random.IntN(28); {
		case w.cfg.Repair != config.RepairNever && w.random.IntN(4) == 0:
			w.disturbRepairs(p, v)
		case n < 7:
			p.container[v].kill()
		case n < 9:
			w.stopDaemon(p, v)
		case n < 11:
			w.repair(p, v, n == 9)
		case n < 12:
			p.Annotation = []string{"", "", policy.AnnotationRepair, policy.AnnotationReport}[w.random.IntN(4)]
			p.update()
		case n < 13 && !p.Terminating():
			w.terminate(p)
		case n < 14 && p.RunsToCompletion:
			p.stopContainer()
			p.Finished, p.Pending = true, false
			p.update()
		case n < 15 && len(w.unplaced) > 0 && !w.informerLags:
			w.placeNext() // the scheduler had chosen the node before it saw the taint
		case n < 16:
			w.api = apiTrouble{rate: 0.7, only: "/pods/", mishap: lateCommit, sparesTrials: true}
		case n < 19:
			only := []string{"", "", "/nodes", "/pods/", "/persistent"}[w.random.IntN(5)]
			w.api = apiTrouble{rate: []float64{0, 0, 0, 0.3, 1}[w.random.IntN(5)], only: only, mishap: mishap(w.random.IntN(2) * w.random.IntN(int(mishaps)))}
		case n < 21:
			w.informerLags = w.random.IntN(4) == 0
		case n < 23:
			if down := w.random.IntN(4) == 0; down || w.driverDown {
				w.restartDriver()
				w.driverDown = down
			}
		case n < 25:
			w.runtimeDown = w.random.IntN(4) == 0
		case n < 26:
			w.unstageFails = w.random.IntN(4) == 0
		default:
			w.daemonsDie = w.random.IntN(4) == 0
		}
	})
}

// disturbAgents stops or kills an agent and starts the next, or runs two for a while as an upgrade does.
func (w *world) disturbAgents() {
	if len(w.agents) == 1 && w.random.IntN(2) == 0 {
		w.start()
		return
	}
	old, crash := w.agents[0], w.random.IntN(2) == 0
	w.change(func() { old.crashed = old.crashed || crash })
	w.replace(old)
}

// stopDaemon has a daemon unmount its own mount point as it exits.
func (w *world) stopDaemon(p *simPod, v *simVolume) {
	t := p.targets[v]
	if t == nil || t.conn == nil || t.conn.dead() || p.container == nil {
		return
	}
	if t.conn.kill(); v.staged {
		v.mount = nil
	} else {
		t.conn = nil
	}
}

// repair is the driver's own, which may or may not reach the containers.
func (w *world) repair(p *simPod, v *simVolume, inContainers bool) {
	broken, fresh := p.container[v], w.startDaemon()
	if !broken.dead() || v.staged && v.mount != broken {
		return
	}
	if v.staged {
		v.mount, v.blamed, v.repaired = fresh, time.Time{}, time.Now()
	}
	for _, user := range w.users(v) {
		if t := user.targets[v]; t != nil && t.conn == broken {
			if t.conn = fresh; inContainers && user.container != nil {
				user.container[v] = fresh
			}
		}
	}
}

// calmDown ends every trouble. Where the agent then asks for the driver to be restarted, someone does that.
func (w *world) calmDown() {
	w.change(func() { w.troubles = troubles{} })
	for range 8 {
		w.change(w.restartDriver)
		if w.run(10*time.Minute, time.Second, w.settled); locked(w.agents[0], w.settled) {
			break
		}
	}
	w.run(15*time.Second, time.Second, nil) // for late commits
	w.run(40*time.Minute, time.Second, w.settled)
}

func (w *world) settled() bool { return !w.node.tainted && len(w.unplaced) == 0 && len(w.owed()) == 0 }

// owed lists the pods that are broken or stuck, with nothing to excuse the agent, and what remounts have left.
func (w *world) owed() (names []string) {
	// A pod that has started on a killed remount's sealed staging directory has written nothing, but the agent cannot know that.
	leftToAPerson := func(p *simPod) bool {
		boundBare := slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return p.targets[v] != nil && p.targets[v].bareBind })
		return p.spared() || boundBare && p.Started && w.saw("Pod/"+p.Name+" ", "FuseMountMissing")
	}
	blocked := map[*simVolume]bool{}
	isBlocked := func(p *simPod) bool {
		return slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return blocked[v] })
	}
	for range w.volumes {
		for _, v := range w.volumes {
			blocked[v] = (v.broken() || v.mount.dead()) && slices.ContainsFunc(w.users(v), func(p *simPod) bool {
				if p.Terminating() || p.Finished {
					return p.excluded()
				}
				return leftToAPerson(p) || p.PassesTaint || isBlocked(p)
			})
		}
	}
	for _, p := range w.pods {
		switch {
		case p.excluded():
		case p.Terminating(), !p.Finished && (p.Pending || p.broken() || w.knownToLinger(p)) && !leftToAPerson(p) && !isBlocked(p), !p.Finished && w.repairable(p):
			names = append(names, p.Name)
		}
	}
	return append(names, w.untidy()...)
}

// checkRemovalSent judges a removal by the world as it was when the agent decided.
func (w *world) checkRemovalSent(r *request) {
	parts := route.FindStringSubmatch(r.URL.Path)
	p := w.pod(parts[2])
	if parts[1] != "pods" || p == nil || r.Method == http.MethodGet || r.URL.Query().Has("dryRun") {
		return
	}
	// An eviction follows its trial, which may have been slow.
	justDecided := r.Method == http.MethodDelete
	onBare := slices.ContainsFunc(p.volumes, func(v *simVolume) bool {
		return p.targets[v] != nil && p.targets[v].bareBind || v.record && v.mount == nil
	})
	// The agent looks for a process that keeps a dead mount only now and then.
	lingers := p.hasKept(func(k *kept) bool { return time.Since(k.until) < slowPoll+time.Second })
	if justDecided {
		w.checkRepairCameFirst(p)
	}
	if justDecided && !p.broken() && !lingers && !onBare && !p.Finished && !slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return v.mount.dead() }) {
		w.t.Errorf("%v: %s is being deleted, but uses no dead mount and no broken staged volume", time.Now(), p.Name)
	}
	for _, v := range p.volumes {
		if v.broken() && (justDecided || w.node.tainted) {
			r.needsTaint = append(r.needsTaint, v)
		}
	}
}

func (w *world) checkRemoval(p *simPod, r *request) {
	// An eviction cannot carry the pod's version, so the pod may change while a slow one is under way.
	mayHaveChanged := r.Method == http.MethodPost && w.api.rate > 0 || r.Method == http.MethodPost && time.Since(r.sent) > 0
	if (p.excluded() || p.Annotation == policy.AnnotationRepair || p.Owner.Kind == "" || p.Finished || p.Terminating()) && !mayHaveChanged {
		w.t.Errorf("%v: a spared, finished or terminating pod was deleted: %+v", time.Now(), p.Pod)
	}
	// An agent that finds a volume repaired ends another's hold, and cannot know of that one's requests.
	anotherAgent := len(w.agents) != 1 || !w.lastStop.Before(r.sent)
	unguarded := func(v *simVolume) bool { return v.broken() && (!anotherAgent || v.repaired.Before(r.sent)) }
	if !w.node.tainted && slices.ContainsFunc(r.needsTaint, unguarded) {
		w.t.Errorf("%v: %s uses a broken staged volume, and was deleted with no taint on", time.Now(), p.Name)
	}
}

// checkSilence counts only the time in which an agent could see the pod and write Events.
func (w *world) checkSilence() {
	canTell := len(w.agents) > 0 && !w.informerLags && (w.api.rate == 0 || w.api.only != "")
	for _, p := range w.pods {
		switch {
		case !canTell || p.Terminating() || !p.inContainer((*simConn).dead):
			p.brokenSince = time.Time{}
		case p.brokenSince.IsZero():
			p.brokenSince = time.Now()
		case time.Since(policy.Latest(p.brokenSince, w.agents[0].started)) < time.Minute:
		case !slices.ContainsFunc(w.events, func(e simEvent) bool { return e.about == p.Name }):
			w.t.Errorf("%v: %s has been broken for a minute, and has no Event", time.Now(), p.Name)
			p.brokenSince = time.Time{}
		}
	}
}

var healedEvent = regexp.MustCompile(`^Volume "(.*)" of pod (\S+),`)

func (w *world) checkHealed(event corev1.Event) {
	if event.Reason != "FuseHealed" {
		return
	}
	parts := healedEvent.FindStringSubmatch(event.Message)
	old := w.former[slices.IndexFunc(w.former, func(p *simPod) bool { return p.Name == parts[2] })]
	v := old.volumes[slices.IndexFunc(old.volumes, func(v *simVolume) bool { return v.Handle == parts[1] })]
	replaces := func(p *simPod) bool { return p.Owner == old.Owner && p.Arrived.After(old.Arrived) && p.hadLive[v] }
	if !old.Terminating() || !slices.ContainsFunc(w.former, replaces) {
		w.t.Errorf("%v: no replacement has had a live mount, but the Event says: %s", time.Now(), strings.TrimSpace(event.Message))
	}
}
