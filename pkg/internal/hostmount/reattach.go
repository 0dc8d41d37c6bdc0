package hostmount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// reattachment is the swaps for one pod.
type reattachment struct {
	fault.Reattach
	dir  kubelet.Dir
	host *mounts.Table
	live map[fault.Device][]liveVolume // by the dead connection

	processes []kubelet.Process
	err       error
}

// liveVolume is the host's live mount of a volume.
type liveVolume struct {
	source
	mount mounts.Mount
	// allowed is the folder that a swap must stay in.
	allowed string
}

// reattach says for each pod whether its containers have been seen to have only live mounts of the volumes. It may be repeated.
func reattach(ctx context.Context, dir kubelet.Dir, pods []fault.Reattach) fault.Results {
	var all []*reattachment
	// With kubelet's binds first, a container that starts after the processes have been listed gets a live mount.
	for _, what := range pods {
		r := &reattachment{Reattach: what, dir: dir, live: map[fault.Device][]liveVolume{}}
		if all, r.err = append(all, r), r.findSources(); r.err == nil {
			r.err = r.renewBinds()
		}
	}
	processes := sync.OnceValue(dir.ProcessesByPod)
	for _, r := range all {
		if r.err == nil {
			r.processes = processes()[r.Pod]
			r.err = r.swapInContainers()
		}
	}
	results, asked := fault.Results{}, daemons{}
	for _, r := range all {
		if r.err == nil {
			r.err = r.checkAnswers(ctx, asked)
		}
		results[r.Pod] = fault.FailureOf(r.err)
	}
	return results
}

func (r *reattachment) swapInContainers() error {
	foreign, err := inEachContainer(r.processes, func(n *namespace) error {
		return n.untilNoneIsLeft(func(table *mounts.Table) []swapping {
			if swaps := r.swapsOfDead(n, table); len(swaps) > 0 {
				return swaps
			}
			return r.swapsOfStandIns(n, table)
		})
	})
	for _, process := range foreign {
		if table, err := process.Mounts(); errors.Is(err, mounts.ErrTooLarge) || err == nil && len(r.deadVolumes(table)) > 0 {
			return fmt.Errorf("%v has a mount in a user namespace there", process)
		}
	}
	return err
}

func (r *reattachment) swapsOfDead(n *namespace, table *mounts.Table) (swaps []swapping) {
	for _, stack := range r.deadVolumes(table) {
		swaps = append(swaps, func() error { return r.swapInContainer(n, table, stack) })
	}
	return swaps
}

// swapsOfStandIns is for a container that has started while its volume had a seal, or the plug that lets a daemon start.
func (r *reattachment) swapsOfStandIns(n *namespace, table *mounts.Table) (swaps []swapping) {
	for dead, volumes := range r.live {
		for _, v := range volumes {
			for _, old := range r.standInsFor(v, dead, table) {
				swaps = append(swaps, func() error {
					if err := checkSwappable(old, r.host); err != nil {
						return err
					}
					return n.swap(old, v.source, propagationLike(old[len(old)-1]))
				})
			}
		}
	}
	return swaps
}

func (r *reattachment) standInsFor(v liveVolume, dead fault.Device, table *mounts.Table) [][]mounts.Attachment {
	if place, _ := r.dir.Locate(v.root); place.Kind == fault.CSI {
		return stacksOn(r.host.FolderBeneath(v.root), table)
	}
	if v.mount.On.Device != dead {
		return nil
	}
	// A plug stays beneath the daemon's mount, so a container that has that on top is as it should be.
	return slices.DeleteFunc(stacksOn(v.mount.On, table), func(stack []mounts.Attachment) bool { return len(stack) > 1 })
}

func (r *reattachment) findSources() (err error) {
	if r.host, err = hostTable(); err != nil {
		return err
	}
	for _, swap := range r.Swaps {
		root := cmp.Or(swap.Live, r.dir.TargetPath(r.Pod, swap.Name))
		// Some drivers publish a link to a mount of their own.
		if m, _ := r.host.Containing(root); !m.IsFUSE() {
			if to, err := os.Readlink(root); err == nil && path.IsAbs(to) {
				root = path.Clean(to)
			}
		}
		m, _ := r.host.Containing(root)
		if !m.IsFUSE() || ended(m) {
			return fmt.Errorf("the host no longer has a live mount at %.200q: %w", root, fault.ErrTryAgain)
		}
		all := source{root: root, below: ".", in: r.host.FolderAt(root)}
		r.live[swap.Dead] = append(r.live[swap.Dead], liveVolume{all, m, r.host.FolderAt(cmp.Or(swap.Within, root)).Path})
	}
	return nil
}

// deadStacks finds the stacks at some paths whose topmost mount is of one of the dead connections.
func (r *reattachment) deadStacks(table *mounts.Table, at func(path string) bool) (stacks [][]mounts.Attachment) {
	for m := range table.Visible(func(fuse bool, path string) bool { return fuse && at(path) }) {
		if r.live[m.Device] != nil && ended(m) {
			stacks = append(stacks, table.Stack(m.Path))
		}
	}
	return stacks
}

// deadVolumes leaves out kubelet's own mounts, which a pod sees if it has a folder above them.
func (r *reattachment) deadVolumes(table *mounts.Table) [][]mounts.Attachment {
	return r.deadStacks(table, func(path string) bool { return !strings.Contains(path, string(r.dir)+"/") })
}

