package mounts

import (
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Attachment is how a mount is attached: what another must have in order to take its place.
type Attachment struct {
	Mount
	ID int
	// Restrictions are the mount's own, as MOUNT_ATTR flags.
	Restrictions uint64
	// Follows is set if it receives mounts from a master.
	Follows bool
	// ParentGroup is the peer group to which mounting or unmounting here propagates, or zero.
	ParentGroup int
	// Inside has the mount points that lie in this mount.
	Inside []string
}

var restrictions = map[string]uint64{
	"ro": unix.MOUNT_ATTR_RDONLY, "nosuid": unix.MOUNT_ATTR_NOSUID, "nodev": unix.MOUNT_ATTR_NODEV,
	"noexec": unix.MOUNT_ATTR_NOEXEC, "nosymfollow": unix.MOUNT_ATTR_NOSYMFOLLOW,
}

// Stack returns the mounts at a path, the topmost first.
func (t *Table) Stack(path string) (stack []Attachment) {
	info, entry := t.resolve(path)
	// The bound is for a cycle of IDs, as in resolve.
	for ; info != nil && info.Mountpoint == path && len(stack) < len(t.infos); info = t.byID[info.Parent] {
		stack = append(stack, t.attachment(info, entry))
	}
	return stack
}

func (t *Table) attachment(info *mountinfo.Info, entry string) Attachment {
	a := Attachment{Mount: t.describe(info, entry), ID: info.ID, Follows: group(info, "master:") != 0}
	for option := range strings.SplitSeq(info.Options, ",") {
		a.Restrictions |= restrictions[option]
	}
	if parent := t.byID[info.Parent]; parent != nil {
		a.ParentGroup = group(parent, "shared:")
	}
	for _, other := range t.infos {
		if other.Parent == info.ID && other.Mountpoint != info.Mountpoint {
			a.Inside = append(a.Inside, other.Mountpoint)
		}
	}
	return a
}

// Receives reports whether a mount of this table gets what is mounted in a peer group.
func (t *Table) Receives(peerGroup int) bool {
	return peerGroup != 0 && slices.ContainsFunc(t.infos, func(info *mountinfo.Info) bool {
		return group(info, "shared:") == peerGroup || group(info, "master:") == peerGroup
	})
}

// Origin is Source by the name that the folder last had. The kernel marks
// the name as deleted once a look-up of it has failed, as all do on a dead connection.
func (m Mount) Origin() Folder { return Folder{m.Device, strings.TrimSuffix(m.Root, "//deleted")} }

// PathsOf lists where a folder is mounted, covered or not.
func (t *Table) PathsOf(folder Folder) (paths []string) {
	for _, info := range t.infos {
		if (Mount{Device: deviceOf(info), Root: info.Root}).Origin() == folder {
			paths = append(paths, info.Mountpoint)
		}
	}
	return paths
}
