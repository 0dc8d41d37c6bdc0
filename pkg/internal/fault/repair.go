package fault

import (
	"errors"
	"fmt"
	"slices"
)

// Repair is one job's mount work: a remount, if one is needed, and then the swaps.
type Repair struct {
	Remount *Remount
	// Republished has the targets that kubelet has just published again, in place of a remount.
	Republished []Target
	Reattaches  []Reattach
}

// Repaired says what came of each step.
type Repaired struct {
	Remounted, Reattached Results
	// SetAside has the directories that had files.
	SetAside []MountChange
}

// Results says what came of one step for each pod. A pod for which it was not tried has no entry.
type Results map[PodUID]Failure

// Worked reports whether the step was tried for a pod, and did not fail.
func (r Results) Worked(pod PodUID) bool {
	failure, tried := r[pod]
	return tried && failure.Text == ""
}

// Failure is an error that can pass through a pipe. It is zero for a success.
type Failure struct {
	Text     string
	TryAgain bool
	// NeedsNewPod is set if restarting a container would not help either.
	NeedsNewPod bool
	// Ungranted is set if the agent may not read a Secret.
	Ungranted Secret
}

// Secret names one that a driver mounts with.
type Secret struct{ Namespace, Name string }

// SecretDenied is the error of a remount for which the agent may not read a Secret.
type SecretDenied struct{ Secret }

func (e SecretDenied) Error() string {
	return fmt.Sprintf("the agent may not read the volume's Secret %.253q in namespace %.63q, which the chart's repairSecrets would grant", e.Name, e.Namespace)
}

// FailureOf returns the failure for an error, which may be nil.
func FailureOf(err error) Failure {
	if err == nil {
		return Failure{}
	}
	denied, _ := errors.AsType[SecretDenied](err)
	return Failure{Text: err.Error(), TryAgain: errors.Is(err, ErrTryAgain), NeedsNewPod: errors.Is(err, ErrNeedsNewPod), Ungranted: denied.Secret}
}

// Reattach asks for a pod's dead mounts to be swapped for live ones: in its containers, and kubelet's binds on the host.
type Reattach struct {
	Pod   PodUID
	Swaps []Swap
	// Propagating comes from the pod's spec. A dead mount no longer shows its propagation once the host's has gone.
	Propagating []Propagating
	Containers  []Container
}

// Container is what a pod's spec and status say of one.
type Container struct {
	Name       string
	ID         string // the runtime's, which is a part of its cgroup's name; empty before its start
	MountPaths []string
	Running    bool
	// Restarts is set if kubelet starts it again, however it ends.
	Restarts bool
}

// Stop asks for a signal to some of a pod's containers.
type Stop struct {
	Pod        PodUID
	Containers []Container
	// A container gets SIGTERM if it has one of these mounts, or a process of its keeps one.
	Lost []Fault
	// Force sends SIGKILL in place of that, and to each container.
	Force bool
}

// Swap is a dead connection, and where on the host a live one serves the same volume.
type Swap struct {
	Dead Device // zero for a seal
	// Live is empty for the pod's target of the CSI volume Name, which a remount is yet to mount.
	Live, Name string
	// Within is a path on the host to which the swap is confined, if that is less than all of Live.
	Within string
}

// Propagating is a container's mount that follows the host's.
type Propagating struct {
	Container string // the runtime's ID, which is a part of its cgroup's name
	Path      string
	ToHost    bool
}

// Remount asks a driver to mount a volume again, at kubelet's paths.
type Remount struct {
	Volume   Volume
	Endpoint string
	// Stage is set if the staging mount is broken, and publishing would not restore it.
	Stage *Request
	// Targets cannot be unpublished while the remount lasts, so kubelet cannot unstage the volume either.
	Targets []Target
}

// IsByKubelet reports whether it is kubelet that is to publish the volume again.
func (r Remount) IsByKubelet() bool {
	return slices.ContainsFunc(r.Targets, func(t Target) bool { return t.Republish })
}

// Target is a pod's mount of a volume. It is published again if it has a request.
type Target struct {
	Pod     PodUID
	Name    string
	Publish *Request
	// Republish has it left bare instead, for kubelet's next call.
	Republish bool
	// Followed is set if a container of the pod has asked for the host's new mounts.
	Followed bool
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

// ErrTryAgain marks a failure that says nothing about the next attempt, as when a plugin is restarting.
var ErrTryAgain = errors.New("this may pass")

// MayPass is ErrTryAgain for an error whose text says enough.
func MayPass(err error) error { return passing{err} }

type passing struct{ error }

func (p passing) Unwrap() []error { return []error{p.error, ErrTryAgain} }

// ErrNeedsNewPod marks a swap that is refused because the pod could not use the new mount.
var ErrNeedsNewPod = errors.New("kubelet applies an fsGroup only for a new pod")
