package fault

import (
	"errors"
	"fmt"
)

// Reattach asks for a pod's dead mounts to be swapped for live ones: in its containers, and kubelet's binds on the host.
type Reattach struct {
	Pod   PodUID
	Swaps []Swap
	// Propagating comes from the pod's spec. A dead mount no longer shows its propagation once the host's has gone.
	Propagating []Propagating
}

// Swap is a dead connection, and the path on the host at which a live one serves the same volume.
type Swap struct {
	Dead Device
	Live string
	// Within is a path on the host to which the swap is confined, if that is less than all of Live.
	Within string
}

// Propagating is a container's mount that follows the host's.
type Propagating struct {
	Container string // the runtime's ID, which is a part of its cgroup's name
	Path      string
	ToHost    bool
}

// Holder is a process that a swap cannot help.
type Holder struct {
	PID  int // on the node
	Name string
	How  Holding
}

// Holding is the way in which a process keeps a mount.
type Holding string

// The holdings.
const (
	OpenFile         Holding = "an open file"
	WorkingDirectory Holding = "its working directory"
	RootDirectory    Holding = "its root directory"
	Mapping          Holding = "a mapped file"
	UserNamespace    Holding = "a mount in a user namespace"
)

func (h Holder) String() string {
	return fmt.Sprintf("process %q (PID %d on the node) has %s there", h.Name, h.PID, h.How)
}

// Remount asks a driver to mount a volume again, at kubelet's paths.
type Remount struct {
	Volume   Volume
	Endpoint string
	// Stage is set if the staging mount is broken, and publishing would not restore it.
	Stage *Request
	// AwaitedBy names a pod that kubelet may publish from the staging directory at any moment, taint or not.
	AwaitedBy string
	// Targets cannot be unpublished while the remount lasts, so kubelet cannot unstage the volume either.
	Targets []Target
}

// Target is a pod's mount of a volume. It is published again if it has a request.
type Target struct {
	Pod     PodUID
	Name    string
	Publish *Request
}

// Request is what kubelet takes from the API server for a call to stage or publish.
type Request struct {
	Inline       bool
	AccessMode   AccessMode
	FSType       string
	MountOptions []string
	MountGroup   string
	ReadOnly     bool
	Attributes   map[string]string
	Attachment   map[string]string
	Secrets      map[string]string
	// Confidential is set if the driver gets a Secret for the volume, in this call or another.
	Confidential bool
}

// AccessMode is a PersistentVolume's.
type AccessMode string

// The access modes.
const (
	ReadWriteOnce    AccessMode = "ReadWriteOnce"
	ReadWriteOncePod AccessMode = "ReadWriteOncePod"
	ReadWriteMany    AccessMode = "ReadWriteMany"
	ReadOnlyMany     AccessMode = "ReadOnlyMany"
)

// Remounted says what came of each target that was tried: why it has no live mount, or nothing if it has one.
type Remounted map[PodUID]string

// ErrTryAgain marks a failure that says nothing about the next attempt, as when a plugin is restarting.
var ErrTryAgain = errors.New("this may pass")

// ErrUnanswered marks a remount that has ended without knowing what has become of a call.
var ErrUnanswered = errors.New("the driver may still carry out the last call")
