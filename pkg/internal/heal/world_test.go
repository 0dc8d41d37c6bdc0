package heal

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/test/bubble"
)

const tick = 250 * time.Millisecond

// world simulates a node on synctest's clock: its kernel, kubelet, driver, controllers
// and API server. It is for orders of events, and spans of time, that real ones cannot give.
type world struct {
	t      *testing.T
	random *rand.Rand
	cfg    *config.Config
	// background has the requests that the API server is still working on, and its watches.
	background sync.WaitGroup

	mu       sync.Mutex
	luck     *rand.Rand // for what the agents' requests set off
	serial   uint64
	pods     []*simPod
	former   []*simPod // every pod that there has been
	volumes  []*simVolume
	unplaced []*simPod // replacements that wait for the scheduler
	agents   []*simAgent
	guards   []*simHelper // the remounts that are under way
	unprobed []*simConn
	node     simNode
	troubles
	driverStarted time.Time
	// lastBlind is when an agent was last stopped, or cut off from the API server.
	lastBlind time.Time
	// lastStop is when an agent was last stopped.
	lastStop time.Time
	// lastMishap is when a request last went wrong, and lastStep when a helper last took a step.
	lastMishap, lastStep time.Time
	// namesMounts is set if the agents know the volume of a container's dead mount without a look-up, as they do of one that they have seen alive.
	namesMounts bool

	deletions []time.Time
	events    []simEvent
	changes   map[fault.MountAction]int
	repairs   map[string]int
	traced    map[string]string
}

// troubles is what can be wrong with the world at a time.
type troubles struct {
	driverDown, runtimeDown, informerLags, daemonsDie, unstageFails bool
	probesLag                                                       bool // the agents know that connections have ended, and no more
	uneven                                                          bool // kubelet takes longer over some pods than others
	crashLoops                                                      bool // containers restart while a remount has their target bare
	api                                                             apiTrouble
	helper                                                          helperTrouble
}

type simEvent struct {
	kind, about, text string
}

// quirk is a way in which a real driver misbehaves.
type quirk int

const (
	unstageLeavesDead  quirk = iota // and says OK
	unstageFailsOnDead              // and until one succeeds, staging says OK and mounts nothing
	statIsCached                    // so kubelet does not notice that a mount is dead
	unpublishFailsOnDead
	unpublishFailsOnNone
	sharesOneMount // without staging
)

// The driver that remembers volumes has a wait, as the real one does.
const plainDriver, rememberingDriver = "plain", "remembering"

type simVolume struct {
	fault.Volume
	staged bool
	quirks []quirk

	directory
	mount      *simConn // at the staging path, or shared by the driver
	record     bool
	kubelet    deviceState
	remembered bool
	retry      backoff
	tried      time.Time
	staging    fault.StagingID
	// blamed is when the agent deleted a user or cleared the path, while the volume has been broken since.
	blamed   time.Time
	repaired time.Time // by its driver
}

func (v *simVolume) has(q quirk) bool { return slices.Contains(v.quirks, q) }
func (v *simVolume) path() string     { return "/staging/" + v.Handle }
func (v *simVolume) bare() bool       { return v.staged && v.mount == nil && v.kubelet == deviceMounted }
func (v *simVolume) broken() bool     { return v.staged && (v.mount.dead() || v.bare()) }

type simConn struct{ fault.Condition }

func (c *simConn) dead() bool { return c != nil && c.State == fault.Dead }

func (c *simConn) live() bool { return c != nil && c.State != fault.Dead }

func (c *simConn) kill() {
	if c != nil && !c.dead() {
		c.State, c.Cause.Kind, c.Began, c.Noticed = fault.Dead, fault.Killed, time.Now(), time.Now()
	}
}

type simPod struct {
	policy.Pod
	volumes []*simVolume
	targets map[*simVolume]*target
	// container has what the running container has mounted: nil for a plain directory. It is nil itself if none runs.
	container            map[*simVolume]*simConn
	leaveAt, brokenSince time.Time
	pastTaint            bool // it was bound though the node was tainted
	unseen               bool // the informer had not told of it when one of its volumes was last remounted
	hasFinalizer         bool
	deletedByForce       bool // it has left the API, but not the node
	hadLive              map[*simVolume]bool

	folder      directory
	onDirectory map[*simVolume]*directory // where the container has no mount
	// clings is how long its process keeps what has been swapped out of the container, and kept has that.
	clings  time.Duration
	kept    map[any]*kept
	excused bool // it may be deleted though repair comes first
	history []wholeness
}

// target is kubelet's record of a pod's volume, and what is mounted there.
type target struct {
	directory
	conn     *simConn
	bareBind bool // beneath conn, if both are there
	plug     bool
	retry    backoff
	// midUnmount makes a survey list nothing, as a real one does that finds the mount in the table and its connection gone.
	midUnmount bool
}

func (p *simPod) path(v *simVolume) string { return "/pods/" + p.Name + "/" + v.Handle }
func (p *simPod) excluded() bool           { return p.Annotation == policy.AnnotationReport }

func (p *simPod) spared() bool {
	return p.excluded() || p.Annotation == policy.AnnotationRepair || p.Owner.Kind == "" || p.onDisk()
}

// onDisk reports whether a pod can write to a bare directory. A bind of one outlasts the container that had it.
func (p *simPod) onDisk() bool {
	return slices.ContainsFunc(p.volumes, func(v *simVolume) bool {
		d := p.onDirectory[v]
		return d != nil && !d.sealed && (p.container != nil || p.targets[v] != nil && p.targets[v].bareBind)
	})
}

