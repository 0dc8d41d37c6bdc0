package heal

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// world simulates a node on synctest's clock: its kernel, kubelet, controllers
// and API server. It is for orders of events, and spans of time, that real ones cannot give.
type world struct {
	t      *testing.T
	random *rand.Rand
	cfg    *config.Config

	mu        sync.Mutex
	luck      *rand.Rand // for what the agent's requests set off
	serial    uint64
	pods      []*simPod
	volumes   []*simVolume
	unplaced  []*simPod // replacements that wait for the scheduler
	tainted   bool
	nodeRV    int
	deletions []time.Time
	events    []string

	driverDown, informerLags, daemonsDie, keepStaged, deletesFail bool
	uneven                                                        bool // kubelet takes longer over some pods than others
	errorRate                                                     float64

	snapshot *fault.Snapshot
	informed map[fault.PodUID]*policy.Pod
	agent    *simAgent
}

type simPod struct {
	policy.Pod
	volumes []*simVolume
	mounts  map[*simVolume]*fault.Connection
	leaveAt time.Time
}

type simVolume struct {
	fault.Volume
	staged   bool
	staging  *fault.Connection // nil if unstaged
	stagedAt time.Time
}

func dead(c *fault.Connection) bool { return c != nil && c.State == fault.Dead }

func (p *simPod) spared() bool { return p.Annotation == policy.AnnotationReport || p.Owner.Kind == "" }

func (p *simPod) broken() bool {
	return slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return dead(p.mounts[v]) || dead(v.staging) })
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), luck: rand.New(rand.NewPCG(seed, 1)), cfg: config.Default()}
	w.change(func() {})
	return w
}

func (w *world) volume(staged bool) *simVolume {
	v := &simVolume{Volume: fault.Volume{Driver: "driver", Handle: fmt.Sprint("volume-", len(w.volumes))}, staged: staged}
	w.volumes = append(w.volumes, v)
	return v
}

// workload adds replicas of a ReplicaSet.
func (w *world) workload(replicas int, grace time.Duration, volumes ...*simVolume) *simPod {
	w.serial++
	template := &simPod{volumes: volumes, Pod: policy.Pod{
		Namespace: "ns", Grace: grace, Owner: policy.Owner{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "set", UID: fmt.Sprint(w.serial)},
	}}
	for _, v := range volumes {
		template.Volumes = append(template.Volumes, policy.PodVolume{Claim: v.Handle})
	}
	for range replicas {
		w.unplaced = append(w.unplaced, template)
	}
	return template
}

func (w *world) place(template *simPod) {
	w.serial++
	p := &simPod{Pod: template.Pod, volumes: template.volumes, mounts: map[*simVolume]*fault.Connection{}}
	p.Name = fmt.Sprint("pod-", w.serial)
	p.UID, p.Key, p.ResourceVersion = p.Name, fault.PodUID(p.Name), "1"
	p.Pending, p.Finished, p.Deadline, p.Arrived = true, false, time.Time{}, time.Now().Add(1) // just after its cause
	w.pods = append(w.pods, p)
}

func (p *simPod) update() {
	version, _ := strconv.Atoi(p.ResourceVersion)
	p.ResourceVersion = strconv.Itoa(version + 1)
}

func (w *world) terminate(p *simPod) {
	p.Deadline, p.leaveAt = time.Now().Add(p.Grace), time.Now().Add(time.Duration(w.luck.Int64N(int64(min(p.Grace, 3*time.Second)))))
	if p.update(); p.Owner.Kind != "" {
		w.unplaced = append(w.unplaced, p)
	}
}

func (w *world) connect() *fault.Connection {
	w.serial++
	c := &fault.Connection{ID: w.serial, State: fault.Healthy}
	if w.daemonsDie {
		kill(c)
	}
	return c
}

func kill(c *fault.Connection) {
	if c != nil && !dead(c) {
		c.State, c.Cause.Kind, c.Began, c.Noticed = fault.Dead, fault.Killed, time.Now(), time.Now()
	}
}

// step does a little of the scheduler's and kubelet's work.
func (w *world) step() {
	for _, p := range w.pods {
		if !p.Pending || p.Terminating() || w.driverDown || w.uneven && w.random.IntN(2) == 0 {
			continue
		}
		for _, v := range p.volumes {
			if v.staged && v.staging == nil {
				v.staging, v.stagedAt = w.connect(), time.Now()
			}
			if p.mounts[v] = v.staging; !v.staged {
				p.mounts[v] = w.connect()
			}
		}
		p.Pending = false
		p.update()
	}
	for ; len(w.unplaced) > 0 && !w.tainted; w.unplaced = w.unplaced[1:] {
		w.place(w.unplaced[0])
	}
	if w.driverDown {
		return
	}
	w.pods = slices.DeleteFunc(w.pods, func(p *simPod) bool { return p.Terminating() && time.Now().After(p.leaveAt) })
	for _, v := range w.volumes {
		if !w.keepStaged && len(w.users(v)) == 0 {
			v.staging = nil
		}
	}
}

func (w *world) users(v *simVolume) []*simPod {
	return slices.DeleteFunc(slices.Clone(w.pods), func(p *simPod) bool { return p.Finished || !slices.Contains(p.volumes, v) })
}

// change alters the world, shows the agent, and waits until that has done all it can.
func (w *world) change(f func()) {
	synctest.Wait()
	w.mu.Lock()
	f()
	w.publish()
	w.mu.Unlock()
	synctest.Wait()
}

func (w *world) run(period, step time.Duration, until func() bool) {
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(step) {
		done := false
		if w.change(func() { w.step(); done = until != nil && until() }); done {
			return
		}
	}
}

func (w *world) publish() {
	published := map[*fault.Connection]*fault.Connection{}
	copyOf := func(c *fault.Connection) *fault.Connection {
		if published[c] == nil {
			published[c] = new(*c)
		}
		return published[c]
	}
	s := &fault.Snapshot{Surveyed: time.Now(), SeesContainers: true}
	informed := map[fault.PodUID]*policy.Pod{}
	for _, p := range w.pods {
		informed[p.Key] = new(p.Pod)
		for v, c := range p.mounts {
			copyOf(c).Uses = append(copyOf(c).Uses, fault.Use{Pod: p.Key, Kind: fault.CSI, Name: v.Handle, Volume: v.Volume})
		}
	}
	for _, v := range w.volumes {
		if dead(v.staging) {
			s.Stagings = append(s.Stagings, fault.Staging{Volume: v.Volume, StagedAt: v.stagedAt, Connection: copyOf(v.staging), DriverUp: !w.driverDown})
		}
	}
	s.Connections = slices.Collect(maps.Values(published))
	if w.snapshot = s; !w.informerLags {
		w.informed = informed
	}
	if w.agent != nil {
		w.agent.changed.Raise()
	}
}
