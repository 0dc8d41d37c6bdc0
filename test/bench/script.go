package main

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

// container has a volume at a path, from a target on the host.
type container struct {
	proc         string // the folder in /proc of one of its processes
	target, path string
}

// repairScript is the floor of a repair in place. It knows the moment of the kill and every path,
// is connected to the driver already, takes one step at a time, and guards and checks nothing.
type repairScript struct {
	t       rig.T
	host    string // the folder in /proc of a process that has the host's mounts
	plugin  csi.NodeClient
	handle  string
	staging string // empty if the volume is not staged
}

func (s repairScript) repair(containers ...container) {
	ctx := context.Background()
	if s.staging != "" {
		_, err := s.plugin.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: s.handle, StagingTargetPath: s.staging})
		rig.Check(s.t, err)
		_, err = s.plugin.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{VolumeId: s.handle, StagingTargetPath: s.staging})
		rig.Check(s.t, err)
	}
	for _, c := range containers {
		rig.Check(s.t, rig.InMountsOf(s.host, func() error { return unix.Unmount(c.target, unix.MNT_DETACH) }))
		_, err := s.plugin.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{VolumeId: s.handle, StagingTargetPath: s.staging, TargetPath: c.target})
		rig.Check(s.t, err)
		s.swap(c)
	}
}

// swap mounts a copy of the host's mount beneath the container's, and detaches the container's.
func (s repairScript) swap(c container) {
	const beneath = 0x200
	var clone int
	rig.Check(s.t, rig.InMountsOf(s.host, func() (err error) {
		clone, err = unix.OpenTree(unix.AT_FDCWD, c.target, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		return err
	}))
	defer unix.Close(clone)
	rig.Check(s.t, unix.MountSetattr(clone, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: unix.MS_PRIVATE}))
	rig.Check(s.t, rig.InMountsOf(c.proc, func() error {
		if err := unix.MoveMount(clone, "", unix.AT_FDCWD, c.path, unix.MOVE_MOUNT_F_EMPTY_PATH|beneath); err != nil {
			return err
		}
		return unix.Unmount(c.path, unix.MNT_DETACH)
	}))
}
