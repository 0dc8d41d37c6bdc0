package policy

import (
	"fmt"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// DrillLabel is on what a drill creates. It sets nothing off: it only lets a caller of the agent have the pod's connection ended.
const DrillLabel = "fusewatch.io/drill"

// DrillTarget returns the connection that a drill of a pod would end. The pod may be nil.
func (s Situation) DrillTarget(pod *Pod) (*fault.Connection, error) {
	switch {
	case s.Paused():
		return nil, fmt.Errorf("the agent is in dry run, and so ends no connection")
	case !s.Snapshot.SeesContainers:
		return nil, fmt.Errorf("without hostPID the agent cannot see who else has a connection")
	case pod == nil || pod.Labels[DrillLabel] == "":
		return nil, fmt.Errorf("the node has no such pod with the label %s", DrillLabel)
	}
	if verdict, is := excluded(pod, s.Config); is {
		return nil, fmt.Errorf("the agent would leave the drill's pod alone: %s", verdict)
	}
	for _, conn := range s.Snapshot.Connections {
		isTarget := func(use fault.Use) bool { return use.Pod == pod.Key && use.Kind == fault.CSI }
		switch {
		case conn.State != fault.Healthy || !slices.ContainsFunc(conn.Uses, isTarget):
		case !s.Config.Drivers.Passes(conn.Driver()):
			return nil, fmt.Errorf("the configuration excludes driver %.70q", conn.Driver())
		default:
			return conn, nil
		}
	}
	return nil, fmt.Errorf("the pod has no CSI volume on a FUSE connection that answers")
}

// CheckDrill refuses a drill that could reach any other pod: through its connection, its daemon or its driver, or through a restage of its volume.
func (s Situation) CheckDrill(pod *Pod, conn *fault.Connection, users fault.Users) error {
	volume := conn.Uses[slices.IndexFunc(conn.Uses, func(use fault.Use) bool { return use.Pod == pod.Key })].Volume
	// The daemon's own pod has the mount too, unless it is given that as a volume.
	others := slices.DeleteFunc(slices.Clone(users.Pods), func(key fault.PodUID) bool {
		other := s.Pods.Get(key)
		return other != nil && len(other.Claims()) == 0 && (other.Mounter || conn.Daemon != nil && conn.Daemon.Pod == key)
	})
	for _, other := range s.Snapshot.Connections {
		// A daemon may end when any of its connections does.
		sameDaemon := other.Daemon != nil && conn.Daemon != nil && other.Daemon.PID == conn.Daemon.PID
		for _, use := range other.Uses {
			if other.ID == conn.ID || sameDaemon || use.Volume == volume {
				others = append(others, use.Pod)
			}
		}
	}
	for _, other := range s.Pods.All() {
		if !other.Finished && slices.ContainsFunc(other.Claims(), func(claim Claim) bool { return slices.Contains(pod.Claims(), claim) }) {
			others = append(others, other.Key)
		}
	}
	for _, key := range others {
		if other := s.Pods.Get(key); other == nil {
			return fmt.Errorf("the pod with the UID %.40q has the same connection, daemon or volume", key)
		} else if key != pod.Key {
			return fmt.Errorf("pod %s has the same connection, daemon or volume", other)
		}
	}
	if slices.ContainsFunc(users.Volumes, func(other fault.Volume) bool { return other != volume }) {
		return fmt.Errorf("the connection serves another volume too")
	}
	if !s.driverRenews(conn, users.Pods) {
		return fmt.Errorf("the volume is bound from a mount of the driver's own, which its next pods may get too; if the driver starts a daemon for each volume, set its holdUntil")
	}
	return nil
}