// deadBinds are those on the host from which kubelet starts containers: of subPaths, and of local volumes.
func (r *reattachment) deadBinds(host *mounts.Table) [][]mounts.Attachment {
	folder := r.dir.PodFolder(r.Pod)
	return r.deadStacks(host, func(path string) bool {
		if !fault.Within(path, folder) {
			return false
		}
		place, known := r.dir.Locate(path)
		return known && !place.Nested && (place.Kind == fault.SubPath || place.Kind == fault.HostPath)
	})
}

// sourceFor finds the folder that a dead mount had, in the volume that lies closest above it.
// That covers a subPath that kubelet has expanded, or has reached through links.
func (r *reattachment) sourceFor(dead mounts.Mount) (found source, err error) {
	had := dead.Origin().Path
	// A plug has stood in for all of the volume, whichever folder of its file system the driver publishes.
	if volumes := r.live[dead.Device]; dead.Plug && had == "/" && len(volumes) == 1 {
		return volumes[0].source, nil
	}
	for _, v := range r.live[dead.Device] {
		switch {
		case !fault.Within(had, v.allowed), !fault.Within(had, v.in.Path), v.mount.Type != dead.Type:
		case v.in.Path == found.in.Path && v.in != found.in:
			return source{}, fmt.Errorf("the mount at %.200q could be of either of two volumes", dead.Path)
		case len(v.in.Path) > len(found.in.Path):
			found = v.source
		}
	}
	if found.root == "" {
		return source{}, fmt.Errorf("the mount at %.200q was not of the volume as the host has it now", dead.Path)
	}
	found.below = cmp.Or(strings.Trim(strings.TrimPrefix(had, found.in.Path), "/"), ".")
	return found, nil
}

// deadPart returns the dead mounts at the top of a stack.
func deadPart(stack []mounts.Attachment) []mounts.Attachment {
	if i := slices.IndexFunc(stack, func(m mounts.Attachment) bool { return !ended(m.Mount) }); i >= 0 {
		return stack[:i]
	}
	return stack
}

func (r *reattachment) swapInContainer(n *namespace, table *mounts.Table, stack []mounts.Attachment) error {
	// This comes first, since it also rules a restart out.
	if err := r.checkKeepsAccess(n, stack[0]); err != nil {
		return err
	}
	if err := checkSwappable(deadPart(stack), r.host); err != nil {
		return err
	}
	if err := r.checkHidesNothing(n, table, stack[0]); err != nil {
		return err
	}
	return r.swap(n, stack, r.propagationOf(n.process, stack[0]))
}

func (r *reattachment) swap(n *namespace, stack []mounts.Attachment, p propagation) error {
	from, err := r.sourceFor(stack[0].Mount)
	dead := deadPart(stack)
	switch {
	case err != nil:
		return err
	case len(dead) == 0:
		return errMoved
	case len(dead) == 1 && len(stack) > 1 && stack[1].Device == from.in.Device:
		return n.detach(dead[0]) // a helper was killed halfway through its swap
	default:
		return n.swap(dead, from, p)
	}
}

func (r *reattachment) propagationOf(process kubelet.Process, old mounts.Attachment) propagation {
	i := slices.IndexFunc(r.Propagating, func(declared fault.Propagating) bool {
		return declared.Path == old.Path && strings.Contains(process.Cgroups, declared.Container)
	})
	switch {
	case i >= 0 && r.Propagating[i].ToHost && old.PeerGroup != 0:
		return peer
	case i >= 0:
		return follower
	default:
		return propagationLike(old)
	}
}

func (r *reattachment) renewBinds() error {
	if len(r.deadBinds(r.host)) == 0 {
		return nil
	}
	host, err := enter(hostProcess())
	if err != nil {
		return err
	}
	defer host.leave()
	return host.untilNoneIsLeft(func(table *mounts.Table) (swaps []swapping) {
		for _, stack := range r.deadBinds(table) {
			swaps = append(swaps, func() error {
				if canMountBeneath() {
					return r.swap(host, stack, follower)
				}
				return r.rebind(host, stack[0])
			})
		}
		return swaps
	})
}

// rebind is for kernels that cannot mount beneath. A mount on top of a bind would reach all of its peers.
// The path is bare for some microseconds, which is safe for a subPath: kubelet binds that again if it finds it so.
func (r *reattachment) rebind(host *namespace, old mounts.Attachment) error {
	if place, _ := r.dir.Locate(old.Path); place.Kind != fault.SubPath {
		return errors.New("renewing kubelet's bind of a local volume needs Linux 6.5 or later")
	}
	from, err := r.sourceFor(old.Mount)
	if err != nil {
		return err
	}
	clone, err := from.clone()
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	if err := restrict(clone, []mounts.Attachment{old}, follower); err != nil {
		return err
	}
	if err := host.detach(old); err != nil {
		return err
	}
	return unix.MoveMount(clone, "", unix.AT_FDCWD, old.Path, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// checkAnswers asks each daemon whose mount the containers have been given. It may have ended since its remount was checked.
func (r *reattachment) checkAnswers(ctx context.Context, asked daemons) error {
	for _, volumes := range r.live {
		for _, v := range volumes {
			if err := asked.ask(ctx, v.mount)(); err != nil {
				return fmt.Errorf("%w: %w", err, fault.ErrTryAgain)
			}
		}
	}
	return nil
}
