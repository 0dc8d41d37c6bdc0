package detect

import (
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// listed is a connection in fusectl.
type listed struct {
	id     uint64
	device fault.Device
	handle *probe.Handle
	opened time.Time
}

// conn is the record of one connection.
type conn struct {
	listed
	whereabouts
	history

	state              fault.State
	detail             string
	noticed, recovered time.Time
	probing            bool
	release            release
	daemon             *fault.Daemon
	daemonDue          bool

	end *ending // nil until the kernel has said that it ended the connection
}

// whereabouts is where a connection is mounted now.
type whereabouts struct {
	site  *site // nil if it has no mount of interest in the agent's own table
	host  []mounts.Mount
	links []fault.Use
}

// history is where a connection has been mounted.
type history struct {
	kubeletMade, wasStaged bool
	former                 []fault.Use
	lastMounted            time.Time
	// had has the pods whose containers have had the connection, until none of their processes is found to keep it.
	had         map[fault.PodUID]sighting
	lastStaging string
	// wasPlug outlasts a plug's mounts on the host, since a container can keep the connection.
	wasPlug bool
	// hostPoints has each mount point that it has had on the host, with the folder beneath that.
	hostPoints map[string]mounts.Folder
	// unstagedSince has the volumes that a driver was seen to publish from it, with no staging mount.
	unstagedSince map[fault.Volume]time.Time
	// driver is the first that has published it. traced is set once its sources have been looked for.
	driver  string
	traced  bool
	sources []source
}

// origin returns where the host has the connection mounted outside the pods' folders, if anywhere.
func (c *conn) origin() string {
	switch {
	case len(c.host) > 0:
		return c.host[0].Path
	case c.site != nil:
		return c.site.stagingPath
	default:
		return ""
	}
}

type ending struct {
	trigger fault.Trigger
	began   time.Time
	cause   fault.Cause
	// mayBeStaged is set if the connection served a volume whose fault a new pod may inherit.
	mayBeStaged bool
	// These are set with the state Dead: the mount whose probe failed, and the mount table's version just after.
	probedPath   string
	tableVersion uint64
}