func (p *simPod) inContainer(match func(*simConn) bool) bool {
	return p.container != nil && slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return match(p.container[v]) })
}

func (p *simPod) broken() bool {
	return p.hasDeadMount() || slices.ContainsFunc(p.volumes, (*simVolume).broken)
}

func (p *simPod) update() {
	version, _ := strconv.Atoi(p.ResourceVersion)
	p.ResourceVersion = strconv.Itoa(version + 1)
}

// simulate also fails if a goroutine outlives the agents.
func simulate(t *testing.T, seed uint64, scenario func(*world)) {
	t.Helper()
	bubble.Test(t, func(t *testing.T) {
		w := &world{
			t: t, random: rand.New(rand.NewPCG(seed, 0)), luck: rand.New(rand.NewPCG(seed, 1)), cfg: config.Default(),
			driverStarted: time.Now(), changes: map[fault.MountAction]int{}, repairs: map[string]int{},
		}
		w.cfg.DriverSettings[rememberingDriver] = profile.Profile{Wait: 5 * time.Second}
		defer func() {
			for len(w.agents) > 0 {
				w.stop(w.agents[0])
			}
			w.background.Wait()
		}()
		scenario(w)
	})
}

func (w *world) volume(staged bool, quirks ...quirk) *simVolume {
	v := &simVolume{Volume: fault.Volume{Driver: plainDriver, Handle: fmt.Sprint("volume-", len(w.volumes))}, staged: staged, quirks: quirks}
	if v.has(unstageFailsOnDead) {
		v.Driver = rememberingDriver
	}
	w.volumes = append(w.volumes, v)
	return v
}

func (w *world) volumeOf(handle string) *simVolume {
	return w.volumes[slices.IndexFunc(w.volumes, func(v *simVolume) bool { return v.Handle == handle })]
}

// workload adds replicas of a ReplicaSet.
func (w *world) workload(replicas int, grace time.Duration, volumes ...*simVolume) *simPod {
	w.serial++
	name := fmt.Sprint("set-", w.serial)
	template := &simPod{volumes: volumes, Pod: policy.Pod{
		Namespace: "ns", Grace: grace, Owner: policy.Owner{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: name, UID: name},
	}}
	for _, v := range volumes {
		template.Volumes = append(template.Volumes, policy.PodVolume{Claim: v.Handle, Mounts: []policy.VolumeMount{{Path: "/" + v.Handle}}})
	}
	for range replicas {
		w.unplaced = append(w.unplaced, template)
	}
	return template
}

func (w *world) placeNext() {
	template := w.unplaced[0]
	w.unplaced = w.unplaced[1:]
	w.serial++
	p := &simPod{Pod: template.Pod, volumes: template.volumes, targets: map[*simVolume]*target{}, hadLive: map[*simVolume]bool{}}
	p.clings, p.kept = template.clings, map[any]*kept{}
	p.Name = fmt.Sprint("pod-", w.serial)
	p.UID, p.Key, p.ResourceVersion = p.Name, fault.PodUID(p.Name), "1"
	p.Pending, p.Started, p.Ready, p.Finished, p.Deadline, p.Arrived = true, false, false, false, time.Time{}, time.Now()
	p.pastTaint = w.node.tainted
	w.pods, w.former = append(w.pods, p), append(w.former, p)
}

func (w *world) terminate(p *simPod) {
	p.Deadline, p.leaveAt = time.Now().Add(p.Grace), time.Now().Add(time.Duration(w.luck.Int64N(int64(min(p.Grace, 3*time.Second)))))
	if p.update(); p.Owner.Kind != "" {
		w.unplaced = append(w.unplaced, p)
	}
}

func (w *world) newConn() *simConn {
	w.serial++
	return &simConn{fault.Condition{ID: w.serial, Device: fault.Device(w.serial), State: fault.Healthy}}
}

func (w *world) newPlug() *simConn {
	c := w.newConn()
	c.Plug = true
	c.kill()
	return c
}

func (w *world) startDaemon() *simConn {
	c := w.newConn()
	if w.daemonsDie {
		c.kill()
	}
	return c
}

func (w *world) restartDriver() {
	w.driverDown, w.driverStarted = false, time.Now()
	for _, v := range w.volumes {
		v.remembered = false
	}
}

func (w *world) users(v *simVolume) []*simPod {
	return slices.DeleteFunc(slices.Clone(w.pods), func(p *simPod) bool {
		return p.targets[v] == nil && (p.Finished || !slices.Contains(p.volumes, v))
	})
}

// change alters the world, shows the agents, and waits until they have done all they can.
func (w *world) change(f func()) {
	synctest.Wait()
	w.mu.Lock()
	f()
	w.publish()
	w.mu.Unlock()
	synctest.Wait()
}

func (w *world) publish() {
	if w.keepHistory(); *agentLog {
		w.trace()
	}
	for _, a := range w.agents {
		a.survey()
		a.inform()
	}
}

// run lets time pass, until a condition holds.
func (w *world) run(period, step time.Duration, until func() bool) {
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(step) {
		done, doomed := false, -1
		w.change(func() {
			w.step()
			w.checkSilence()
			done, doomed = until != nil && until(), slices.IndexFunc(w.agents, func(a *simAgent) bool { return a.doomed })
		})
		if doomed >= 0 {
			w.replace(w.agents[doomed])
		} else if done {
			return
		}
	}
}

func (w *world) count(texts ...string) (n int) {
	w.t.Helper()
	for _, event := range w.events {
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(event.kind+"/"+event.about+" "+event.text, text) }) {
			n++
		}
	}
	return n
}

func (w *world) saw(texts ...string) bool { return w.count(texts...) > 0 }
