package fault

import "time"

// Snapshot is all that the agent knows of the node's FUSE mounts at one moment.
type Snapshot struct {
	Connections []*Connection
	Faults      []Fault
	// Stagings has a staged volume from when it breaks until kubelet unstages it or it is live again.
	Stagings map[Volume]Staging
	// StagingsPending is set for the moment in which a connection has ended, and Stagings may yet get a volume of it.
	StagingsPending bool
	Leftovers       []Leftover
	// Drivers has every CSI driver that has been seen to serve FUSE.
	Drivers    map[string]Driver
	Containers Containers
	// Surveyed is a time before the mount tables behind this snapshot were read.
	Surveyed time.Time
	// SeesContainers is false without hostPID. Containers is then empty, and no mount can be changed.
	SeesContainers bool
}

// Supply is what a new pod on this node would get for a volume.
type Supply string

// The supplies.
const (
	SupplyUnknown Supply = ""      // not known yet, so nothing may be done
	Fresh         Supply = "fresh" // a working mount, as far as can be seen
	DeadShared    Supply = "dead"  // the dead staging mount
	Bare          Supply = "bare"  // the staging directory with nothing mounted, on the node's disk
)

// Broken reports whether a new pod is known to get no working mount.
func (s Supply) Broken() bool { return s == DeadShared || s == Bare }

// Where says in which mount table a fault was found.
type Where string

// The places of a fault.
const (
	OnHost      Where = "host"      // at kubelet's path for the pod
	InContainer Where = "container" // in the container's own table
	AtStaging   Where = "staging"   // the pod has no broken mount itself, but wants a volume whose staging is broken
)

// Fault is a pod's use of a mount that does not work. Of a dead mount in a
// container, only Pod and Path are known here: the pod's spec names the volume.
type Fault struct {
	Use
	Condition
	Where  Where
	Supply Supply
	// KubeletMade is set if kubelet has had the connection mounted for a pod, now or earlier.
	KubeletMade bool
	// Covers is set if the mount is on top of another at the same path.
	Covers bool
}

// Staging is a volume that kubelet has staged, but whose staging mount is dead
// or gone. New pods would inherit the fault until kubelet unstages the volume.
type Staging struct {
	Serial uint64 // tells one breakage of a volume from the next
	Volume Volume
	Path   string
	Supply Supply
	// Condition is that of the dead connection that is, or last was, mounted at Path.
	Condition Condition
	// Pods have the volume mounted, or kubelet's record of it in their folder.
	Pods   []PodUID
	Vacant time.Time // since when Pods has been empty

	// kubelet reads the volume's record each time that it tries to unstage it.
	Watched time.Time // since when those reads are noticed; zero if they cannot be
	Tried   time.Time // the last such read; zero if there has been none
}

// LeftoverKind is what is at a path in a pod's folder.
type LeftoverKind string

// The kinds of leftover.
const (
	DeadMount   LeftoverKind = "dead mount"
	EmptyTarget LeftoverKind = "empty target" // a FUSE volume that kubelet has a record of, with nothing mounted
	TargetPlug  LeftoverKind = "plug"         // an empty file system that an agent has put on an empty target
)

// Leftover is something in a pod's folder that can keep kubelet from ending the pod.
type Leftover struct {
	Kind   LeftoverKind
	Pod    PodUID
	Path   string
	Device Device // of the mount, if there is one
	Volume Volume // zero for a mount that kubelet did not make
}

// Containers is one reading of the running containers. They are read only while something is broken.
type Containers struct {
	Read    time.Time
	Running map[PodUID]bool
	// Supplies has the CSI volumes of each pod that has a fault in a container.
	Supplies map[Volume]Supply
}

// DriverState says whether kubelet could call a driver now.
type DriverState string

// The states of a driver.
const (
	DriverUnseen DriverState = "" // no socket of the driver's is known
	DriverUp     DriverState = "up"
	DriverDown   DriverState = "down"
)

// Driver is the state of a CSI driver's node plugin. It is kept current only while one of its volumes is broken.
type Driver struct {
	State    DriverState
	Started  time.Time // when its socket was made
	Answered time.Time // when the last call that it answered was sent
}

// MountAction is a change to the host's mounts.
type MountAction string

// The mount actions.
const (
	// Clear detaches a dead mount, or a plug on a pod's target.
	Clear MountAction = "clear"
	// PlugStaging puts a dead mount on a bare staging directory, so that a new pod fails to start.
	PlugStaging MountAction = "plug-staging"
	// PlugTarget puts an empty, read-only file system on a stopped pod's target, for the
	// driver to unmount. A dead mount would not do for a driver that looks at the target first.
	PlugTarget MountAction = "plug-target"
)

// MountChange is one mount action at one path.
type MountChange struct {
	Action MountAction
	Path   string
	Device Device // for Clear: what must be mounted there
}
