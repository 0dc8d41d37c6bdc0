//go:build rig

package kind

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// listedFolder is in the agents' hostPaths.
const listedFolder = "/mnt/listed"

func TestHostMounts(t *testing.T) {
	together(t, scenarios{
		"a listed path is healed once its daemon is back":  listedPath,
		"another path is healed only for an annotated pod": unlistedPath,
		"a local volume is healed":                         localVolume,
		"a pod on the bare mount point is reported":        bareMountPoint,
	})
}

// hostMount is a fixture daemon that runs on the node itself.
type hostMount struct {
	*rig.Scene
	volume, path string
}

func mountOnHost(s *rig.Scene, folder string) *hostMount {
	s.T.Helper()
	m := &hostMount{Scene: s, volume: rig.Unique("host")}
	m.path = folder + "/" + m.volume
	s.Exec(s.T, s.Node, "mkdir -p "+m.path+" /fixture/"+m.volume)
	s.T.Cleanup(func() { s.Succeeds("umount -l " + m.path) })
	m.start()
	return m
}

func (m *hostMount) start() {
	m.T.Helper()
	repair(m.Scene, m.volume, m.path, fmt.Sprintf("rm -f /tmp/%s; umount -l %s 2>/dev/null || true", m.volume, m.path))
}

func (m *hostMount) use() rig.PodOption { return rig.Using(rig.HostPath(m.path), corev1.VolumeMount{}) }

func check(s *rig.Scene) string {
	s.T.Helper()
	table, _, _ := rig.Try("", "kubectl", "--kubeconfig", s.Kubeconfig, "-n", "fusewatch", "exec", s.Agent(s.T, s.Node).Name, "--", "fusewatch", "check")
	return table
}

// awaitInCheck waits for a line of check's table that has all of some texts.
func awaitInCheck(s *rig.Scene, texts ...string) {
	s.T.Helper()
	rig.Eventually(s.T, fmt.Sprintf("check to show %q", texts), func() bool {
		return slices.ContainsFunc(strings.Split(check(s), "\n"), func(line string) bool {
			return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(line, text) })
		})
	})
}

func awaitHostConnections(s *rig.Scene, state string) {
	s.T.Helper()
	rig.Eventually(s.T, "a "+state+" host mount in the metrics", func() bool {
		return rig.SumMetric(s.Metrics(s.T, s.Node), "fusewatch_connections", `driver="hostPath"`, `state="`+state+`"`) > 0
	})
}

func listedPath(t *testing.T, s *rig.Scene) {
	m := mountOnHost(s, listedFolder)
	w := s.Deployment(1, m.use(), witnessed(s))
	old := w.AwaitWorking(nil, m.volume)
	awaitInCheck(s, "healthy", m.path, old[0].Name)

	s.Kill(t, s.Node, m.volume)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodSpared", "[HostPath]", m.path, "start the daemon again")
	awaitInCheck(s, "dead", m.path, old[0].Name)
	awaitHostConnections(s, "dead")
	wantDeletes(t, s, 0)

	m.start()
	awaitHealed(w, old, m.volume)
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseHealed")
	wantDeletes(t, s, 1)
}

func unlistedPath(t *testing.T, s *rig.Scene) {
	m := mountOnHost(s, "/mnt/other")
	plain := s.Deployment(1, m.use()).AwaitWorking(nil, m.volume)[0]
	annotated := s.Deployment(1, m.use(), rig.Annotated("delete"))
	old := annotated.AwaitWorking(nil, m.volume)
	s.Kill(t, s.Node, m.volume)
	m.start()
	annotated.AwaitWorking(old, m.volume)
	s.AwaitEvent(t, s.Namespace, plain.UID, "FusePodSpared", "[HostPathNotListed]", "works again")
	wantDeletes(t, s, 1)
}

func localVolume(t *testing.T, s *rig.Scene) {
	m := mountOnHost(s, listedFolder)
	w := s.Deployment(1, rig.UsingClaim(s.NewLocalVolume(t, s.Namespace, s.Node, m.path)), witnessed(s))
	old := w.AwaitWorking(nil, m.volume)
	s.Kill(t, s.Node, m.volume)
	s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodSpared", "[HostPath]")
	m.start()
	awaitHealed(w, old, m.volume)
	s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseHealed")
	wantDeletes(t, s, 1)
}

