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
// Targets are sealed from the start. The staging directory cannot be, since some drivers remove and create
// it. So the guard watches for a pod that kubelet publishes from it, and seals it before a container can start.
type guard struct {
	dir     kubelet.Dir
	volume  fault.Volume
	staging string
	below   *undersides
	locks   []lock
	targets []fault.Use
	// emptied has each path that may be bare through the remount, with a copy of the dead mount that it had, or -1.
	emptied map[string]int

	changed      chan struct{}
	stopWatching func()
}

func newGuard(dir kubelet.Dir, volume fault.Volume) (*guard, error) {
	watch, err := mounts.NewWatch(ownTable)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	g := &guard{dir: dir, volume: volume, staging: dir.StagingPath(volume), below: newUndersides(), emptied: map[string]int{}, changed: make(chan struct{})}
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
	return g.seal(fault.Use{Pod: pod, Path: path})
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
	g.emptied[path] = -1
	if top, mounted := topAt(path); mounted && ended(top) {
		g.emptied[path], _ = source{root: path, below: ".", in: top.Source()}.clone()
	}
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

// during makes a call, and meanwhile stops each pod that is published from the bare staging directory.
func (g *guard) during(call func() error) error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	var unguarded error
	for {
		select {
		case err := <-done:
			return errors.Join(err, unguarded, g.stopLatecomers())
		case <-g.changed:
			if err := g.stopLatecomers(); err != nil {
				unguarded = err
			}
		}
	}
}

// bareBinds returns the pods' targets that are binds of the staging directory itself, covered or not.
func (g *guard) bareBinds() (binds []mounts.Attachment) {
	table, err := mounts.Read(ownTable)
	if err != nil {
		return nil
	}
	bare := table.FolderAt(filepath.Dir(g.staging))
	bare.Path += "/" + filepath.Base(g.staging)
	for _, path := range table.PathsOf(bare) {
		if place, known := g.dir.Locate(path); known && place.Kind == fault.CSI && !place.Nested {
			binds = append(binds, table.Stack(path)...)
		}
	}
	return slices.DeleteFunc(binds, func(m mounts.Attachment) bool { return m.Origin() != bare })
}

// stopLatecomers turns each such target into a sealed, empty one. Its pod gets a plug, and then a remount of its own.
func (g *guard) stopLatecomers() (errs error) {
	for _, bind := range g.bareBinds() {
		pod, _ := g.dir.PodOf(bind.Path)
		if err := errors.Join(unlessMissing(g.below.seal(g.staging)), g.seal(fault.Use{Pod: pod, Path: bind.Path})); err != nil {
			errs = errors.Join(errs, err)
			continue
		}
		for _, path := range []string{g.staging, bind.Path} {
			if _, known := g.emptied[path]; !known {
				g.emptied[path] = -1
			}
		}
		errs = errors.Join(errs, detachPlain(bind.Path))
	}
	return errs
}

func unlessMissing(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// detachPlain takes a mount of the node's disk off a path that was bare a moment ago.
func detachPlain(path string) error {
	fd, err := open(path)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if top, mounted := topAt(path); !mounted || top.IsFUSE() || top.Type == "autofs" {
		return nil
	}
	return unmount(fd, path)
}

// finish covers the paths that are bare, the staging path first so that no further pod gets that, and lifts the seals.
func (g *guard) finish() {
	g.stopWatching()
	_ = g.stopLatecomers()
	g.cover(g.staging)
	_ = g.stopLatecomers()
	for _, target := range g.targets {
		g.cover(target.Path)
	}
	processes := kubelet.ProcessesByPod()
	for _, target := range g.targets {
		if _, mounted := topAt(target.Path); mounted || !g.wasEmptied(target.Path) {
			_ = g.below.unseal(target.Path, []fault.Use{target}, processes)
		}
	}
	if _, mounted := topAt(g.staging); mounted {
		_ = g.below.unseal(g.staging, g.targets, processes)
	}
	g.below.close()
	for _, l := range g.locks {
		l.release()
	}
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
	putBack := func() (int, error) { return unix.FcntlInt(uintptr(dead), unix.F_DUPFD_CLOEXEC, 0) }
	if dead < 0 || plug(path, putBack) != nil {
		_ = plug(path, newDeadPlug)
	}
}
