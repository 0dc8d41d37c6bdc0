package hostmount

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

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
