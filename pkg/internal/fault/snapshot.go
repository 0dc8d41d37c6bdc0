package fault

import (
	"path"
	"time"
)

// Snapshot is all that the agent knows of the node's FUSE mounts at one moment.
type Snapshot struct {
	Connections []*Connection
	Faults      []Fault
	// Stagings has each volume whose fault a new pod would inherit.
	Stagings  map[Volume]Staging
	Leftovers []Leftover
	// HostMounts has the state of each FUSE mount on the host that is not kubelet's, by path.
	// One that no pod uses stays Unprobed until it is asked about.
	HostMounts map[string]State
	// BarePoints are the host's mount points that pods have used, and that have nothing mounted now.
	BarePoints []string
	Overlays   []Overlay
	// Drivers has every CSI driver that has been seen to serve FUSE.
	Drivers    map[string]Driver
	Containers Containers
	// Surveyed is a time before the mount tables behind this snapshot were read.
	Surveyed time.Time
	// SeesContainers is false without hostPID. Containers is then empty, and no mount can be changed.
	SeesContainers bool
}

// Questions are what the cluster side wants the kernel side to look at.
type Questions struct {
	// HostMounts are to be probed, though no running pod may have them yet.
	HostMounts map[string]bool
	// Unmounted has the volumes for which a replacement has long been waiting, with the fault that it was to cure.
	Unmounted map[Volume]Condition
	// MayAbort allows the end of a hung connection that only a probe keeps alive.
	MayAbort bool
	// Containers has every survey read the running containers.
	Containers bool
}

// Recollection is what an earlier agent knew, and no mount table shows any more.
type Recollection struct {
	// Stagings were broken, and may have been cleared since.
	Stagings []Staging
	// Mounts have a Use and a Device. A process may keep each.
	Mounts []Fault
}

// Overlay is a dead connection that a driver has repaired by mounting on top of its binds. Those
// are one peer group, so the kernel takes the new mount off all of them when one pod is unpublished.
type Overlay struct {
	Condition
	Uses []Use
}

// Supply is what a new pod on this node would get for a volume.
type Supply string

// The supplies.
const (
	SupplyUnknown Supply = ""            // not known yet, so nothing may be done
	Fresh         Supply = "fresh"       // a working mount, as far as can be seen
	DeadShared    Supply = "dead"        // the dead mount at the staging path, or at the host's path
	Bare          Supply = "bare"        // that path with nothing mounted, on the node's disk
	BrokenLink    Supply = "broken link" // a link to a driver's own mount point, which is dead or bare
	Retained      Supply = "retained"    // a dead mount that the driver keeps until the volume has left the node
)

// Broken reports whether a new pod is known to get no working mount.
func (s Supply) Broken() bool { return s == DeadShared || s == Bare || s == Retained }

// Where says in which mount table a fault was found.
type Where string

// The places of a fault.
const (
	OnHost      Where = "host"      // at kubelet's path for the pod
	InContainer Where = "container" // in the container's own table
	AtStaging   Where = "staging"   // the pod has no broken mount itself, but wants a volume whose staging is broken
	Overlaid    Where = "overlaid"  // beneath a driver's repair, which the pod would lose along with a peer
	InDriver    Where = "driver"    // the pod may be the driver's own, whose container has made the mount from which the targets are bound
)

// Fault is a pod's use of a mount that does not work. Of a mount in a container, Path is the container's.
// If kubelet was never seen to have that mounted for the pod, Kind is empty, and the pod's spec has to name the volume.
type Fault struct {
	Use
	Condition
	Where  Where
	Supply Supply
	// KubeletMade is set if kubelet has had the connection mounted for a pod, now or earlier.
	KubeletMade bool
	Placing     Placing
	Kept        Kept
	// Directory is where on the host a pod's files are, if it has a plain directory. SetAside says that they are safe there.
	Directory string
	SetAside  bool
	// HostPoints are where the host has been seen to have the connection mounted.
	HostPoints []string
	// The plan fills these in for a hostPath or local volume: what that names on the host, and the mount point in it.
	HostPath, HostPoint string
}

// Same reports whether two faults of one pod are of the same volume and connection, wherever each was found.
func (f Fault) Same(other Fault) bool { return f.ID == other.ID && f.Name == other.Name }

// InEmptyDir reports whether the mount is one that a container of the pod makes for the others.
func (f Fault) InEmptyDir() bool { return InEmptyDir(f.Pod, f.HostPath) }

// ListedAs returns the paths by which hostPaths may list a host mount. A pod may have the folder above the mount.
func (f Fault) ListedAs() []string {
	if f.Nested {
		return []string{path.Dir(f.HostPath)}
	}
	return []string{f.HostPath, f.HostPoint}
}

// BlocksDaemon reports whether the mount is on the very path that the pod's own daemon mounts on.
func (f Fault) BlocksDaemon() bool {
	return f.Where == OnHost && f.Kind == HostPath && f.Path == f.HostPoint
}

// Placing is what a mount in a container is mounted on.
type Placing int

// The placings.
const (
	InAnother Placing = iota // a folder of some other mount, such as a volume or /proc
	OnImage                  // a folder of the container's root file system
	OnTop                    // another mount at the same path
)

// StagingID tells one staging of a volume from the next. It is that of the folder, which kubelet removes after
// an unstage that it has completed, or a failed stage. The record will not do: a restarted kubelet writes it again.
type StagingID struct {
	Inode uint64
	Born  int64 // in nanoseconds since 1970; zero if the file system does not say
}

// BeganAfter is false for a staging that seems to begin in the future, as after the clock has been set back.
func (id StagingID) BeganAfter(t time.Time) bool {
	born := time.Unix(0, id.Born)
	return born.After(t) && !born.After(time.Now())
}

// Staging is a volume whose fault new pods would inherit. Either kubelet has staged it and the
// staging mount is dead or gone, or its driver keeps one mount for all of the node's pods.
type Staging struct {
	Serial uint64 // tells one breakage of a volume from the next
	Volume Volume
	ID     StagingID // of the staging that is broken
	Path   string
	Supply Supply
	// DriversOwn is set if the mount is the driver's and no staging mount. Path is then empty unless it is known.
	DriversOwn bool
	// Unrestored is set if the driver's profile is not believed for this volume: a new pod has waited in vain for its mount.
	Unrestored bool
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
	Plug   bool   // the dead mount is the agent's own
}

// Containers is one reading of the running containers. They are read only while something is broken.
type Containers struct {
	Read time.Time
	// Running has the cgroups of each mount namespace of each pod that has a process.
	Running map[PodUID][]string
	// MountPoints has those of each pod that has a fault in a container.
	MountPoints map[PodUID][]string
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
	Endpoint string    // its plugin's socket, if that is known and within the agent's reach
	Pod      PodUID    // in which the plugin was last seen to listen there
}
