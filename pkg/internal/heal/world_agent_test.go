package heal

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const endpoint = "/plugins/csi.sock"

var agentLog = flag.Bool("agent-log", false, "print the simulated agents' debug log, and each change to their world")

// simAgent is one run of the real healer, holder and reporter in a world. It
// stands in for their detector and informer, which know only what this agent could have seen.
type simAgent struct {
	*world
	changed  wake.Signal
	started  time.Time
	mayWatch bool // its Node, which the first release's RBAC does not allow
	crashed  bool
	doomed   bool // it has crashed in a helper's step, and is yet to be replaced
	end      func()

	snapshot *fault.Snapshot
	informed map[fault.PodUID]*policy.Pod
	followed map[*simVolume]*fault.Staging
}

func (w *world) start() {
	a := &simAgent{world: w, changed: wake.New(), started: time.Now(), mayWatch: w.random.IntN(3) > 0, followed: map[*simVolume]*fault.Staging{}}
	client, err := pods.NewClient(&rest.Config{Host: "http://simulated", ContentConfig: rest.ContentConfig{ContentType: "application/json"}}, &http.Client{Transport: a})
	if err != nil {
		w.t.Fatal(err)
	}
	log := slog.New(slog.DiscardHandler)
	if *agentLog {
		log = slog.New(slog.NewTextHandler(w.t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug})).With("agent", a.started.Format("04:05.000"))
	}
	holder, reporter := hold.New(client, "node", log), report.New(client, "node", log)
	healer := New(Options{
		Faults: a, Mounts: a, Repairs: a, Pods: a, Config: config.Fixed(w.cfg), Client: client, Holder: holder, Turns: hold.NewTurns(client, hold.Fleet{}, "node", nil, log), Reporter: reporter, Log: log,
		Node: "node", Parallel: 4, WholeNode: true,
	})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	a.end = func() { cancel(); running.Wait() }
	w.change(func() { w.agents, w.informerLags = append(w.agents, a), false })
	for _, run := range []func(context.Context){healer.Run, holder.Run, reporter.Run} {
		running.Go(func() { run(ctx) })
	}
}

func (w *world) stop(a *simAgent) {
	a.end()
	w.change(func() { w.lastBlind, w.lastStop = time.Now(), time.Now() })
	w.change(func() { w.agents = slices.DeleteFunc(w.agents, func(other *simAgent) bool { return other == a }) })
}

// replace stops an agent, and starts the next if that was the only one.
func (w *world) replace(a *simAgent) {
	if w.stop(a); len(w.agents) == 0 {
		w.run(time.Duration(w.random.IntN(8))*tick, tick, nil)
		w.start()
	}
}

func locked[V any](a *simAgent, get func() V) V {
	a.mu.Lock()
	defer a.mu.Unlock()
	return get()
}

func (a *simAgent) Changed() <-chan struct{} { return a.changed }
func (*simAgent) Synced() bool               { return true }
func (*simAgent) Trouble() policy.Trouble    { return policy.Trouble{} }
func (*simAgent) Ask(fault.Questions)        {}
func (*simAgent) Recheck()                   {} // each step of the world is one

func (a *simAgent) Snapshot() *fault.Snapshot {
	return locked(a, func() *fault.Snapshot { return a.snapshot })
}

func (a *simAgent) Get(key fault.PodUID) *policy.Pod {
	return locked(a, func() *policy.Pod { return a.informed[key] })
}

func (a *simAgent) All() []*policy.Pod {
	return locked(a, func() []*policy.Pod { return slices.Collect(maps.Values(a.informed)) })
}

func (a *simAgent) Resurvey() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.survey()
}

func (a *simAgent) FindStagings(of func(fault.Volume) bool, seen time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, v := range a.volumes {
		served := func(p *simPod) bool { return p.targets[v] != nil && p.targets[v].conn != nil }
		if v.record && v.mount == nil && of(v.Volume) && !v.staging.BeganAfter(seen) && !slices.ContainsFunc(a.pods, served) {
			searched := time.Now()
			a.follow(v, fault.Condition{State: fault.Dead, Began: searched, Noticed: searched})
		}
	}
	a.survey()
}

