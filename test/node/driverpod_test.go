//go:build rig

package node

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

var daemonSet = rig.OwnedBy("apps/v1", "DaemonSet", "daemons")

// mountingOn gives a pod a volume in which its mounts reach the host.
func mountingOn(source corev1.VolumeSource) rig.PodOption {
	return func(p *corev1.Pod) {
		rig.With(source, corev1.VolumeMount{MountPath: "/host", MountPropagation: new(corev1.MountPropagationBidirectional)})(p)
		p.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	}
}

// ownMount is a driver's pod that has the one mount from which two pods' targets are bound.
type ownMount struct {
	daemon    *rig.Daemon
	pod       *corev1.Pod
	container *rig.Process
	users     []*corev1.Pod
}

func (s *scene) startOwnMount(options ...rig.PodOption) ownMount {
	s.t.Helper()
	s.StartPlugin(rig.Direct)
	m := ownMount{daemon: rig.Serve(s.t, nil, rig.TempDir(s.t)), pod: s.Pod(append(options, daemonSet, mountingOn(rig.HostPath(s.Dir)))...)}
	m.container = s.StartContainer(m.pod, m.daemon.Path, "/mnt/node")
	for range 2 {
		m.users = append(m.users, s.Pod())
		rig.Bind(s.t, m.daemon.Path+"/sub", s.VolumePath(m.users[len(m.users)-1], rig.Direct, "data"))
	}
	rig.Check(s.t, unix.Unmount(m.daemon.Path, unix.MNT_DETACH))
	return m
}

func TestADriversPodIsReplacedBeforeAnyUserOfItsOwnMount(t *testing.T) {
	t.Parallel()
	for name, unmounts := range map[string]bool{"its daemon is killed": false, "its daemon unmounts it": true} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			m := s.startOwnMount()
			agent := s.start(neverScan)
			if agent.AwaitConnections(1, "healthy"); unmounts {
				rig.Check(t, rig.InMountsOf(fmt.Sprint("/proc/", m.container.PID), func() error { return unix.Unmount("/mnt/node", unix.MNT_DETACH) }))
			}
			m.daemon.Kill()
			s.warned(m.pod.UID, "FuseDriverReplaced", `"/mnt/node"`)
			agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverMountDead")
			s.settle()
			s.untouched(m.users...)
			m.container.Kill()
			s.Remove(m.pod)
			s.AwaitDeleted(m.users...)
			agent.AwaitMetric(1, "fusewatch_actions_total", "driver_replaced")
			agent.AwaitMetric(0, "fusewatch_pods_needing_person")
		})
	}
}

func TestADriversPodThatRunsAnotherDaemonIsNamedAndItsUsersAreLeft(t *testing.T) {
	s := newScene(t)
	m := s.startOwnMount()
	path := rig.TempDir(t)
	rig.Mountpoint(t, path)
	other := rig.Start(t, "sh", "-ec", rig.JoinPod(m.pod)+`exec fixture fs -source "$1" "$2"`, "sh", s.Data, path)
	other.Await("ready")
	node := s.startIn(rig.NewFleet(t, api, 1), s.noRepair())
	node.agent.AwaitConnections(1, "healthy")
	m.daemon.Kill()
	s.spared(m.pod, "DriverInUse", fmt.Sprint("PID ", other.PID))
	for _, user := range m.users {
		s.spared(user, "DriverMountDead", m.pod.Name)
	}
	wantRow(t, node.status(), m.pod, "DriverInUse", "ends any other daemon")
	wantRow(t, node.status(), m.users[0], "DriverMountDead", "delete the driver's pod")
	elsewhere := s.Pod()
	s.Serve(elsewhere).Kill()
	s.AwaitDeleted(elsewhere)
	s.untouched(append(m.users, m.pod)...)
	other.Kill()
	s.AwaitDeleted(m.pod)
}

func TestADriversPodIsSparedAsAnyOther(t *testing.T) {
	s := newScene(t)
	m := s.startOwnMount(rig.Annotated("report"))
	s.start(neverScan, s.noRepair()).AwaitConnections(1, "healthy")
	m.daemon.Kill()
	s.spared(m.pod, "Annotated")
	s.spared(m.users[0], "DriverMountDead", m.pod.Name, "annotated")
	s.untouched(append(m.users, m.pod)...)
}

func TestADryRunSaysThatTheDriversPodWouldBeReplaced(t *testing.T) {
	s := newScene(t)
	m := s.startOwnMount()
	m.daemon.Kill()
	s.start(neverScan, "--dry-run")
	s.AwaitEvent(t, s.Namespace, m.pod.UID, "FuseDryRun", "would have been deleted")
	s.AwaitEvent(t, s.Namespace, m.users[0].UID, "FuseDryRun", m.pod.Name+" would have been replaced first")
	s.untouched(append(m.users, m.pod)...)
}

func TestAPodThatMerelyHasTheMountHoldsNoUserUp(t *testing.T) {
	s := newScene(t)
	s.StartPlugin(rig.Direct)
	user := s.Pod()
	daemon := s.Serve(user)
	unprivileged, declaring := s.Pod(daemonSet), s.Pod(daemonSet, mountingOn(rig.HostPath(s.Dir)), rig.With(rig.HostPath(daemon.Path), rig.At("/mnt/node")))
	s.StartContainer(unprivileged, daemon.Path, "/mnt/node")
	s.StartContainer(declaring, daemon.Path, "/mnt/node")
	daemon.Kill()
	s.start(neverScan)
	s.AwaitDeleted(user)
	s.settle()
	s.untouched(unprivileged, declaring)
}
