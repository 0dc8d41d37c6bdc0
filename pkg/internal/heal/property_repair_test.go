package heal

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

const forever = 1000 * time.Hour

// varyRepair gives some workloads what only a repair in place can help, and some what it cannot.
func (w *world) varyRepair(template *simPod) {
	switch w.random.IntN(8) {
	case 0:
		template.Owner = policy.Owner{}
	case 1:
		template.Annotation = policy.AnnotationRepair
	}
	template.clings = []time.Duration{0, 0, 0, 0, 2 * time.Second, 20 * time.Second, forever, forever}[w.random.IntN(8)]
}

func (w *world) disturbRepairs(p *simPod, v *simVolume) {
	switch n := w.random.IntN(12); {
	case n < 4:
		w.helper = helperTrouble{rate: []float64{0, 0, 0.05, 0.2}[w.random.IntN(4)]}
	case n < 7:
		step, what := stagedSteps[w.random.IntN(len(stagedSteps))], accidents[w.random.IntN(len(accidents))]
		if what == doesNothing {
			step = []helperStep{stageStep, publishStep}[w.random.IntN(2)]
		}
		w.helper = helperTrouble{rate: 1, only: step, accident: what, once: w.random.IntN(4) > 0}
		p.container[v].kill()
	case n < 9:
		w.crashLoops = w.random.IntN(2) == 0
	case n < 11:
		p.stopContainer()
	case len(w.pods)+len(w.unplaced) < 16:
		w.workload(1, time.Second, v).Owner = policy.Owner{}
	}
}

// checkRemount judges a remount by the world as it was when the agent decided.
func (h *simHelper) checkRemount(what fault.Remount) {
	v := h.volume
	// Another helper's step at this very moment may not have been in the agent's snapshot.
	settled := func(c *simConn) bool { return c.live() && !h.lastStep.Equal(time.Now()) }
	if what.Endpoint != endpoint || h.cfg.Repair == config.RepairNever {
		h.t.Errorf("%v: %s is remounted through %q, with repair: %s", time.Now(), v.Handle, what.Endpoint, h.cfg.Repair)
	}
	if what.Stage != nil && settled(v.mount) {
		h.t.Errorf("%v: %s is to be staged again, though it is live", time.Now(), v.Handle)
	}
	for _, t := range what.Targets {
		h.checkMayTouch(t.Pod)
		if p := h.pod(string(t.Pod)); p != nil && p.targets[v] != nil && t.Publish != nil && settled(p.targets[v].conn) {
			h.t.Errorf("%v: %s is to be published again for %s, though it is live", time.Now(), v.Handle, p.Name)
		}
	}
}

func (h *simHelper) checkHeld(v *simVolume) {
	if !h.node.tainted && !v.mount.live() && !h.cfg.DriverSettings.Of(v.Driver).NoHold {
		h.t.Errorf("%v: %s is being staged again with no taint on", time.Now(), v.Handle)
	}
}

// checkMayTouch goes by what the agent has been told of the pod.
func (a *simAgent) checkMayTouch(key fault.PodUID) {
	if pod := a.informed[key]; pod != nil && pod.Annotation == policy.AnnotationReport {
		a.t.Errorf("%v: a mount of %s is being changed, though it is excluded", time.Now(), key)
	}
}

// checkStartOnDirectory is for a container that gets no mount. One that cannot write there does no harm.
func (w *world) checkStartOnDirectory(p *simPod, v *simVolume, d *directory) {
	// The taint is all that protects a staging directory while no agent can see the node.
	unstoppable := d == &v.directory && (p.pastTaint || p.unseen) && !w.lastBlind.Before(d.emptied)
	if d.sealed {
		w.repairs["starts on a seal"]++
	} else if !d.emptied.IsZero() && !unstoppable {
		w.t.Errorf("%v: %s can write to the bare directory of %s, which a remount has left", time.Now(), p.Name, v.Handle)
	}
}

// hasDeadMount reports whether there is anything for a repair in place to do.
func (p *simPod) hasDeadMount() bool {
	return p.inContainer((*simConn).dead) || slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return p.targets[v] != nil && p.targets[v].conn.dead() })
}

// whole reports whether a pod has only live mounts, on the host and in its container.
func (p *simPod) whole() bool {
	unmounted := func(v *simVolume) bool { return p.targets[v] == nil || !p.targets[v].conn.live() }
	return !slices.ContainsFunc(p.volumes, unmounted) && !p.inContainer(func(c *simConn) bool { return !c.live() })
}