func (a *simAgent) inform() {
	if a.informerLags {
		return
	}
	a.informed = map[fault.PodUID]*policy.Pod{}
	for _, p := range a.pods {
		if !p.deletedByForce {
			a.informed[p.Key] = new(p.Pod)
		}
	}
}

func (a *simAgent) follow(v *simVolume, dead fault.Condition) {
	f := a.followed[v]
	if f == nil || f.ID != v.staging || v.mount.dead() && !v.mount.Plug && f.Condition.ID != dead.ID {
		a.serial++
		f = &fault.Staging{Serial: a.serial, Volume: v.Volume, ID: v.staging, Path: v.path(), Watched: time.Now()}
		a.followed[v] = f
	}
	if f.Condition.State == "" || v.mount.dead() {
		f.Condition = dead
	}
}

func (a *simAgent) surveyStaging(v *simVolume) fault.Supply {
	for _, p := range a.pods {
		if t := p.targets[v]; t != nil && v.mount == nil && t.conn.dead() {
			a.follow(v, t.conn.Condition)
		} else if t != nil && v.mount == nil && p.container[v].dead() && t.conn == nil {
			a.follow(v, p.container[v].Condition)
		}
	}
	if v.mount.dead() {
		a.follow(v, v.mount.Condition)
	}
	f := a.followed[v]
	switch {
	case f == nil, v.mount != nil && !v.mount.dead(), v.mount == nil && (!v.record || f.ID != v.staging):
		delete(a.followed, v)
		return fault.Fresh
	case v.mount.dead():
		f.Supply = fault.DeadShared
	default:
		f.Supply = fault.Bare
	}
	f.Pods = nil
	for _, p := range a.pods {
		if p.targets[v] != nil {
			f.Pods, f.Vacant = append(f.Pods, p.Key), time.Time{}
		}
	}
	if len(f.Pods) == 0 && f.Vacant.IsZero() {
		f.Vacant = time.Now()
	}
	if !v.tried.Before(f.Watched) {
		f.Tried = v.tried
	}
	a.snapshot.Stagings[v.Volume] = *f
	return f.Supply
}

func (a *simAgent) survey() {
	now := time.Now()
	driver := fault.Driver{State: fault.DriverUp, Started: a.driverStarted, Answered: now, Endpoint: endpoint}
	if a.driverDown {
		driver.State = fault.DriverDown
	}
	s := &fault.Snapshot{
		Surveyed: now, SeesContainers: true, Stagings: map[fault.Volume]fault.Staging{},
		Drivers:    map[string]fault.Driver{plainDriver: driver, rememberingDriver: driver},
		Containers: fault.Containers{Read: now, Running: map[fault.PodUID]bool{}, Supplies: map[fault.Volume]fault.Supply{}},
	}
	defer a.changed.Raise()
	if a.snapshot = s; a.probesLag {
		s.StagingsPending = true
		return
	}
	for _, v := range a.volumes {
		if s.Containers.Supplies[v.Volume] = fault.Fresh; v.staged {
			s.Containers.Supplies[v.Volume] = a.surveyStaging(v)
		}
	}
	for _, p := range a.pods {
		s.Containers.Running[p.Key] = p.container != nil
		for _, v := range p.volumes {
			if t := p.targets[v]; t != nil && !t.midUnmount {
				a.addTarget(s, p, v, t)
			}
		}
	}
}

