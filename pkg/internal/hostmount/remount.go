package hostmount

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// remounting has a driver mount one volume again. kubelet knows nothing of that, and may start or stop a pod at any moment.
// The volume's own targets are sealed throughout. The guard takes the bare staging directory off any target that gets it.
type remounting struct {
	fault.Remount
	dir    kubelet.Dir
	disk   *bare.Disk
	plugin *drivers.Plugin

	hadMount  map[fault.PodUID]bool
	published []publication
	results   fault.Results
	setAside  []fault.MountChange
}

// remount returns the targets for which it has come to a call, which the caller must check, and what came of the others.
// It has no result for a target that it has not got round to, or that kubelet has unpublished.
func remount(ctx context.Context, dir kubelet.Dir, what fault.Remount) ([]publication, fault.Repaired) {
	r := &remounting{Remount: what, dir: dir, disk: bare.NewDisk(dir), hadMount: map[fault.PodUID]bool{}, results: fault.Results{}}
	defer r.disk.Close()
	if err := r.run(ctx); err != nil {
		for _, t := range r.Targets {
			if _, known := r.results[t.Pod]; !known {
				r.results[t.Pod] = fault.FailureOf(err)
			}
		}
	}
	return r.published, fault.Repaired{Remounted: r.results, SetAside: r.setAside}
}

func (r *remounting) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callsTime)
	defer cancel()
	if r.plugin, err = drivers.Connect(ctx, r.Endpoint); err != nil {
		return err
	}
	defer r.plugin.Close()
	r.sealTargets()
	if r.Stage != nil && len(r.Targets) > 0 {
		if err := r.stage(ctx); err != nil {
			return err
		}
	}
	return r.publishAll(ctx)
}

// sealTargets drops each target that cannot be sealed, with the reason. A seal also keeps kubelet from
// finishing an unpublish, and so from unstaging the volume meanwhile.
func (r *remounting) sealTargets() {
	r.Targets = slices.DeleteFunc(slices.Clone(r.Targets), func(t fault.Target) bool {
		path := r.dir.TargetPath(t.Pod, t.Name)
		err := r.rescue(path)
		if err == nil {
			err = r.disk.Seal(path)
		}
		if _, r.hadMount[t.Pod] = topAt(path); err != nil {
			r.results[t.Pod] = fault.FailureOf(err)
		}
		return err != nil
	})
}

// rescue comes before any call about a path. A seal does not protect files, and some drivers delete them.
func (r *remounting) rescue(path string) error {
	made, err := setAside(r.disk, path)
	if r.setAside = append(r.setAside, made...); errors.Is(err, errNotDead) {
		return nil // no call will be made for it
	}
	return err
}

func (r *remounting) stage(ctx context.Context) error {
	path := r.dir.StagingPath(r.Volume)
	if top, mounted := topAt(path); mounted && !ended(top) {
		return awaitAnswer(ctx, top) // the driver has been quicker
	}
	record, err := r.recordBeside(path)
	if err != nil {
		return err
	}
	request := withContext(*r.Stage, record)
	if err := r.checkAllDead(); err != nil {
		return err
	}
	if err := r.rescue(path); err != nil {
		return err
	}
	// Some drivers leave the dead mount, some fail on it, and some mount nothing until an unstage has succeeded.
	unstaged := r.plugin.Unstage(ctx, r.Volume.Handle, path, request)
	// An unstage that may yet be carried out would take the new mount away.
	if errors.Is(unstaged, drivers.ErrBusy) || r.plugin.Unanswered {
		return unstaged
	}
	if live, err := empty(ctx, path); live || err != nil {
		return err
	}
	// A driver that stages when it publishes may have served a new pod meanwhile.
	if unstaged != nil && r.checkAllDead() == nil {
		if unstaged = r.plugin.Unstage(ctx, r.Volume.Handle, path, request); r.plugin.Unanswered {
			return unstaged
		}
	}
	if err := bare.Make(path); err != nil {
		return err
	}
	if err := r.plugin.Stage(ctx, r.Volume.Handle, path, request); err != nil {
		return err
	}
	// Azure blob's stage mounts nothing for a volume that needs a token, which only a publish carries. The guard sees to any other driver.
	if unstaged == nil && isBare(path) && r.IsByKubelet() {
		return nil
	}
	err = daemons{}.checkMounted(ctx, "NodeStageVolume", path)()
	if err != nil && unstaged != nil {
		return fmt.Errorf("%w, after %w", err, unstaged)
	}
	return err
}

