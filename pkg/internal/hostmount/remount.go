package hostmount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/drivers"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// remounting has a driver mount one volume again. kubelet knows nothing of that, and may start or stop a pod at any moment.
type remounting struct {
	fault.Remount
	plugin *drivers.Plugin
	guard  *guard
}

func remount(ctx context.Context, dir kubelet.Dir, what fault.Remount) (fault.Remounted, error) {
	// A volume is of no use to running containers unless it can be swapped in.
	if err := canSwap(); err != nil {
		return nil, err
	}
	plugin, err := drivers.Connect(ctx, what.Endpoint)
	if err != nil {
		return nil, err
	}
	defer plugin.Close()
	g, err := newGuard(dir, what.Volume)
	if err != nil {
		return nil, err
	}
	// What cannot be unsealed yet is left to unsealAbandoned.
	defer g.finish()
	r := &remounting{what, plugin, g}
	results := fault.Remounted{}
	if err := r.takePaths(ctx, results); err != nil {
		return results, err
	}
	if r.Stage != nil && len(r.Targets) > 0 {
		if err := r.stage(ctx); err != nil {
			if plugin.Unanswered {
				err = fmt.Errorf("%w; %w", err, fault.ErrUnanswered)
			}
			return results, err
		}
	}
	return results, r.publishAll(ctx, results)
}

// takePaths drops each target that cannot be sealed, with the reason. The order of the locks is the same in every agent.
func (r *remounting) takePaths(ctx context.Context, results fault.Remounted) error {
	if err := r.guard.takeStaging(ctx); err != nil {
		return err
	}
	all := slices.SortedFunc(slices.Values(r.Targets), func(a, b fault.Target) int { return strings.Compare(string(a.Pod), string(b.Pod)) })
	r.Targets = nil
	for _, t := range all {
		switch err := r.guard.takeTarget(ctx, t.Pod, t.Name); {
		case err == nil:
			r.Targets = append(r.Targets, t)
		case errors.Is(err, fault.ErrTryAgain):
			return err
		default:
			results[t.Pod] = err.Error()
		}
	}
	return nil
}

func (r *remounting) stage(ctx context.Context) error {
	g, path := r.guard, r.guard.staging
	if top, mounted := topAt(path); mounted && !ended(top) {
		return awaitAnswer(ctx, top) // the driver or another agent has been quicker
	}
	if err := r.checkAllDead(); err != nil {
		return err
	}
	if err := unlessMissing(g.below.checkEmpty(path)); err != nil {
		return err
	}
	request, err := withContext(*r.Stage, filepath.Dir(path), r.Volume)
	if err != nil {
		return err
	}
	g.keepDeadMount(path)
	if r.AwaitedBy == "" {
		return r.unstageAndStage(ctx, request)
	}
	// The guard ends with this process, and the pod would then start on the bare directory. A seal stays.
	if err := errors.Join(makeDirectory(path), g.below.seal(path)); err != nil {
		return err
	}
	err = r.unstageAndStage(ctx, request)
	if err == nil || errors.Is(err, fault.ErrTryAgain) || r.plugin.Unanswered || ctx.Err() != nil {
		return err
	}
	return fmt.Errorf("%w; the staging directory was kept immutable for pods that may be waiting for the volume, such as %s; "+
		"if the driver has to remove that directory, cordon the node and delete those pods", err, r.AwaitedBy)
}

func (r *remounting) unstageAndStage(ctx context.Context, request fault.Request) error {
	g, path := r.guard, r.guard.staging
	unstage := func() error { return r.plugin.Unstage(ctx, r.Volume.Handle, path, request) }
	// Some drivers leave the dead mount, some fail on it, and some mount nothing until an unstage has succeeded.
	unstaged := g.during(path, unstage)
	// An unstage that may yet be carried out would take the new mount away.
	if errors.Is(unstaged, fault.ErrTryAgain) || r.plugin.Unanswered || ctx.Err() != nil {
		return cmp.Or(unstaged, ctx.Err())
	}
	if live, err := r.empty(ctx, path); live || err != nil {
		return err
	}
	// A driver that stages when it publishes may have served a new pod meanwhile.
	if unstaged != nil && r.checkAllDead() == nil {
		unstaged = g.during(path, unstage)
		if r.plugin.Unanswered {
			return unstaged
		}
	}
	if err := makeDirectory(path); err != nil {
		return err
	}
	if err := g.during(path, func() error { return r.plugin.Stage(ctx, r.Volume.Handle, path, request) }); err != nil {
		return err
	}
	err := r.checkMounted(ctx, "NodeStageVolume", path)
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
	for _, use := range r.guard.dir.CSIUses() {
		if top, _ := table.Containing(use.Path); use.Volume == r.Volume && top.Path == use.Path && top.IsFUSE() && !ended(top) {
			return fmt.Errorf("the mount of the volume at %q is not dead, so the volume may not be unstaged", use.Path)
		}
	}
	return nil
}

