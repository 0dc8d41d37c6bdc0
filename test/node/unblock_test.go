//go:build rig

package node

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// blockedDaemon is a DaemonSet's pod whose daemon has mounted on the very path that the pod has from the host.
func (s *scene) blockedDaemon() (*corev1.Pod, *rig.Daemon) {
	s.t.Helper()
	daemon := rig.Serve(s.t, nil, rig.TempDir(s.t))
	pod := s.Pod(daemonSet, mountingOn(rig.HostPath(daemon.Path)))
	s.MarkContainer(pod, rig.Running)
	return pod, daemon
}

func works(container *rig.Process, path string) bool {
	return rig.IsFUSE(fmt.Sprint("/proc/", container.PID, "/root", path))
}

func TestADeadMountThatKeepsItsDaemonFromStartingIsCleared(t *testing.T) {
	s := newScene(t)
	pod, daemon := s.blockedDaemon()
	use := rig.With(rig.HostPath(daemon.Path), rig.At("/data"))
	early, late := s.Pod(use), s.Pod(use)
	first := s.StartContainer(early, daemon.Path, "/data")
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	daemon.Kill()
	s.settle()
	s.wantMount(daemon.Path, rig.FixtureType) // its container still runs, and may see to the mount by itself

	s.MarkContainer(pod, rig.Waiting)
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountCleared", daemon.Path)
	second := s.StartContainer(late, daemon.Path, "/data")
	if err := os.WriteFile(fmt.Sprint("/proc/", second.PID, "/root/data/stray"), nil, 0o644); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a write gave %v, want ENOSPC", err)
	}
	worker := s.Enter(late, second, "cd /data; echo ready; exec /busybox sleep 9999")
	agent.AwaitMetric(2, "fusewatch_pods_affected", `"HostPath"`)

	s.MarkContainer(pod, rig.Running)
	next := rig.Serve(t, nil, daemon.Path)
	s.AwaitEvent(t, s.Namespace, early.UID, "FuseRepairedInPlace")
	s.spared(late, "StaleProcess")
	worker.Kill()
	if s.AwaitEvent(t, s.Namespace, late.UID, "FuseRepairedInPlace"); !works(first, "/data") || !works(second, "/data") {
		t.Error("a container has no live mount")
	}

	next.Kill()
	s.MarkContainer(pod, rig.Waiting)
	agent.AwaitMetric(2, "fusewatch_mount_actions_total", "unblocked")
	if rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH)); rig.TypeAt(t, daemon.Path) != "" {
		t.Error("more than one mount was left")
	}
}

func TestADaemonsDeadMountIsClearedOnlyIfTheSettingsAllow(t *testing.T) {
	t.Parallel()
	for reason, config := range map[string]string{"DryRun": "dryRun: true", "ClearingOff": "clearDeadMounts: false", "NamespaceExcluded": "namespaces: {include: [other]}"} {
		t.Run(reason, func(t *testing.T) {
			s := newScene(t)
			pod, daemon := s.blockedDaemon()
			daemon.Kill()
			s.MarkContainer(pod, rig.Waiting)
			m := s.startIn(rig.NewFleet(t, api, 1), s.configFlag(config))
			m.agent.AwaitMetric(1, "fusewatch_refusals_total", reason)
			if reason == "ClearingOff" {
				s.spared(pod, reason, umountCommand(daemon.Path))
				wantRow(t, m.status(), pod, reason, umountCommand(daemon.Path))
			}
			m.agent.Stop()
			s.wantMount(daemon.Path, rig.FixtureType)
		})
	}
}

func TestADeadMountInAnEmptyDirThatBlocksNoContainerIsReported(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(mountingOn(rig.EmptyDir()), func(p *corev1.Pod) {
		p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: "user", Image: "app", VolumeMounts: []corev1.VolumeMount{{Name: "v0", MountPath: "/host"}}})
	})
	daemon := rig.Serve(t, nil, s.Dir+rig.EmptyDirPath(pod)+"/bucket")
	s.StartContainer(pod, s.Dir+rig.EmptyDirPath(pod), "/host")
	s.start(neverScan)
	daemon.Kill()
	s.spared(pod, "HostPath", `"v0"`)
	s.wantMount(daemon.Path, rig.FixtureType)
}

func TestADeadMountThatHasALiveOneInsideIsNotClearedForItsDaemon(t *testing.T) {
	s := newScene(t)
	pod, daemon := s.blockedDaemon()
	rig.Bind(t, rig.TempDir(t), daemon.Path+"/sub")
	daemon.Kill()
	s.MarkContainer(pod, rig.Waiting)
	m := s.startIn(rig.NewFleet(t, api, 1))
	s.warned(pod.UID, "FuseRepairFailed", "clearing the dead mount failed")
	wantRow(t, m.status(), pod, "BlocksDaemon", "")
	s.wantMount(daemon.Path, rig.FixtureType)
}
