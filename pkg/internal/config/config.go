// Package config reads the optional configuration file, and follows changes to it.
package config

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Method is how pods are removed.
type Method string

// The methods. Evict honours disruption budgets.
const (
	Delete Method = "delete"
	Evict  Method = "evict"
)

// Config is one version of the configuration. It is never changed once loaded.
type Config struct {
	DryRun          bool
	Method          Method
	MaxGracePeriod  time.Duration // zero for no cap
	Restage         bool
	ClearDeadMounts bool
	SpareLocalData  bool
	Drivers         Filter
	Namespaces      Filter
	PodSelector     labels.Selector
	OwnerKinds      []schema.GroupKind
	DriverSettings  map[string]Driver
}

// Filter passes the names in Include, or all if that is empty, except those in Exclude.
type Filter struct{ Include, Exclude []string }

// Passes reports whether a name is to be acted on.
func (f Filter) Passes(name string) bool {
	return (len(f.Include) == 0 || slices.Contains(f.Include, name)) && !slices.Contains(f.Exclude, name)
}

// Driver is how one driver's volumes are healed.
type Driver struct {
	Wait time.Duration // for the driver's own repair
	// Remembers is built in: until an unstage succeeds, the driver answers a stage with OK and mounts nothing.
	Remembers bool
	NoHold    bool // the driver restores a dead staging mount for new pods
}

// JobKind is the one owner kind that must also tolerate disruptions.
var JobKind = schema.GroupKind{Group: "batch", Kind: "Job"}

// Default returns the configuration of an empty file.
func Default() *Config {
	return &Config{
		Method:          Delete,
		Restage:         true,
		ClearDeadMounts: true,
		PodSelector:     labels.Everything(),
		OwnerKinds: []schema.GroupKind{
			{Group: "apps", Kind: "ReplicaSet"}, {Kind: "ReplicationController"},
			{Group: "apps", Kind: "StatefulSet"}, {Group: "apps", Kind: "DaemonSet"}, JobKind,
		},
		// docs/drivers.md gives the reason for each.
		DriverSettings: map[string]Driver{
			"csi.juicefs.com":      {Wait: 30 * time.Second},
			"fuse.csi.fluid.io":    {Wait: 15 * time.Second},
			"seaweedfs-csi-driver": {Wait: 45 * time.Second, Remembers: true},
			"cvmfs.csi.cern.ch":    {Wait: 45 * time.Second},
			"cephfs.csi.ceph.com":  {NoHold: true},
		},
	}
}
