// Package fault holds the plain values that the kernel side of the agent hands
// to its cluster side. Published values are never changed.
package fault

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Device is a device number as the kernel and fusectl write it. It names a
// connection only for a while: numbers are reused at once.
type Device uint32

// NewDevice joins a major and a minor number.
func NewDevice(major, minor uint32) Device { return Device(major<<20 | minor) }

// Numbers returns the major and the minor number.
func (d Device) Numbers() (major, minor uint32) { return uint32(d >> 20), uint32(d & (1<<20 - 1)) }

func (d Device) String() string {
	major, minor := d.Numbers()
	return fmt.Sprintf("%d:%d", major, minor)
}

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
	// Missing is the state of a pod's volume that has a plain directory in place of a connection.
	Missing State = "missing"
	// Abandoned is the state of a pod's volume that is an autofs root with no automounter.
	Abandoned State = "abandoned"
)

// Lost reports whether a mount in this state never works again.
func (s State) Lost() bool { return s == Dead || s == Missing || s == Abandoned }

// States lists the states of connections that are shown to users.
var States = []State{Healthy, Dead, Failing, Hung, Unknown}

// UnsteadyTime is how long a daemon counts as unsteady after it has come back.
const UnsteadyTime = 2 * time.Minute

// Trigger is what made the agent look.
type Trigger string

// The triggers. The scan always runs.
const (
	EBPF     Trigger = "ebpf"
	Fanotify Trigger = "fanotify"
	Scan     Trigger = "scan"
)

// Within reports whether a clean, absolute path is a folder or lies below it.
func Within(path, folder string) bool {
	rest, found := strings.CutPrefix(path, folder)
	return found && folder != "" && (rest == "" || rest[0] == '/' || folder == "/")
}

// PodUID is a pod's UID or, for a static pod, the hash that kubelet uses instead.
type PodUID string

// Volume identifies a volume to its driver. It is zero if kubelet's record is unreadable.
type Volume struct {
	Driver string
	Handle string
}

// FolderName is the name of the volume's staging folder, as kubelet derives it from the handle.
func (v Volume) FolderName() string {
	sum := sha256.Sum256([]byte(v.Handle))
	return hex.EncodeToString(sum[:])
}

// UseKind is how a mount reaches a pod.
type UseKind string

// The kinds of use.
const (
	CSI      UseKind = "csi"
	SubPath  UseKind = "subPath"
	Flex     UseKind = "flexVolume"
	HostPath UseKind = "hostPath" // or a local volume: a new pod gets whatever the host has at the path
)

// Use is a mount that kubelet made for a pod.
type Use struct {
	Pod    PodUID
	Kind   UseKind
	Name   string // the PersistentVolume's name, or the pod's own name for an inline volume
	Volume Volume
	Path   string
	// Nested is set if it is a mount inside the volume, and not the volume's own.
	Nested bool
}

// IsTargetOf reports whether this is a volume's own mount: neither a subPath's bind nor a mount inside the volume.
func (u Use) IsTargetOf(volume string) bool {
	return u.Name == volume && u.Kind != SubPath && !u.Nested
}

// Condition is what is known of one connection's health.
type Condition struct {
	ID     uint64 // unlike Device, never reused within a process
	Device Device
	State  State
	Detail string // why it is not healthy; for Missing, why the plain directory may be meant
	Cause  Cause
	Daemon *Daemon // nil if it has not been found

	Trigger Trigger
	Began   time.Time // the earliest that the state can have begun
	Noticed time.Time
	// Recovered is when the daemon last came back from being hung, failing or unknown.
	Recovered time.Time
	// Mended is when a driver last mounted a live connection where this dead one was.
	Mended time.Time

	// Plug is set for an agent's plug or seal, which stands in for a mount that was gone. That is no death.
	Plug bool
	// Origin is where the host has a dead connection mounted outside the pods'
	// folders, if anywhere. A driver may bind that mount into new pods.
	Origin string
}

// Unsteady reports whether a daemon does not answer properly, or has not until lately.
func (c Condition) Unsteady(now time.Time) bool {
	return c.State == Hung || c.State == Failing || c.State == Unknown || c.State == Healthy && now.Sub(c.Recovered) < UnsteadyTime
}

// Connection is one FUSE connection and what kubelet has mounted of it.
type Connection struct {
	Condition
	Type   string
	Paths  []string
	Uses   []Use
	Staged []Volume // volumes whose staging mount is on this connection

	// HostMounts are its mount points on the host, other than kubelet's own.
	HostMounts []string
	// Holders are the pods whose containers have it. They are looked for, at HoldersRead, only
	// if it is hung or is no driver's. HostUsers leaves out those that merely have a folder above it.
	Holders, HostUsers []PodUID
	HoldersRead        time.Time
}

// Serving reports whether kubelet has mounted the connection for anything, or a pod has it from the host.
func (c *Connection) Serving() bool { return len(c.Uses)+len(c.Staged)+len(c.HostUsers) > 0 }

// ServesOnlyHostPaths reports whether no driver has mounted the connection for a pod.
func (c *Connection) ServesOnlyHostPaths() bool {
	return len(c.Staged) == 0 && !slices.ContainsFunc(c.Uses, func(use Use) bool { return use.Kind != HostPath })
}

// ServesSeveralPods reports whether kubelet has mounted the connection for more than one pod.
func (c *Connection) ServesSeveralPods() bool {
	return slices.ContainsFunc(c.Uses, func(use Use) bool { return use.Pod != c.Uses[0].Pod })
}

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
