// Package profile says, as data, how each known CSI driver behaves when a daemon dies.
package profile

import (
	"maps"
	"slices"
	"strings"
	"time"
)

// Reach is which running containers a driver's own repair gets to.
type Reach string

// The reaches.
const (
	All Reach = "all"
	// Propagated is a new mount on top of the dead one, on the host. It arrives through mount propagation, or not at all.
	Propagated Reach = "propagated"
)

// Restores is the worst staging mount from which a driver still gives a new pod a working one.
type Restores string

// What a driver restores.
const (
	RestoresNothing Restores = "nothing"
	RestoresMissing Restores = "missing"
	RestoresDead    Restores = "dead" // and a missing one too
)

// HoldUntil is what must happen before a driver starts a new daemon for a volume.
type HoldUntil string

// The ends of a hold. Whichever it is, a broken staging mount must be unstaged as well.
const (
	Nothing  HoldUntil = "nothing" // the driver mounts nothing at the staging path
	Unstage  HoldUntil = "unstage"
	LastUser HoldUntil = "lastUser" // the node's pods share a mount that the driver keeps for itself
	Detach   HoldUntil = "detach"   // likewise, until the volume has left the Node's status
)

// Profile is how one driver's volumes are healed.
type Profile struct {
	// Wait is for the driver's own repair. It is zero for a driver that makes none.
	Wait      time.Duration
	Reach     Reach
	Restores  Restores
	HoldUntil HoldUntil
	// Forgets is set if its own repair is only for volumes that the running plugin has staged.
	Forgets bool
	// NoHold is a user's order never to taint the node for this driver, whatever the agent sees.
	NoHold bool
	// NoRemount keeps the agent from asking the driver to mount a volume again.
	NoRemount bool
}

// RestoresMissing reports whether a new pod is safe from an empty staging directory.
func (p Profile) RestoresMissing() bool {
	return p.Restores == RestoresMissing || p.Restores == RestoresDead
}

// KeepsMount reports whether the driver hands a mount of its own to each new pod, dead or not.
func (p Profile) KeepsMount() bool { return p.HoldUntil == LastUser || p.HoldUntil == Detach }

// Unknown is the safe side.
var Unknown = Profile{Reach: All, Restores: RestoresNothing, HoldUntil: Unstage}

// builtIn has the known drivers.
var builtIn = Table{
	// geesefs's systemd unit unmounts the dead mount, and publishing mounts again. s3fs's dead mount stays, though unstaging says OK.
	"ru.yandex.s3.csi": {Reach: All, Restores: RestoresMissing, HoldUntil: Unstage},
	// Every 30 s it restages, and remounts inside containers. It forgets its volumes when its node pod restarts.
	"seaweedfs-csi-driver": {Wait: 45 * time.Second, Reach: All, Restores: RestoresNothing, HoldUntil: Unstage, Forgets: true},
	// It keeps /dev/fuse open across a daemon's end. If that is lost too, it binds on top once.
	"csi.juicefs.com": {Wait: 30 * time.Second, Reach: Propagated, Restores: RestoresNothing, HoldUntil: Nothing},
	// It advertises staging and mounts nothing there. With FuseRecovery it binds on top every 5 s.
	"fuse.csi.fluid.io": {Wait: 15 * time.Second, Reach: Propagated, Restores: RestoresNothing, HoldUntil: Nothing},
	// Every 30 s it unmounts, so that autofs mounts again. Until then a new pod gets the dead mount.
	"cvmfs.csi.cern.ch": {Wait: 45 * time.Second, Reach: All, Restores: RestoresDead, HoldUntil: Unstage},
	// Publishing restores ceph-fuse's staging mount.
	"cephfs.csi.ceph.com": {Reach: All, Restores: RestoresDead, HoldUntil: Unstage},
	// It binds the staging path unchecked. With workload identity it mounts nothing there.
	"blob.csi.azure.com": {Reach: All, Restores: RestoresNothing, HoldUntil: Unstage},
	// A replacement joins the old daemon's pod, even a Failed one, until no user is left.
	"s3.csi.aws.com": {Reach: All, Restores: RestoresDead, HoldUntil: LastUser},
	// The daemon's pod is made at attach.
	"ossplugin.csi.alibabacloud.com": {Reach: All, Restores: RestoresDead, HoldUntil: Detach},
	// With a shared mount, likewise. Otherwise the daemon is a sidecar.
	"gcsfuse.csi.storage.gke.io": {Reach: All, Restores: RestoresNothing, HoldUntil: Detach, NoRemount: true},
	// The plugin is the daemon, and does not stage.
	"rclone.csi.veloxpack.io": {Reach: All, Restores: RestoresNothing, HoldUntil: Nothing},
	// It mounts once, inside its plugin.
	"csi.moosefs.com": {Reach: All, Restores: RestoresNothing, HoldUntil: Nothing},
	// One connection serves all of a node's volumes.
	"csi.quobyte.com": {Reach: All, Restores: RestoresNothing, HoldUntil: Nothing},
}

// tried has the drivers that docs/tested.md lists as run. The other profiles follow from their drivers' source.
var tried = []string{"ru.yandex.s3.csi", "seaweedfs-csi-driver", "csi.moosefs.com", "csi-rclone", "csi.juicefs.com", "rclone.csi.veloxpack.io"}

// Tried reports whether fusewatch's makers have run some version of a driver.
func Tried(driver string) bool { return slices.Contains(tried, driver) }

// Table has profiles by the driver's name.
type Table map[string]Profile

// BuiltIn returns a copy of the known drivers' profiles.
func BuiltIn() Table { return maps.Clone(builtIn) }

// Find returns a driver's profile, or Unknown and false. A built-in name also matches with a prefix,
// as Rook gives Ceph's driver. A user's own does not: two drivers of one vendor can differ by just that.
func (t Table) Find(driver string) (Profile, bool) {
	if p, listed := t[driver]; listed {
		return p, true
	}
	for _, rest, more := strings.Cut(driver, "."); more; _, rest, more = strings.Cut(rest, ".") {
		if _, known := builtIn[rest]; known {
			return t[rest], true
		}
	}
	return Unknown, false
}

// Of is Find without the second result.
func (t Table) Of(driver string) Profile {
	p, _ := t.Find(driver)
	return p
}
