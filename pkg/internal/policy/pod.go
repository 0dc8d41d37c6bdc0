package policy

import (
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// The pod annotation, and its values.
const (
	Annotation       = "fusewatch.io/action"
	AnnotationReport = "report"
	AnnotationDelete = "delete"
	AnnotationRepair = "repair"
)

// Taint is the key of the NoSchedule taint with which a node is held.
const Taint = "fusewatch.io/restaging"

// Pod is as much of a pod as deciding needs. It is never changed once shared.
type Pod struct {
	Namespace, Name string
	UID             string
	ResourceVersion string
	Key             fault.PodUID // its folder's name on the node
	Labels          map[string]string
	Annotation      string
	Protection      string // an autoscaler's annotation that forbids disrupting it
	Owner           Owner
	Arrived         time.Time // when it was first seen on this node
	Leaving         time.Time // when it was first seen to be terminating

	// What the pod's status says.
	Pending   bool
	Started   bool // a container of its, perhaps an init container, has run
	Stalled   bool // a container of its waits for its start, or has failed
	Ready     bool
	Finished  bool
	Readiness Readiness
	OOMKilled []string // the runtime's IDs of its containers that were killed for memory

	// What its spec says.
	Account          string
	Static           bool
	RunsToCompletion bool
	HasRuntimeClass  bool
	MayMount         bool // a container of its could make a FUSE mount
	PassesTaint      bool // its replacement could land during a hold
	Mounter          bool // it is a DaemonSet's pod that makes mounts for the host, as a driver's pods do

	Grace    time.Duration
	Deadline time.Time // when its grace period ends, if it is terminating
	Volumes  []PodVolume
	// EmptyDirs are those on disk, and Ephemeral is a generic ephemeral volume. Both leave out what its annotations give up.
	EmptyDirs []string
	Ephemeral string
	// HasExpendable is set if it has an emptyDir or an ephemeral volume besides.
	HasExpendable bool
	// Containers is empty if Volumes is.
	Containers []fault.Container
}

// Owner is a pod's controller. It is zero for a bare pod.
type Owner struct{ APIVersion, Kind, Name, UID string }

// GroupKind tells a built-in kind from a custom one of the same name.
func (o Owner) GroupKind() schema.GroupKind {
	return schema.FromAPIVersionAndKind(o.APIVersion, o.Kind).GroupKind()
}

// PodVolume is a volume in a pod's spec that could be on FUSE.
type PodVolume struct {
	Claim     string // if set, Source must be looked up
	Ephemeral bool   // the claim goes with the pod, and a replacement gets a new one
	Source    Source
	Mounts    []VolumeMount
	// A bystander is a container that runs beside the others and does not mount the volume, as a sidecar that serves it does.
	HasBystander   bool
	BystanderEnded time.Time // when one last did
}

func (v PodVolume) hidesAMount() bool {
	return slices.ContainsFunc(v.Mounts, func(mount VolumeMount) bool { return mount.Hides != "" })
}

// hasConsumer reports whether a container merely uses the volume. A container whose mounts reach the host runs the daemon, or is a driver.
func (v PodVolume) hasConsumer() bool {
	return slices.ContainsFunc(v.Mounts, func(mount VolumeMount) bool { return mount.Propagation != ToHost })
}

// VolumeMount is where one of a pod's containers has a volume.
type VolumeMount struct {
	Path, SubPath string
	Propagation   Propagation
	DuringInit    bool   // its container ends before the others start
	Running       bool   // its container is
	Hides         string // the path of another of the container's mounts that lies inside this one
	Container     string // the runtime's ID, if the mount has propagation
}

// Propagation is which way mounts pass between a container and the host.
type Propagation int

// The propagations.
const (
	NoPropagation Propagation = iota
	FromHost
	ToHost // and from it
)

// Claim names a PersistentVolumeClaim.
type Claim struct{ Namespace, Name string }

// Source is what stands behind a pod's volume. Its Kind is empty if that cannot be FUSE.
type Source struct {
	Kind     fault.UseKind
	Name     string
	Volume   fault.Volume
	HostPath string // of a hostPath or local volume, or of an emptyDir in which a container makes mounts
}

// Terminating reports whether the pod has been deleted.
func (p *Pod) Terminating() bool { return !p.Deadline.IsZero() }

// Claims lists the pod's claims.
func (p *Pod) Claims() []Claim {
	var claims []Claim
	for _, volume := range p.Volumes {
		if volume.Claim != "" {
			claims = append(claims, Claim{p.Namespace, volume.Claim})
		}
	}
	return claims
}

// Workload is the same for a pod and its replacements. A pod can name any owner, so it includes the namespace, which a pod cannot choose.
func (p *Pod) Workload() string {
	if p.Owner.UID != "" {
		return p.Namespace + "/" + p.Owner.Kind + "/" + p.Owner.Name + "/" + p.Owner.UID
	}
	return p.String()
}

// Controller is the owner as a person knows it. It goes by the label that a Deployment gives its ReplicaSets' pods, and has no UID.
func (p *Pod) Controller() Owner {
	switch hash := p.Labels["pod-template-hash"]; {
	case p.Owner.Kind == "ReplicaSet" && hash != "":
		return Owner{Kind: "Deployment", Name: strings.TrimSuffix(p.Owner.Name, "-"+hash)}
	case p.Owner.Kind == "" || p.Static:
		return Owner{Kind: "Pod", Name: p.Name}
	default:
		return Owner{Kind: p.Owner.Kind, Name: p.Owner.Name}
	}
}

func (p *Pod) String() string { return p.Namespace + "/" + p.Name }