func (r *remounting) publishAll(ctx context.Context, results fault.Remounted) error {
	began := time.Now()
	for _, t := range r.Targets {
		if t.Publish == nil || time.Since(began) > publishingTime || ctx.Err() != nil || r.guard.isUnpublished(t) {
			continue
		}
		switch err := r.publish(ctx, t); {
		case err == nil:
			results[t.Pod] = ""
		case errors.Is(err, fault.ErrTryAgain):
			return err
		default:
			results[t.Pod] = err.Error()
		}
	}
	return nil
}

func (r *remounting) publish(ctx context.Context, t fault.Target) error {
	g, path := r.guard, r.guard.dir.TargetPath(t.Pod, t.Name)
	request, err := withContext(*t.Publish, filepath.Dir(path), r.Volume)
	if err != nil {
		return err
	}
	// Most drivers do nothing if the target has a mount, dead or not.
	g.keepDeadMount(path)
	if live, err := r.empty(ctx, path); live || err != nil {
		return err
	}
	if err := g.during(path, func() error { return r.plugin.Publish(ctx, r.Volume.Handle, g.staging, path, request) }); err != nil {
		return err
	}
	return r.checkMounted(ctx, "NodePublishVolume", path)
}

// empty detaches a path's dead mounts. If it finds one that is not dead, the error says whether that works.
func (r *remounting) empty(ctx context.Context, path string) (live bool, err error) {
	if err := r.guard.makeBare(path); !errors.Is(err, errNotDead) {
		return false, err
	}
	top, _ := topAt(path)
	return true, awaitAnswer(ctx, top)
}

// checkMounted believes the mount table and the daemon, and not the plugin's answer.
func (r *remounting) checkMounted(ctx context.Context, call, path string) error {
	top, mounted := topAt(path)
	if !mounted || !top.IsFUSE() {
		return fmt.Errorf("%s said OK, but no FUSE file system is mounted", call)
	}
	if err := awaitAnswer(ctx, top); err != nil {
		return fmt.Errorf("%s said OK, but %w", call, err)
	}
	return nil
}

// withContext adds what only kubelet's record has. It fails if that is not the volume's.
func withContext(request fault.Request, folder string, volume fault.Volume) (fault.Request, error) {
	record, err := kubelet.ReadRecord(folder)
	if err != nil || record.Volume != volume {
		return request, fmt.Errorf("kubelet has no record of the volume in %q", folder)
	}
	if record.SELinuxContext != "" {
		request.MountOptions = append(slices.Clone(request.MountOptions), fmt.Sprintf("context=%q", record.SELinuxContext))
	}
	return request, nil
}

// makeDirectory gives a path the mode that kubelet does. Some drivers remove it when they unstage.
func makeDirectory(path string) error {
	if err := os.Mkdir(path, 0o750); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// awaitAnswer probes a daemon. It leaves a thread behind if that does not answer.
func awaitAnswer(ctx context.Context, m mounts.Mount) error {
	if !m.IsFUSE() {
		return fmt.Errorf("the mount at %q is not FUSE", m.Path)
	}
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	m.InHost = true
	answer := make(chan probe.Result, 1)
	go func() { answer <- probe.Once(m) }()
	select {
	case <-ctx.Done():
		return errors.New("the new daemon does not answer")
	case result := <-answer:
		if result.Outcome != probe.Answered {
			return fmt.Errorf("the new mount does not work: %s", result.Detail)
		}
		return nil
	}
}
