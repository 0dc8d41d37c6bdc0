package hostmount

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// unseal is for a path that has something mounted on it again. Containers that have the bare
// directory get the mount at their pod's target first. The seal stays while a process is left in it, or may yet bind it.
func (u *undersides) unseal(path string, users []fault.Use, processes map[fault.PodUID][]kubelet.Process) error {
	directory, sealed := u.sealed(path)
	if !sealed {
		return nil
	}
	var errs error
	for _, user := range users {
		errs = errors.Join(errs, takeFrom(processes[user.Pod], user.Path, u.folder(path), directory))
	}
	if errs != nil {
		return fmt.Errorf("%q stays immutable: %w", path, errs)
	}
	return u.withFlags(path, func(fd, flags int) error {
		if err := unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, flags&^immutable); err != nil {
			return fmt.Errorf("make %q writable again: %w", path, err)
		}
		return unix.Fremovexattr(fd, sealMark)
	})
}

// takeFrom fails unless the processes of one pod are rid of a bare directory for good.
func takeFrom(processes []kubelet.Process, target string, bare mounts.Folder, directory fileID) error {
	if len(processes) == 0 {
		return nil
	}
	// This is asked first, since a bind that is made after the swaps would be missed.
	mayBind := slices.ContainsFunc(processes, func(p kubelet.Process) bool { return leadsTo(p, target, bare) })
	if err := replaceBare(bare, target, processes); err != nil {
		return fmt.Errorf("a container has it: %w", err)
	}
	if mayBind {
		return errors.New("a container that is starting, or that mounts kubelet's directory, has it at the host's path")
	}
	if holders := (lost{directories: []fileID{directory}}).holdersAmong(processes); len(holders) > 0 {
		return errors.New(holders[0].String())
	}
	return nil
}

// leadsTo reports whether a process has a folder at one of the host's paths. A runtime binds a container's volumes
// from a copy of the host's mounts. crun makes that copy private, so a target that was bare then stays bare in it.
func leadsTo(process kubelet.Process, path string, folder mounts.Folder) bool {
	table, err := mounts.ReadUntrusted("/proc/" + process.PID + "/mountinfo")
	return err == nil && table.FolderAt(path) == folder
}

// replaceBare swaps a bare directory, in the containers of one pod, for what the host has at the pod's target.
func replaceBare(bare mounts.Folder, target string, processes []kubelet.Process) error {
	host, err := hostTable()
	if err != nil {
		return err
	}
	find := func(table *mounts.Table) [][]mounts.Attachment { return stacksOn(bare, table) }
	foreign, err := inEachContainer(processes, func(n *namespace) error {
		return n.untilNoneIsLeft(find, func(old []mounts.Attachment) error {
			if err := checkSwappable(old, host); err != nil {
				return err
			}
			if m, _ := host.Containing(target); m.Path != target {
				return fmt.Errorf("nothing is mounted at %q", target)
			}
			return n.swap(old, source{root: target, below: ".", in: host.FolderAt(target)}, propagationLike(old[len(old)-1]))
		})
	})
	for _, process := range foreign {
		if mayHave(process, find) {
			return errors.New(holder(process, fault.UserNamespace).String())
		}
	}
	// In the middle of a runtime's pivot_root, only the container's own processes see its mounts.
	if err == nil && slices.ContainsFunc(processes, func(p kubelet.Process) bool { return mayHave(p, find) }) {
		return errMoved
	}
	return err
}

// restrictFollowers is for the moment in which a driver has mounted on a bare directory. The kernel gives that
// mount to each container that has the directory and follows the host, but without the container's restrictions.
func restrictFollowers(bare mounts.Folder, processes []kubelet.Process) error {
	_, err := inEachContainer(processes, func(n *namespace) error {
		table, err := n.table()
		if err != nil {
			return err
		}
		for _, stack := range stacksOn(bare, table) {
			if own := stack[len(stack)-1].Restrictions; own&^stack[0].Restrictions != 0 {
				err = errors.Join(err, n.at(stack[0], func(mount int) error {
					return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: own})
				}))
			}
		}
		return err
	})
	return err
}

// stacksOn finds a container's mounts of a bare directory, each with what is on top of it.
func stacksOn(bare mounts.Folder, table *mounts.Table) (stacks [][]mounts.Attachment) {
	for _, path := range table.PathsOf(bare) {
		stack := table.Stack(path)
		i := slices.IndexFunc(stack, func(m mounts.Attachment) bool { return m.Origin() == bare })
		if i == 0 || i > 0 && stack[i].Follows {
			stacks = append(stacks, stack[:i+1])
		}
	}
	return stacks
}

func propagationLike(old mounts.Attachment) propagation {
	if old.Follows {
		return follower
	}
	return private
}

// unsealAbandoned covers and unseals each sealed path that no helper is working on.
func unsealAbandoned(dir kubelet.Dir) error {
	if canSwap() != nil {
		return nil // no agent can have sealed anything
	}
	below := newUndersides()
	defer below.close()
	users := map[string][]fault.Use{}
	var targets, stagings []string
	for _, use := range dir.CSIUses() {
		staging := dir.StagingPath(use.Volume)
		if users[staging] == nil {
			stagings = append(stagings, staging)
		}
		targets = append(targets, use.Path)
		users[use.Path] = []fault.Use{use}
		users[staging] = append(users[staging], use)
	}
	for _, folder := range dir.StagingFolders(time.Time{}) {
		if staging := folder + "/globalmount"; users[staging] == nil {
			stagings = append(stagings, staging)
		}
	}
	var errs error
	for _, path := range slices.Concat(targets, stagings) {
		if _, sealed := below.sealed(path); sealed {
			errs = errors.Join(errs, below.finish(dir, path, users[path]))
		}
	}
	if errs != nil {
		return fmt.Errorf("%w: %w", errs, fault.ErrTryAgain)
	}
	return nil
}

func (u *undersides) finish(dir kubelet.Dir, path string, users []fault.Use) error {
	l, err := tryLock(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer l.release()
	if err := plug(path, newDeadPlug); err != nil && !errors.Is(err, errNotNeeded) {
		return err
	}
	return u.unseal(path, users, dir.ProcessesByPod())
}