// leavesUnseen reports whether all that a pod lacks is what kubelet has taken from it, before the agents could hear of its end.
func (w *world) leavesUnseen(p *simPod) bool {
	for _, t := range p.targets {
		if !t.conn.live() {
			return false
		}
	}
	return w.informerLags && (p.Finished || p.Terminating()) && p.container == nil && len(p.targets) > 0
}

func (w *world) knownToLinger(p *simPod) bool {
	return p.hasKept(func(k *kept) bool { return time.Now().Before(k.until) && slices.Contains(w.agents, k.by) })
}

// repairable is false where a new mount could hide what a pod has written to the node's disk.
func (w *world) repairable(p *simPod) bool {
	return w.cfg.Repair != config.RepairNever && p.hasDeadMount() && !p.onDisk() && !slices.ContainsFunc(p.volumes, w.boundBare)
}

// excuse records that a repair has failed, has been refused or has left a process with the dead mount.
func (w *world) excuse(key fault.PodUID) {
	if p := w.pod(string(key)); p != nil {
		p.excused = true
	}
}

// wholeness is a change in whether a pod is whole.
type wholeness struct {
	at    time.Time
	whole bool
}

// keepHistory is called after every change to the world.
func (w *world) keepHistory() {
	now := time.Now()
	for _, v := range w.volumes {
		if v.mount != nil || !v.record {
			v.emptied = time.Time{}
		}
	}
	for _, p := range w.pods {
		for _, t := range p.targets {
			if t.conn != nil {
				t.emptied = time.Time{}
			}
		}
		if whole := p.whole() || w.leavesUnseen(p); len(p.history) == 0 || p.history[len(p.history)-1].whole != whole {
			p.history = append(p.history, wholeness{now, whole})
		}
		// An agent remembers a failure until the pod has worked for a while.
		switch last := p.history[len(p.history)-1]; {
		case last.whole && now.Sub(last.at) > requestTimeout && !p.hasKept(func(k *kept) bool { return now.Sub(k.until) < requestTimeout }):
			p.excused = false
		case w.lastMishap.After(now.Add(-requestTimeout)), !last.whole && p.broken() && !w.repairable(p):
			p.excused = true
		}
	}
}

func (w *world) checkRepairCameFirst(p *simPod) {
	// A hold that has begun is not given up for a pod that lands during it, and has nothing to lose yet.
	landed := p.pastTaint && !p.Started && w.node.tainted
	if w.cfg.Repair == config.RepairFirst && !p.excused && !p.Terminating() && !landed {
		w.t.Errorf("%v: %s is being deleted, though nothing has kept it from being repaired", time.Now(), p.Name)
	}
}

func (w *world) checkRepaired(event corev1.Event, from *simAgent) {
	if event.Reason != "FuseRepairedInPlace" && event.Reason != "FuseMountRepaired" {
		return
	}
	// An Event's own times have whole seconds. Its name has when it was made.
	var nanoseconds int64
	if _, err := fmt.Sscanf(event.Name, "fusewatch.%15x", &nanoseconds); err != nil {
		w.t.Error(err)
	}
	made, name := time.Unix(0, nanoseconds), healedEvent.FindStringSubmatch(event.Message)[2]
	p := w.former[slices.IndexFunc(w.former, func(p *simPod) bool { return p.Name == name })]
	if p.hasKept(func(k *kept) bool { return k.by == from && k.since.Before(made) && k.until.After(made) }) {
		w.t.Errorf("%v: a process of %s has the dead mount, but the Event says: %s", made, p.Name, event.Message)
	}
	if event.Reason != "FuseRepairedInPlace" {
		return
	}
	for i, change := range p.history {
		if change.whole && !change.at.After(made) && (i == len(p.history)-1 || !p.history[i+1].at.Before(made)) {
			return
		}
	}
	w.t.Errorf("%v: %s was not working, but the Event says: %s", made, p.Name, event.Message)
}

// untidy lists what remounts have left. A seal stays while a process is in its directory.
func (w *world) untidy() (left []string) {
	check := func(path string, d *directory) {
		if d.sealed && !slices.ContainsFunc(w.pods, func(p *simPod) bool { return p.keeps(d) }) {
			left = append(left, "a seal on "+path)
		}
		if !d.emptied.IsZero() {
			left = append(left, "nothing on "+path)
		}
	}
	for _, v := range w.volumes {
		check(v.path(), &v.directory)
		for _, p := range w.pods {
			if t := p.targets[v]; t != nil {
				check(p.path(v), &t.directory)
			}
		}
	}
	return left
}