// checkAllDead makes sure that an unstage can take nothing from a pod.
func (r *remounting) checkAllDead() error {
	table, err := hostTable()
	if err != nil {
		return err
	}
	for _, use := range r.dir.Targets() {
		if top, _ := table.Top(use.Path); top.IsFUSE() && r.mayBeOfVolume(use) && !ended(top) {
			return fmt.Errorf("the mount of the volume at %q is not dead, so the volume may not be unstaged", use.Path)
		}
	}
	return nil
}

// mayBeOfVolume goes by a target's name if its record cannot be read. kubelet names a target after its PersistentVolume.
func (r *remounting) mayBeOfVolume(target fault.Use) bool {
	record, err := kubelet.AwaitRecord(filepath.Dir(target.Path))
	if err != nil {
		return slices.ContainsFunc(r.Targets, func(t fault.Target) bool { return t.Name == target.Name })
	}
	return record.Volume == r.Volume
}

func (r *remounting) publishAll(ctx context.Context) error {
	before, err := hostTable()
	if err != nil {
		return err
	}
	began := time.Now()
	for _, t := range r.Targets {
		switch {
		case t.Publish == nil && !t.Republish:
			r.results[t.Pod] = fault.Failure{}
		case time.Since(began) >= publishingTime, r.isUnpublished(t):
		case t.Republish:
			_, _, err := r.vacate(ctx, t, before)
			r.results[t.Pod] = fault.FailureOf(err)
		default:
			err := r.publish(ctx, t, before)
			if r.published = append(r.published, publication{t, err}); errors.Is(err, drivers.ErrBusy) {
				return err
			}
		}
	}
	return nil
}

// isUnpublished tells kubelet's unmount of a target, which comes once the pod has no process, from a driver's.
func (r *remounting) isUnpublished(t fault.Target) bool {
	return r.hadMount[t.Pod] && isBare(r.dir.TargetPath(t.Pod, t.Name)) && len(r.dir.ProcessesByPod()[t.Pod]) == 0
}

// vacate leaves a target sealed and bare, unless it has a live mount. Most drivers do nothing if it has any, dead or not.
func (r *remounting) vacate(ctx context.Context, t fault.Target, before *mounts.Table) (record kubelet.Record, live bool, err error) {
	path := r.dir.TargetPath(t.Pod, t.Name)
	if record, err = r.recordBeside(path); err != nil {
		return record, false, err
	}
	detachIfStillThere(path, before)
	live, err = empty(ctx, path)
	return record, live, err
}

func (r *remounting) publish(ctx context.Context, t fault.Target, before *mounts.Table) error {
	record, live, err := r.vacate(ctx, t, before)
	if live || err != nil {
		return err
	}
	request := withContext(*t.Publish, record)
	call := func() error {
		return r.plugin.Publish(ctx, r.Volume.Handle, r.dir.StagingPath(r.Volume), r.dir.TargetPath(t.Pod, t.Name), request)
	}
	if t.Followed {
		return restrictOnceMounted(r.dir, t, call)
	}
	return call()
}

// empty detaches a path's dead mounts. If it finds one that is not dead, the error says whether that works.
func empty(ctx context.Context, path string) (live bool, err error) {
	if isBare(path) {
		return false, nil
	}
	if err := makeBare(path); !errors.Is(err, errNotDead) {
		return false, err
	}
	top, _ := topAt(path)
	return true, awaitAnswer(ctx, top)
}

// recordBeside returns kubelet's record of a target or a staging path. It fails if that is not the volume's.
func (r *remounting) recordBeside(path string) (kubelet.Record, error) {
	record, err := kubelet.AwaitRecord(filepath.Dir(path))
	if err != nil || record.Volume != r.Volume {
		return record, fmt.Errorf("kubelet has no record of the volume in %q", filepath.Dir(path))
	}
	return record, nil
}

// withContext adds what only kubelet's record has.
func withContext(request fault.Request, record kubelet.Record) fault.Request {
	if record.SELinuxContext != "" {
		request.MountOptions = append(slices.Clone(request.MountOptions), fmt.Sprintf("context=%q", record.SELinuxContext))
	}
	return request
}