func bareMountPoint(t *testing.T, s *rig.Scene) {
	m := mountOnHost(s, listedFolder)
	first := s.Deployment(1, m.use()).AwaitWorking(nil, m.volume)[0]
	s.Kill(t, s.Node, m.volume)
	s.Exec(t, s.Node, "umount -l "+m.path)
	s.AwaitEvent(t, s.Namespace, first.UID, "FusePodSpared", "[HostPath]")

	late := s.Deployment(1, m.use())
	rig.Eventually(t, "the late pod", func() bool { return len(late.History()) > 0 })
	pod := late.History()[0]
	s.AwaitEvent(t, s.Namespace, pod.UID, "FuseMountMissing", "[BareHostPath]", m.path)
	if rig.SumMetric(s.Metrics(t, s.Node), "fusewatch_pods_affected", "BareHostPath") != 1 {
		t.Error("the metrics do not show the pod")
	}
	wantDeletes(t, s, 0)
	// A command that starts now knows the mount point only once something is mounted there.
	m.start()
	awaitInCheck(s, pod.Name, "node's disk")
}

const lxcfsUnit = `systemd-run --unit lxcfs -p Restart=always -p RestartSec=100ms -p 'ExecStopPost=-/bin/umount -l /var/lib/lxcfs' \
	-E LD_LIBRARY_PATH=$(dirname $(find /fixture/lxcfs -name 'lib*.so*' -type f) | paste -sd:) /fixture/lxcfs/usr/bin/lxcfs -f /var/lib/lxcfs`

func TestLXCFS(t *testing.T) {
	s := wholeNode(t, cluster.Nodes[1])
	rig.Run(t, "cp", "-rL", rig.Cache("lxcfs-and-libfuse")+"/.", s.Shared+"/lxcfs")
	s.Exec(t, s.Node, "mkdir -p /var/lib/lxcfs; "+lxcfsUnit)
	t.Cleanup(func() { s.Succeeds("systemctl kill -s CONT lxcfs; systemctl stop lxcfs") })
	rig.Eventually(t, "lxcfs", func() bool { return s.Succeeds("cat /var/lib/lxcfs/proc/meminfo") })

	w := s.Deployment(2, func(p *corev1.Pod) {
		for _, file := range []string{"/proc/meminfo", "/proc/uptime"} {
			rig.With(rig.HostPath("/var/lib/lxcfs"+file), rig.At(file))(p)
		}
	})
	now := awaitReadingLXCFS(w, nil)
	_, kills := killUntilATriggerSeesIt(s, func() rig.PodHistory {
		old := now
		awaitHostConnections(s, "healthy")
		s.Exec(t, s.Node, "systemctl kill -s KILL lxcfs")
		now = awaitReadingLXCFS(w, old)
		return old[0]
	})
	s.AwaitEvent(t, s.Namespace, now[0].OwnerReferences[0].UID, "FuseHealed")
	wantDeletes(t, s, 2*kills)

	// With no scan, only the first probe of a new agent finds a hang.
	s.Exec(t, s.Node, "systemctl kill -s STOP lxcfs")
	restartAgent(s)
	s.AwaitEvent(t, s.Namespace, now[0].UID, "FuseMountUnhealthy", "is hung", "/var/lib/lxcfs")
	awaitHostConnections(s, "hung")
	awaitInCheck(s, "hung", "/var/lib/lxcfs", now[0].Name)
	s.AwaitEvent(t, s.Namespace, now[0].UID, "FusePodSpared", "[NotAborted]", "host's own mount")
	wantDeletes(t, s, 2*kills)
}

// awaitReadingLXCFS waits until each replica, apart from the old ones, has lxcfs's answer in its /proc/meminfo.
func awaitReadingLXCFS(w *rig.Workload, old []rig.PodHistory) (reading []rig.PodHistory) {
	w.T.Helper()
	rig.Eventually(w.T, "the pods to read through lxcfs", func() bool {
		reading = slices.DeleteFunc(w.Working(old), func(pod rig.PodHistory) bool {
			return !w.Succeeds(fmt.Sprintf(`proc=$(dirname $(grep -ls POD_UID=%s /proc/[0-9]*/environ | head -n 1)) &&
				grep '/proc/meminfo .* fuse.lxcfs' $proc/mountinfo && grep MemTotal $proc/root/proc/meminfo`, pod.UID))
		})
		return len(reading) == w.Replicas
	})
	return reading
}
