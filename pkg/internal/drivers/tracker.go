// Package drivers knows the node's CSI drivers: which serve FUSE, which stage, and which are up.
// Tracker makes only read-only calls that kubelet makes too. Plugin has the calls of a remount.
package drivers

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// A plugin that takes longer than callTimeout counts as down. It is long, since that ends a restage.
	callTimeout = 3 * time.Second
	// Registrars log every call, so one that has failed is not asked again before registrarPause.
	registrarPause = 5 * time.Second
	// pluginPause is the least time between two calls to a plugin that has failed.
	pluginPause = 200 * time.Millisecond
)

// Evidence is what a driver's mounts have shown about it. Stronger evidence has a higher value.
type Evidence int

// The kinds of evidence.
const (
	NoFUSE         Evidence = iota
	ServesFUSE              // a FUSE mount of one of its volumes
	ServesUnstaged          // a live one, of a volume that has a staging record but no staging mount
	MountsStaging           // a staging mount
)

// capability is what a plugin has said about staging.
type capability int

const (
	notAsked capability = iota
	stages
	doesNotStage
)

type driver struct {
	evidence   Evidence
	capability capability
	registrar  string // its registration socket, once that has answered
	endpoint   string
	plugin     calls
	// listener is the process that was last seen to listen at the endpoint, and pod is that one's.
	listener int32
	pod      fault.PodUID
}

// calls is the history of the calls to one socket.
type calls struct {
	sent, answered   time.Time
	underWay, failed bool
}

type registrar struct {
	made time.Time // tells a socket from the next at the same path
	calls
}

// Tracker may be used from any goroutine. None of its methods waits for a driver.
type Tracker struct {
	dir     kubelet.Dir
	changed wake.Signal
	calling sync.WaitGroup

	mu         sync.Mutex
	drivers    map[string]*driver
	registrars map[string]*registrar
}

// NewTracker returns a tracker that knows no driver yet.
func NewTracker(dir kubelet.Dir) *Tracker {
	return &Tracker{dir: dir, changed: wake.New(), drivers: map[string]*driver{}, registrars: map[string]*registrar{}}
}

// Changed is signalled after a call has ended. It serves one receiver.
func (t *Tracker) Changed() <-chan struct{} { return t.changed }

// Wait waits for the calls under way, which end with their context.
func (t *Tracker) Wait() { t.calling.Wait() }

func (t *Tracker) driver(name string) *driver {
	if t.drivers[name] == nil {
		t.drivers[name] = &driver{}
	}
	return t.drivers[name]
}

// Saw records evidence about a driver.
func (t *Tracker) Saw(name string, evidence Evidence) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.driver(name)
	d.evidence = max(d.evidence, evidence)
}

// Evidence returns the strongest evidence so far about a driver.
func (t *Tracker) Evidence(name string) Evidence {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.driver(name).evidence
}

// ServingFUSE lists the drivers that have been seen to serve FUSE.
func (t *Tracker) ServingFUSE() (names []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, d := range t.drivers {
		if d.evidence != NoFUSE {
			names = append(names, name)
		}
	}
	return names
}

// Stages reports whether a driver stages its volumes. The mount table alone cannot say: a daemon can unmount its
// staging mount on its way out. In doubt it is true, since deleting the pods of a staged volume without a taint can lose data.
func (t *Tracker) Stages(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch d := t.driver(name); {
	case d.evidence == MountsStaging:
		return true
	case d.capability != notAsked:
		return d.capability == stages
	default:
		return d.evidence != ServesUnstaged
	}
}

// Status looks at a driver's sockets. The registrar's alone says little: it is
// a container of its own, and listens while the plugin crash-loops.
func (t *Tracker) Status(name string) fault.Driver {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.driver(name)
	listens := d.endpoint == "" || t.noteListener(d)
	registrar := cmp.Or(d.registrar, t.dir.ConventionalSocket(name))
	status := fault.Driver{State: fault.DriverUp, Started: made(cmp.Or(d.endpoint, registrar)), Answered: d.plugin.answered, Endpoint: d.endpoint, Pod: d.pod}
	switch {
	case d.registrar == "" && status.Started.IsZero():
		status.State = fault.DriverUnseen
	case d.plugin.failed, !accepts(registrar), !listens:
		status.State = fault.DriverDown
	}
	return status
}

