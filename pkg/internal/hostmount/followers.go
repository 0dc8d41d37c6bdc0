package hostmount

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// restrictFollowers is for a target on which a driver may have mounted while it was bare. The kernel gives that mount
// to each container that has the directory and follows the host, but without the container's restrictions. A swap puts those back too.
func restrictFollowers(dir kubelet.Dir, t fault.Target, processes func() map[fault.PodUID][]kubelet.Process) (mounted bool, err error) {
	host, err := hostTable()
	if err != nil {
		return false, err
	}
	path := dir.TargetPath(t.Pod, t.Name)
	if top, _ := host.Top(path); !top.IsFUSE() {
		return false, nil
	}
	return true, restrictOn(host.FolderBeneath(path), processes()[t.Pod])
}

// restrictOnceMounted makes a call to publish. A driver may mount long before it answers.
func restrictOnceMounted(dir kubelet.Dir, t fault.Target, publish func() error) (err error) {
	answer := make(chan error, 1)
	go func() { answer <- publish() }()
	for mounted := false; !mounted; {
		select {
		case failure := <-answer:
			_, err = restrictFollowers(dir, t, dir.ProcessesByPod)
			return errors.Join(failure, err)
		case <-time.After(mountPoll):
			mounted, err = restrictFollowers(dir, t, dir.ProcessesByPod)
		}
	}
	return errors.Join(<-answer, err)
}

func restrictOn(bare mounts.Folder, processes []kubelet.Process) error {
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
