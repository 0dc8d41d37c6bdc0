// Package fault holds the plain values that the kernel side of the agent hands
// to its cluster side. Published values are never changed.
package fault

import (
	"fmt"
	"time"
)

// Device is a device number as the kernel and fusectl write it. It names a
// connection only for a while: numbers are reused at once.
type Device uint32

// NewDevice joins a major and a minor number.
func NewDevice(major, minor uint32) Device { return Device(major<<20 | minor) }

func (d Device) String() string { return fmt.Sprintf("%d:%d", d>>20, d&(1<<20-1)) }

// State is what is known of a connection's daemon.
type State string

// The states of a connection. Only Dead ever gets a pod deleted.
const (
	Unprobed State = ""        // the first probe is under way
	Healthy  State = "healthy" // the daemon answered
	Dead     State = "dead"    // the probe failed, and the kernel has ended the connection
	Failing  State = "failing" // the probe failed, but the connection is up
	Hung     State = "hung"    // no answer within the deadline
	Unknown  State = "unknown" // it could not be probed
)

// States lists the states that are shown to users.
var States = []State{Healthy, Dead, Failing, Hung, Unknown}

// Trigger is what made the agent look.
type Trigger string

// The triggers. The scan always runs.
const (
	EBPF     Trigger = "ebpf"
	Fanotify Trigger = "fanotify"
	Scan     Trigger = "scan"
)

// PodUID is a pod's UID or, for a static pod, the hash that kubelet uses instead.
type PodUID string

// Volume identifies a volume to its driver. It is zero if kubelet's record is unreadable.
type Volume struct {
	Driver string
	Handle string
}

// UseKind is how a mount reaches a pod.
type UseKind string

// The kinds of use.
const (
	CSI      UseKind = "csi"
	SubPath  UseKind = "subPath"
	Flex     UseKind = "flexVolume"
	HostPath UseKind = "hostPath" // a new pod would get the same mount again
)

// Use is a mount that kubelet made for a pod.
type Use struct {
	Pod    PodUID
	Kind   UseKind
	Name   string // the PersistentVolume's name, or the pod's own name for an inline volume
	Volume Volume
	Path   string
}

// Sighting is a mount of a dead connection in a container's own mount table.
// Only the pod's spec can tell whether it is one of the pod's volumes.
type Sighting struct {
	Pod    PodUID
	Path   string // inside the container
	Covers bool   // it is on top of another mount at that path
}

// Connection is one FUSE connection and all that hangs on it.
type Connection struct {
	ID     uint64 // unlike Device, never reused within a process
	Device Device
	Type   string
	State  State
	Detail string // why it is not healthy
	Cause  Cause

	Trigger Trigger
	Began   time.Time // the earliest that the state can have begun
	Noticed time.Time

	Paths     []string
	Uses      []Use
	Staged    []Volume // volumes whose staging mount is on this connection
	Sightings []Sighting
	// EverUsed is set if kubelet has had it mounted for a pod, now or earlier.
	EverUsed bool
}

// Serving reports whether kubelet has mounted the connection for anything.
func (c *Connection) Serving() bool { return len(c.Uses)+len(c.Staged) > 0 }

// Driver returns the driver of the connection's volumes, if that is known.
func (c *Connection) Driver() string {
	for _, use := range c.Uses {
		if use.Volume.Driver != "" {
			return use.Volume.Driver
		}
	}
	if len(c.Staged) > 0 {
		return c.Staged[0].Driver
	}
	return ""
}

// Staging is a volume that kubelet believes staged, but whose staging mount is
// dead or gone. New pods would inherit the fault until kubelet unstages it.
type Staging struct {
	Volume     Volume
	StagedAt   time.Time   // tells one staging of a volume from the next
	Connection *Connection // the dead connection that it was on
	Bare       bool        // nothing is mounted there: new pods would write to the node's disk
	DriverUp   bool
}

// Snapshot is all that the agent knows of the node's FUSE mounts at one moment.
type Snapshot struct {
	Connections []*Connection
	Stagings    []Staging
	// Plain lists FUSE volumes in whose place a pod has a plain directory.
	Plain []Use
	// Surveyed is a time before the mount tables behind this snapshot were read.
	Surveyed time.Time
	// SeesContainers is false without hostPID: there are then no sightings.
	SeesContainers bool
}