func (t *Tracker) noteListener(d *driver) (listens bool) {
	pid, listens := listenerOf(d.endpoint)
	if listens && pid != d.listener {
		d.listener = pid
		d.pod, _ = t.dir.PodOfProcess(strconv.Itoa(int(pid)))
	}
	return listens
}

func made(socket string) time.Time {
	info, err := os.Lstat(socket)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// Discover asks each registrar that is new, while a FUSE driver has never answered or seems to be down.
// The result is closed when those calls, and the first to each plugin, have ended.
func (t *Tracker) Discover(ctx context.Context, anyDown bool) <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	needed := anyDown
	var round sync.WaitGroup
	for _, d := range t.drivers {
		if d.evidence != NoFUSE && (d.plugin.answered.IsZero() || d.plugin.failed) {
			needed = true
			t.callPlugin(ctx, d, &round)
		}
	}
	if needed {
		for _, socket := range t.dir.RegistrationSockets() {
			t.callRegistrar(ctx, socket, &round)
		}
	}
	done := make(chan struct{})
	t.calling.Go(func() { round.Wait(); close(done) })
	return done
}

// Ask calls a driver's plugin, unless that has answered since a time.
func (t *Tracker) Ask(ctx context.Context, name string, since time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d := t.driver(name); d.plugin.answered.Before(since) {
		t.callPlugin(ctx, d, &t.calling)
	}
}

func (t *Tracker) callRegistrar(ctx context.Context, socket string, round *sync.WaitGroup) {
	r := t.registrars[socket]
	if now := made(socket); r == nil || !r.made.Equal(now) {
		r = &registrar{made: now}
		t.registrars[socket] = r
	}
	if !r.answered.IsZero() || !r.due(registrarPause) || !accepts(socket) {
		return
	}
	r.begin()
	round.Go(func() {
		name, endpoint, err := askRegistrar(ctx, socket)
		t.mu.Lock()
		defer t.mu.Unlock()
		defer t.changed.Raise()
		r.end(err)
		if name == "" {
			return
		}
		d := t.driver(name)
		d.registrar, d.endpoint = socket, endpoint
		if _, err := os.Stat(filepath.Dir(endpoint)); err != nil {
			d.endpoint = "" // it is outside what the agent has mounted, so the registrar has to stand in
		}
		if d.evidence != NoFUSE {
			t.callPlugin(ctx, d, round)
		}
	})
}

func (t *Tracker) callPlugin(ctx context.Context, d *driver, round *sync.WaitGroup) {
	if d.registrar == "" || !d.plugin.due(pluginPause) {
		return
	}
	d.plugin.begin()
	registrar, endpoint := d.registrar, d.endpoint
	round.Go(func() {
		said, err := askCapability(ctx, registrar, endpoint)
		t.mu.Lock()
		defer t.mu.Unlock()
		d.plugin.end(err)
		d.capability = cmp.Or(said, d.capability)
		t.changed.Raise()
	})
}

func askCapability(ctx context.Context, registrar, endpoint string) (capability, error) {
	if endpoint == "" {
		_, _, err := askRegistrar(ctx, registrar)
		return notAsked, err
	}
	plugin, err := Connect(ctx, endpoint)
	if err != nil {
		return notAsked, err
	}
	defer plugin.Close()
	if plugin.Stages() {
		return stages, nil
	}
	return doesNotStage, nil
}

func (c *calls) due(pauseAfterFailure time.Duration) bool {
	return !c.underWay && (!c.failed || time.Since(c.sent) >= pauseAfterFailure)
}

func (c *calls) begin() { c.underWay, c.sent = true, time.Now() }

func (c *calls) end(err error) {
	c.underWay, c.failed = false, err != nil
	if err == nil {
		c.answered = c.sent
	}
}
