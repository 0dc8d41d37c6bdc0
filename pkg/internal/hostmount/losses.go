package hostmount

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// A container can have had more than the volume's mount. These checks refuse a swap that would not give all of that back.

func errHides(path string) error {
	return fmt.Errorf("a swap would hide the mount at %.200q, which lies in the volume", path)
}

// checkHidesNothing finds a mount that lay inside a dead one. The kernel drops that from the container's
// table once a look-up has failed, and the pod's spec does not show it if a link in the image leads there.
func (r *reattachment) checkHidesNothing(n *namespace, table *mounts.Table, dead mounts.Attachment) error {
	paths, exact := r.mountPathsOf(n.process)
	return n.do(func() error {
		for _, declared := range paths {
			switch at := followLinks(table, declared); {
			case at == dead.Path || !fault.Within(at, dead.Path):
			case exact:
				return errHides(declared)
			default:
				return fmt.Errorf("%w: %w", errHides(declared), fault.ErrTryAgain)
			}
		}
		return nil
	})
}

// mountPathsOf returns the paths of all containers for one that the pod's status does not have yet.
func (r *reattachment) mountPathsOf(process kubelet.Process) (paths []string, exact bool) {
	for _, container := range r.Containers {
		if process.IsIn(container) {
			return container.MountPaths, true
		}
		paths = append(paths, container.MountPaths...)
	}
	return paths, len(r.Containers) == 1
}

// maxLinks is the kernel's limit for one path.
const maxLinks = 40

// followLinks returns where a runtime puts a mount, on a thread in the container. It steps on no FUSE mount, since that could block.
func followLinks(table *mounts.Table, declared string) string {
	at, rest := "/", declared
	for links := 0; rest != "" && links < maxLinks; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := path.Join(at, name)
		if m, mounted := table.Top(next); mounted && next != "/" && (m.IsFUSE() || rest == "") {
			return path.Join(next, rest)
		}
		to, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		links, rest = links+1, strings.TrimSuffix(to+"/"+rest, "/")
		if path.IsAbs(to) {
			at = "/"
		}
	}
	return at
}

// checkKeepsAccess is for daemons that keep owners only in memory. kubelet gives a volume to a pod's fsGroup
// once, when it mounts the volume. The kernel still has the dead mount's attributes.
func (r *reattachment) checkKeepsAccess(n *namespace, dead mounts.Attachment) error {
	before, known := n.cachedAttributes(dead)
	members := r.membersOf(before.Gid, n)
	if !known || len(members) == 0 {
		return nil
	}
	from, err := r.sourceFor(dead.Mount)
	if err != nil {
		return err
	}
	now, err := from.attributes()
	if err != nil {
		return fmt.Errorf("read the owner of the new mount: %w: %w", err, fault.ErrTryAgain)
	}
	usable := uint16(unix.R_OK | unix.W_OK | unix.X_OK)
	if dead.Restrictions&unix.MOUNT_ATTR_RDONLY != 0 {
		usable &^= unix.W_OK
	}
	loses := func(c kubelet.Credentials) bool { return usable&access(before, c)&^access(now, c) != 0 }
	if now.Gid != before.Gid && slices.ContainsFunc(members, loses) {
		return fmt.Errorf("the volume at %.200q no longer belongs to group %d; %w", dead.Path, before.Gid, fault.ErrNeedsNewPod)
	}
	return nil
}

const ownerAndMode = unix.STATX_UID | unix.STATX_GID | unix.STATX_MODE

// cachedAttributes knows none of a mount that only another user may use.
func (n *namespace) cachedAttributes(m mounts.Attachment) (stat unix.Statx_t, known bool) {
	err := n.at(m, func(mount int) error {
		return unix.Statx(mount, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, ownerAndMode, &stat)
	})
	return stat, err == nil
}

// membersOf returns those of a container's processes that are in a group, apart from root's.
func (r *reattachment) membersOf(group uint32, n *namespace) (members []kubelet.Credentials) {
	for _, process := range r.processes {
		if process.Namespace != n.process.Namespace {
			continue
		}
		if c := process.Credentials(); c.User != 0 && slices.Contains(c.Groups, group) {
			members = append(members, c)
		}
	}
	return members
}

// attributes asks the daemon. It leaves a thread behind if that does not answer.
func (s source) attributes() (unix.Statx_t, error) {
	clone, err := s.clone()
	if err != nil {
		return unix.Statx_t{}, err
	}
	var stat unix.Statx_t
	answered := make(chan error, 1)
	go func() {
		defer unix.Close(clone)
		answered <- unix.Statx(clone, "", unix.AT_EMPTY_PATH, ownerAndMode, &stat)
	}()
	select {
	case err := <-answered:
		return stat, err
	case <-time.After(answerTime):
		return unix.Statx_t{}, errors.New("its daemon does not answer")
	}
}

// access returns the three bits of a file's mode that hold for a process.
func access(file unix.Statx_t, c kubelet.Credentials) uint16 {
	const bits = 0o7
	switch {
	case c.User == file.Uid:
		return file.Mode >> 6 & bits
	case slices.Contains(c.Groups, file.Gid):
		return file.Mode >> 3 & bits
	default:
		return file.Mode & bits
	}
}