func (w *world) addTarget(s *fault.Snapshot, p *simPod, v *simVolume, t *target) {
	use := fault.Use{Pod: p.Key, Kind: fault.CSI, Name: v.Handle, Volume: v.Volume, Path: p.path(v)}
	f := fault.Fault{Use: use, Where: fault.OnHost, Supply: s.Containers.Supplies[v.Volume], KubeletMade: true}
	leftover := fault.Leftover{Pod: p.Key, Path: use.Path, Volume: v.Volume}
	switch {
	case t.conn.dead():
		f.Condition, leftover.Kind, leftover.Device = t.conn.Condition, fault.DeadMount, t.conn.Device
	case t.conn != nil:
		s.Connections = append(s.Connections, &fault.Connection{Condition: t.conn.Condition, Uses: []fault.Use{use}})
	case t.plug:
		leftover.Kind = fault.TargetPlug
	case !t.bareBind:
		leftover.Kind = fault.EmptyTarget
	}
	if t.bareBind {
		f.State = fault.Missing
	}
	if f.State != "" {
		s.Faults = append(s.Faults, f)
	}
	if leftover.Kind != "" {
		s.Leftovers = append(s.Leftovers, leftover)
	}
	f.Where, f.Path = fault.InContainer, "/"+v.Handle
	switch c := p.container[v]; {
	case c.dead() && w.namesMounts:
		f.Condition = c.Condition
	case c.dead():
		f = fault.Fault{Use: fault.Use{Pod: p.Key, Path: f.Path}, Condition: c.Condition, Where: fault.InContainer, KubeletMade: true}
	case c == nil && p.container != nil && !t.bareBind:
		f.Condition = fault.Condition{State: fault.Missing}
	default:
		return
	}
	s.Faults = append(s.Faults, f)
}

// Change holds the properties of every clear. Like the real helper, it changes only the device that it is given.
// Where the real one would refuse that device as live, it fails the test.
func (a *simAgent) Change(ctx context.Context, change fault.MountChange) (changed bool, err error) {
	err = a.runHelper(ctx, func(h *simHelper) error {
		if h.helper.changesFail {
			return errors.New("the kernel refuses")
		}
		apply := func(d *directory, effect func() bool) error {
			if h.sleep(context.Background(), 5*time.Millisecond+h.helper.changeLag); change.Action != fault.Clear {
				if err := h.awaitLock(d); err != nil {
					return err
				}
			}
			if changed = !h.gone() && effect(); changed {
				a.changes[change.Action]++
			}
			a.publish()
			return nil
		}
		for _, v := range a.volumes {
			if change.Path == v.path() {
				return apply(&v.directory, func() bool { return a.changeStaging(v, change) })
			}
			for _, p := range a.pods {
				if t := p.targets[v]; t != nil && change.Path == p.path(v) {
					a.checkMayTouch(p.Key)
					return apply(&t.directory, func() bool {
						if p.targets[v] != t || !a.changeTarget(p, v, t, change) {
							return false
						}
						if change.Action == fault.Clear {
							h.surveyMidClear(t)
						}
						return true
					})
				}
			}
		}
		return nil
	})
	return changed, err
}

func (h *simHelper) surveyMidClear(t *target) {
	t.midUnmount = true
	h.publish()
	t.midUnmount = false
	h.sleep(context.Background(), tick)
}

func (w *world) changeStaging(v *simVolume, change fault.MountChange) bool {
	meant := change.Staging == fault.StagingID{} || change.Staging == v.staging
	switch {
	case change.Action == fault.PlugStaging && v.record && meant && v.mount == nil:
		v.mount = w.newPlug()
		w.coverBareBinds(v, v.mount)
	case change.Action != fault.Clear || v.mount == nil || v.mount.Device != change.Device:
		return false
	case !v.mount.dead() || slices.ContainsFunc(w.pods, func(p *simPod) bool { return p.container[v] == v.mount }):
		w.t.Errorf("%v: the staging mount of %s was detached, though live or in use", time.Now(), v.Handle)
	default:
		v.mount, v.blamed = nil, time.Now()
	}
	return true
}

func (w *world) changeTarget(p *simPod, v *simVolume, t *target, change fault.MountChange) bool {
	switch {
	case p.container == nil && change.Action == fault.Clear && t.conn != nil && t.conn.Device != change.Device:
		return false // the driver has repaired it since the decision
	case p.container != nil, t.conn != nil && !t.conn.dead() && change.Action == fault.Clear:
		w.t.Errorf("%v: a mount of %s was changed, though live or in use", time.Now(), p.Name)
	case change.Action == fault.PlugTarget && t.conn == nil && !t.bareBind && !t.plug:
		t.plug = true
	case change.Action == fault.Clear && (t.conn != nil || t.plug):
		w.unmountTarget(v, t)
		t.bareBind = false
	default:
		return false
	}
	return true
}
