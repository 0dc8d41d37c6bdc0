package hostmount

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

var errNotDead = errors.New("the mount there is not dead")

// guard keeps containers from writing to the node's disk while a volume's paths are bare, and leaves none of them bare.
//
// Targets are sealed from the start. The staging directory is sealed then only if a pod is known to wait for it, since some drivers
// remove and create that directory. Otherwise the guard watches for kubelet to publish a pod from it, and seals it before a container can start.
type guard struct {
	dir     kubelet.Dir
	volume  fault.Volume
	staging string
	below   *undersides
	locks   []lock
	targets []fault.Use
	// emptied has each path that may be bare through the remount, with a copy of the dead mount that it had, or -1.
	emptied  map[string]int
	hadMount map[string]bool
	// awaited is the path that the driver is to mount on, until it has.
	awaited string

	changed      chan struct{}
	stopWatching func()
}

func newGuard(dir kubelet.Dir, volume fault.Volume) (*guard, error) {
	watch, err := mounts.NewWatch(ownTable)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	g := &guard{dir: dir, volume: volume, staging: dir.StagingPath(volume), below: newUndersides(), emptied: map[string]int{}, hadMount: map[string]bool{}, changed: make(chan struct{})}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		watch.Notify(ctx, g.changed)
	}()
	g.stopWatching = func() {
		cancel()
		<-stopped
		watch.Close()
	}
	return g, nil
}

func (g *guard) takeStaging(ctx context.Context) error {
	l, err := awaitLock(ctx, filepath.Dir(g.staging))
	if errors.Is(err, unix.ENOENT) {
		return nil // the volume is not staged
	} else if err != nil {
		return err
	}
	g.locks = append(g.locks, l)
	// A new staging mount would cover these too, and would go with the first of them that is unmounted.
	if binds := g.bareBinds(); len(binds) > 0 {
		return fmt.Errorf("the bare staging directory is bound at %q, where a pod may have written to the node's disk", binds[0].Path)
	}
	return nil
}

func (g *guard) takeTarget(ctx context.Context, pod fault.PodUID, name string) error {
	path := g.dir.TargetPath(pod, name)
	l, err := awaitLock(ctx, filepath.Dir(path))
	if err != nil {
		return err
	}
	g.locks = append(g.locks, l)
	if err := g.below.checkEmpty(path); err != nil {
		return err
	}
	_, g.hadMount[path] = topAt(path)
	// A remount that was killed has left the path bare. This one lifts that seal too, even if it never gets to the target.
	if _, sealed := g.below.sealed(path); sealed && !g.hadMount[path] {
		g.emptied[path] = -1
	}
	return g.seal(fault.Use{Pod: pod, Path: path})
}

// hasLostMount reports whether a target has lost its mount since it was sealed. kubelet's
// unpublishing does that once a pod has no process left, and a driver can at any time.
func (g *guard) hasLostMount(path string) bool {
	_, mounted := topAt(path)
	return g.hadMount[path] && !mounted
}

func (g *guard) isUnpublished(t fault.Target) bool {
	return g.hasLostMount(g.dir.TargetPath(t.Pod, t.Name)) && len(g.dir.ProcessesByPod()[t.Pod]) == 0
}

func (g *guard) seal(target fault.Use) error {
	if err := g.below.seal(target.Path); err != nil {
		return err
	}
	if !slices.Contains(g.targets, target) {
		g.targets = append(g.targets, target)
	}
	return nil
}

// keepDeadMount is called before a path may become bare. If the remount fails, the path gets its dead mount back.
func (g *guard) keepDeadMount(path string) {
	switch top, mounted := topAt(path); {
	case !mounted:
		g.emptied[path] = -1
	case ended(top), top.Plug:
		g.emptied[path] = copyOf(top)
	}
}

