package fault

import (
	"maps"
	"path"
	"slices"
	"time"
)

// VolumeID is a volume's driver, a slash, and the name of its staging folder. Unlike the handle, it shows in the staging path.
type VolumeID string

// ID is empty for a volume that is not known to be a CSI driver's.
func (v Volume) ID() VolumeID {
	if v.Handle == "" {
		return ""
	}
	return VolumeID(v.Driver + "/" + v.FolderName())
}

// FlexID is for a flexVolume, which has no handle, and so is known only by its pod.
func (u Use) FlexID() VolumeID { return Volume{u.Volume.Driver, string(u.Pod) + "/" + u.Name}.ID() }

// Driver returns the volume's. That of a flexVolume has a slash in its name.
func (id VolumeID) Driver() string { return path.Dir(string(id)) }

// KnownVolume is one that has been FUSE on this node. Its JSON form is in the journal.
type KnownVolume struct {
	ID VolumeID `json:"id"`
	// Staged is set if its staging path is meant to have the mount. Other drivers keep files of their own there.
	Staged bool `json:"staged,omitempty"`
}

// Filter passes the names in Include, or all if that is empty, except those in Exclude.
type Filter struct{ Include, Exclude []string }

// Passes reports whether a name is to be acted on.
func (f Filter) Passes(name string) bool {
	return (len(f.Include) == 0 || slices.Contains(f.Include, name)) && !slices.Contains(f.Exclude, name)
}

// Orders are the settings that the guard goes by.
type Orders struct {
	Off      bool
	Drivers  Filter
	Excluded map[PodUID]bool
	// Bared has the volumes that a job has worked on. They are guarded whatever the rest says.
	Bared map[VolumeID]bool
	// FUSE has volumes whose mounts the guard may never have seen, since only a container still has one.
	FUSE map[VolumeID]bool
}

// Guards reports whether the orders cover a pod's volume.
func (o Orders) Guards(pod PodUID, volume VolumeID) bool {
	return o.Bared[volume] || !o.Off && !o.Excluded[pod] && o.Drivers.Passes(volume.Driver())
}

// Equal reports whether two sets of orders say the same.
func (o Orders) Equal(other Orders) bool {
	sameDrivers := slices.Equal(o.Drivers.Include, other.Drivers.Include) && slices.Equal(o.Drivers.Exclude, other.Drivers.Exclude)
	return o.Off == other.Off && sameDrivers && maps.Equal(o.Excluded, other.Excluded) && maps.Equal(o.Bared, other.Bared) && maps.Equal(o.FUSE, other.FUSE)
}

// Guarded is what the guard has in hand.
type Guarded struct {
	Seals []Seal
	// BareBinds are the plugged targets that their driver had published from the bare staging directory.
	BareBinds []Use
}

// Seal is a target whose own directory is immutable.
type Seal struct {
	Use
	Since time.Time
	// Bound is set while a container has the directory, and the target has a mount again. Its change has the containers surveyed.
	Bound bool
	Kept  Kept
}

// Kept says that a process has a file, a mapping or its working directory on a mount that its container no longer has.
type Kept struct {
	By    string // names the process; empty if there is none
	Since time.Time
}

// Now returns what holds after another search, which has found a process or none.
func (k Kept) Now(by string) Kept {
	switch {
	case by == "":
		return Kept{}
	case k.By == "":
		return Kept{by, time.Now()}
	default:
		return Kept{by, k.Since}
	}
}

// MountAction is a change to the host's mounts, or to the directories beneath them.
type MountAction string

// The mount actions.
const (
	// Clear detaches a dead mount, or a plug.
	Clear MountAction = "clear"
	// PlugTarget puts a dead mount on a bare target, so that the pod's containers fail to start.
	PlugTarget MountAction = "plug-target"
	// PlugStaging does so on a bare staging directory, for the pods that come while nothing guards their targets.
	PlugStaging MountAction = "plug-staging"
	// Fill puts an empty, read-only file system on a stopped pod's target, for the driver to unmount.
	Fill MountAction = "fill"
	// Unblock swaps a dead host mount for an empty file system with no room, so that its daemon's container can start.
	Unblock MountAction = "unblock"
	// SetAside moves a bare directory that has files out of kubelet's way.
	SetAside MountAction = "set-aside"
)

// MountChange is one mount action at one path.
type MountChange struct {
	Action  MountAction
	Path    string
	Device  Device    // for Clear and Unblock: what must be mounted there
	Staging StagingID // for PlugStaging: the staging that the path must still belong to, or zero for any
	To      string    // for SetAside: where the directory has gone
}

// LeftBehind is what stays on a node when its agent has gone.
type LeftBehind struct {
	// Plugs and Seals have a Path, and a Pod unless that is a staging path.
	Plugs, Seals []Use
	SetAside     []string
}
