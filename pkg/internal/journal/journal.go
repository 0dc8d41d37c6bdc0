// Package journal lets one agent act on a node, and tells its successor what that cannot see for itself.
package journal

import (
	"cmp"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Version is that of the format. Fields may be added without changing it.
const Version = 1

// Journal is the content of the file. Its JSON form is stored on users' nodes.
type Journal struct {
	Version int `json:"version"`
	// Boot tells one start of the node from the next.
	Boot string `json:"boot"`

	// Volumes are those that have been FUSE on this node.
	Volumes []fault.KnownVolume `json:"volumes,omitempty"`
	// Tainted is set from before the agent first writes the taint, until it has seen the taint go.
	Tainted bool    `json:"tainted,omitempty"`
	Rounds  []Round `json:"rounds,omitempty"`
	// History has the last episodes, the oldest first.
	History []Episode `json:"history,omitempty"`

	// The rest is about mounts and processes, and ends with the boot.
	Restages []Restage `json:"restages,omitempty"`
	// Bared has the volumes whose paths a job may have left with nothing mounted.
	Bared     []Volume   `json:"bared,omitempty"`
	Incidents []Incident `json:"incidents,omitempty"`
	// Deaths are the dead connections that have been counted.
	Deaths []fault.Device `json:"deaths,omitempty"`
}

// Volume is a CSI volume.
type Volume struct {
	Driver string `json:"driver"`
	Handle string `json:"handle"`
}

// Round is how often a workload's pods, or else a staged volume's, have been deleted lately.
type Round struct {
	Workload string    `json:"workload,omitempty"`
	Volume   Volume    `json:"volume,omitzero"`
	Count    int       `json:"count"`
	Last     time.Time `json:"last"`
}

// Restage is one that is about to delete pods, or has.
type Restage struct {
	Volume Volume `json:"volume"`
	// Inode and Born are those of the staging folder, and tell the broken staging from the next.
	Inode    uint64    `json:"inode,omitempty"`
	Born     int64     `json:"born,omitempty"`
	Began    time.Time `json:"began"`
	Deadline time.Time `json:"deadline"`
	// Claims are those of the volume's users, which their replacements have too.
	Claims []Claim `json:"claims,omitempty"`
}

// Claim is a PersistentVolumeClaim.
type Claim struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Incident is a pod that is being followed to its outcome.
type Incident struct {
	Pod    Pod       `json:"pod"`
	Mounts []Mount   `json:"mounts,omitempty"`
	Began  time.Time `json:"began,omitzero"`
	// Told has the reasons for which the pod has had an Event.
	Told    []string  `json:"told,omitempty"`
	Outcome string    `json:"outcome,omitempty"`
	Removed time.Time `json:"removed,omitzero"`
	// Repaired is when the agent last mounted or swapped a volume for the pod.
	Repaired time.Time `json:"repaired,omitzero"`
	// Restarted is when it last stopped one of the pod's containers.
	Restarted time.Time `json:"restarted,omitzero"`
}

// Pod is as much of a pod as it takes to know its replacement, and to tell its owner.
type Pod struct {
	Key       fault.PodUID `json:"key"`
	UID       string       `json:"uid"`
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	Owner     Owner        `json:"owner,omitzero"`
}

// Owner is a pod's controller.
type Owner struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
}

// Mount is one that a pod has lost. A process may keep it when no mount table shows it any more.
type Mount struct {
	Kind   fault.UseKind `json:"kind"`
	Name   string        `json:"name"`
	Volume Volume        `json:"volume,omitzero"`
	Path   string        `json:"path,omitempty"`
	// HostPoint is the host's mount point, for a hostPath or local volume.
	HostPoint string       `json:"hostPoint,omitempty"`
	Device    fault.Device `json:"device,omitempty"`
}

// sort gives the lists that come from maps one order, so that the same journal is the same text.
func (j *Journal) sort() {
	byVolume := func(a, b Volume) int { return cmp.Or(cmp.Compare(a.Driver, b.Driver), cmp.Compare(a.Handle, b.Handle)) }
	slices.SortFunc(j.Bared, byVolume)
	slices.SortFunc(j.Rounds, func(a, b Round) int { return cmp.Or(cmp.Compare(a.Workload, b.Workload), byVolume(a.Volume, b.Volume)) })
	slices.SortFunc(j.Restages, func(a, b Restage) int { return byVolume(a.Volume, b.Volume) })
	for _, restage := range j.Restages {
		slices.SortFunc(restage.Claims, func(a, b Claim) int {
			return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
		})
	}
}