// copyOf returns -1 if it fails. The copy has no peers, so that nothing mounted on it later reaches other pods.
func copyOf(m mounts.Mount) int {
	clone, err := source{root: m.Path, below: ".", in: m.Source()}.clone()
	if err == nil && makePrivate(clone) != nil {
		_ = unix.Close(clone)
		return -1
	}
	return clone
}

// putBack mounts a copy on a bare path.
func putBack(path string, clone int) error {
	return plug(path, func() (int, error) { return unix.FcntlInt(uintptr(clone), unix.F_DUPFD_CLOEXEC, 0) })
}

// makeBare detaches the dead mounts at a path.
func (g *guard) makeBare(path string) error {
	for {
		top, mounted := topAt(path)
		if !mounted {
			return nil
		}
		if !ended(top) && !top.Plug {
			return fmt.Errorf("%q: %w", path, errNotDead)
		}
		if err := detach(path, top.Device); err != nil {
			return err
		}
	}
}

// during makes a call about a path, and meanwhile answers each change of the host's mounts.
func (g *guard) during(path string, call func() error) error {
	g.awaited = path
	done := make(chan error, 1)
	go func() { done <- call() }()
	var unguarded error
	for {
		select {
		case err := <-done:
			return errors.Join(err, unguarded, g.react())
		case <-g.changed:
			if err := g.react(); err != nil {
				unguarded = err
			}
		}
	}
}

func (g *guard) react() error {
	err := g.stopLatecomers()
	if top, mounted := topAt(g.awaited); !mounted || ended(top) {
		return err
	}
	path := g.awaited
	if _, sealed := g.below.sealed(path); sealed {
		processes := g.dir.ProcessesByPod()
		for _, target := range g.targets {
			if path == target.Path || path == g.staging {
				err = errors.Join(err, restrictFollowers(g.below.folder(path), processes[target.Pod]))
			}
		}
	}
	g.awaited = ""
	return err
}

// finish covers the paths that are bare, the staging path first so that no further pod gets that, and lifts the seals.
func (g *guard) finish() {
	g.stopWatching()
	defer g.below.close()
	if len(g.locks) == 0 {
		return // any seal is that of the helper which has the lock
	}
	_ = g.stopLatecomers()
	g.cover(g.staging)
	_ = g.stopLatecomers()
	running := g.dir.ProcessesByPod()
	for _, target := range g.targets {
		if !g.wasEmptied(target.Path) && g.hasLostMount(target.Path) && len(running[target.Pod]) > 0 {
			g.emptied[target.Path] = -1
		}
		g.cover(target.Path)
	}
	// A container may have started on a bare directory until now.
	processes := g.dir.ProcessesByPod()
	for _, target := range g.targets {
		if _, mounted := topAt(target.Path); mounted || !g.wasEmptied(target.Path) {
			_ = g.below.unseal(target.Path, []fault.Use{target}, processes)
		}
	}
	if _, mounted := topAt(g.staging); mounted {
		g.unsealStaging(processes)
	}
	for _, l := range g.locks {
		l.release()
	}
}

// unsealStaging looks at all of the volume's pods: an earlier remount may have left the seal for one that is no target of this one.
func (g *guard) unsealStaging(processes map[fault.PodUID][]kubelet.Process) {
	if _, sealed := g.below.sealed(g.staging); !sealed {
		return
	}
	users := slices.DeleteFunc(g.dir.CSIUses(), func(use fault.Use) bool { return use.Volume != g.volume })
	_ = g.below.unseal(g.staging, slices.Concat(g.targets, users), processes)
}

func (g *guard) wasEmptied(path string) bool {
	_, emptied := g.emptied[path]
	return emptied
}

func (g *guard) cover(path string) {
	dead, emptied := g.emptied[path]
	if !emptied {
		return
	}
	if dead >= 0 {
		defer unix.Close(dead)
	}
	if path == g.staging {
		_ = makeDirectory(path)
	} else {
		_ = detachPlain(path)
	}
	if dead < 0 || putBack(path, dead) != nil {
		_ = plug(path, newDeadPlug)
	}
}
