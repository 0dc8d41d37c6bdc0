//go:build rig

package node

import (
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// hostUser starts a pod whose container has a path of the host at /host.
func (s *scene) hostUser(path string, options ...rig.PodOption) *corev1.Pod {
	s.t.Helper()
	pod := s.Pod(append([]rig.PodOption{rig.With(rig.HostPath(path), rig.At("/host"))}, options...)...)
	s.StartContainer(pod, path, "/host")
	return pod
}

func (s *scene) listing(folder string) string { return s.configFlag("hostPaths: [" + folder + "]") }

// restart replaces a dead daemon's mount, as its supervisor would.
func (s *scene) restart(daemon *rig.Daemon) {
	s.t.Helper()
	rig.Check(s.t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
	rig.Serve(s.t, nil, daemon.Path)
}

func TestAHostMountThatNoPodUsesIsNotFollowed(t *testing.T) {
	s := newScene(t)
	folder := rig.TempDir(t)
	used, unused := rig.Serve(t, []string{"-trace"}, rig.TempDir(t)), rig.Serve(t, nil, folder+"/below")
	s.hostUser(used.Path)
	s.hostUser(folder)
	agent := s.start(scanOften)
	agent.AwaitMetric(1, "fusewatch_connections", `driver="hostPath"`, `state="healthy"`)
	used.Await("probed")
	// The tests of "check" probe every mount that they see, so the daemon's own count would not do.
	unused.Fault("hang")
	s.settle()
	if got := agent.Metric("fusewatch_connections", `driver="hostPath"`); got != 1 || agent.Metric("fusewatch_pods_affected", "NotDead") != 0 {
		t.Errorf("the agent follows %v host mounts", got)
	}
}

func TestAHostMountThatWasRestartedBeforeTheAgentStarted(t *testing.T) {
	s := newScene(t)
	daemon := rig.Serve(t, nil, rig.TempDir(t))
	pod := s.hostUser(daemon.Path + "/sub")
	daemon.Kill()
	s.restart(daemon)
	s.start(neverScan, s.listing(daemon.Path))
	s.AwaitDeleted(pod)
}

func TestAHostsNewDaemonMustAnswerBeforeAPodIsDeleted(t *testing.T) {
	s := newScene(t)
	daemon := rig.Serve(t, nil, rig.TempDir(t))
	pod := s.hostUser(daemon.Path)
	s.start(append(quickly, s.listing(daemon.Path))...)
	daemon.Kill()
	rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
	next := rig.Serve(t, []string{"-late-init"}, daemon.Path)
	s.spared(pod, "HostPath")
	s.untouched(pod)
	next.Signal(syscall.SIGUSR1)
	s.AwaitDeleted(pod)
}

func TestAPodIsNotReplacedOntoABareHostPathForAnotherVolume(t *testing.T) {
	t.Parallel()
	for name, dead := range map[string]bool{"the host's daemon is dead": true, "it still serves the pod": false} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			daemon := rig.Serve(t, nil, rig.TempDir(t))
			pod := s.hostUser(daemon.Path)
			other, agent := s.Serve(pod), s.start(neverScan)
			agent.AwaitMetric(1, "fusewatch_connections", `driver="hostPath"`, `state="healthy"`)
			if rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH)); dead {
				daemon.Kill()
				agent.AwaitMetric(1, "fusewatch_connections", `driver="hostPath"`, `state="dead"`)
				s.spared(pod, "HostPath", "write to the node's disk")
			}
			s.catchUp()
			other.Kill()
			s.spared(pod, "HostPath", daemon.Path)
			s.settle()
			s.untouched(pod)
			rig.Serve(t, nil, daemon.Path)
			s.AwaitDeleted(pod)
		})
	}
}

func TestAMountBelowAHostPathCountsOnlyForPodsThatOptIn(t *testing.T) {
	s := newScene(t)
	top := rig.TempDir(t)
	daemon := rig.Serve(t, nil, top+"/listed/bucket")
	listed, exporter := s.hostUser(top+"/listed"), s.hostUser(top)
	annotated, follower := s.hostUser(top, rig.Annotated("delete")), s.hostUser(top+"/listed", propagates)
	s.start(neverScan, s.listing(top+"/listed"))
	daemon.Kill()
	s.spared(follower, "HostPath")
	rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
	s.settle()
	rig.Serve(t, nil, daemon.Path)
	s.AwaitDeleted(listed, annotated)
	s.AwaitEvent(t, s.Namespace, follower.UID, "FuseMountRepaired", "the host's new mount")
	s.ignored(exporter)
	s.untouched(follower)
}

func TestAMountAtAnotherPathThanTheSpecsIsMatchedByElimination(t *testing.T) {
	s := newScene(t)
	claim := func(path string) rig.PodOption {
		return rig.With(rig.Claim(s.NewVolume(t, s.Namespace, rig.Direct, nil)), rig.At(path))
	}
	privileged := func(p *corev1.Pod) {
		p.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	}
	linked, ambiguous, mayBeItsOwn := s.Pod(claim("/linked")), s.Pod(claim("/a"), claim("/b")), s.Pod(claim("/linked"), privileged)
	for _, pod := range []*corev1.Pod{linked, ambiguous, mayBeItsOwn} {
		daemon := rig.Serve(t, nil, s.VolumePath(pod, rig.Direct, pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName))
		s.StartContainer(pod, daemon.Path, "/real")
		daemon.Kill()
		s.restart(daemon)
	}
	s.start(neverScan)
	s.AwaitDeleted(linked)
	s.spared(ambiguous, "UnknownVolume")
	s.settle()
	s.untouched(ambiguous)
	s.ignored(mayBeItsOwn)
}

func TestAStartingContainerIsNotBlamedForTheHostsMounts(t *testing.T) {
	s := newScene(t)
	// Most hosts have their own mounts on the root file system, as the scratch folder usually is.
	point, err := os.MkdirTemp(os.Getenv("SANDBOX_SCRATCH"), "")
	rig.Check(t, err)
	hosts := rig.Serve(t, nil, point)
	begin := func(path string) (*corev1.Pod, *rig.Daemon, func() *rig.Process) {
		claim := s.NewVolume(t, s.Namespace, rig.Direct, nil)
		pod := s.Pod(rig.With(rig.Claim(claim), rig.At(path)))
		daemon := rig.Serve(t, nil, s.VolumePath(pod, rig.Direct, claim))
		return pod, daemon, s.BeginContainer(pod, daemon.Path, path)
	}
	elsewhere, _, _ := begin("/data")
	atThatPath, _, _ := begin(point)
	broken, own, finish := begin("/data")
	hosts.Kill()
	own.Kill()
	s.restart(own)
	s.start(scanOften)
	s.settle()
	s.ignored(elsewhere, atThatPath, broken)

	// Until now, only a starting container has had this pod's dead mount.
	finish()
	s.AwaitDeleted(broken)
}

func TestAHostMountIsFollowedOnceItsSlowUserHasStarted(t *testing.T) {
	s := newScene(t)
	daemon := rig.Serve(t, nil, rig.TempDir(t))
	finish := s.BeginContainer(s.Pod(rig.With(rig.HostPath(daemon.Path), rig.At("/host"))), daemon.Path, "/host")
	agent := s.start(scanOften)
	time.Sleep(10 * time.Second) // the agent reads containers' tables for 5 s after a change of the host's mounts
	finish()
	agent.AwaitMetric(1, "fusewatch_connections", `driver="hostPath"`, `state="healthy"`)
}

func TestADriverMayBeDeclaredToMeanItsPlainStagingDirectory(t *testing.T) {
	s := newScene(t)
	reported, declared := s.Pod(), s.Pod()
	for pod, driver := range map[*corev1.Pod]string{reported: "unseen.example", declared: "files.example"} {
		rig.Bind(t, s.StagingPath(driver, "data"), s.VolumePath(pod, driver, "data"))
	}
	s.start(neverScan, s.configFlag("drivers: {exclude: [files.example]}"))
	s.warned(reported.UID, "FuseMountMissing", "drivers.exclude")
	s.catchUp()
	s.ignored(declared)
}

func TestAPodIsNotReplacedOntoALinkThatMayLeadToABareDirectory(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ unmounted, lateAgent bool }{
		"the dead mount is still there": {false, false}, "it has gone": {true, false}, "it went before the agent started": {true, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			s.StartPlugin(rig.Direct)
			volume := s.NewVolume(t, s.Namespace, rig.Direct, nil)
			pod, daemon := s.Pod(rig.With(rig.Claim(volume), rig.At("/data"))), rig.Serve(t, nil, rig.TempDir(t))
			rig.Check(t, os.Symlink(daemon.Path, s.VolumePath(pod, rig.Direct, volume)))
			s.StartContainer(pod, daemon.Path, "/data")
			if !c.lateAgent {
				s.start(neverScan).AwaitMetric(1, "fusewatch_connections", rig.Direct, `state="healthy"`)
			}
			if c.unmounted {
				rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
			}
			if daemon.Kill(); c.lateAgent {
				s.start(neverScan)
			}
			s.spared(pod, "HostPath", "restores: missing")
			s.untouched(pod)
			_ = unix.Unmount(daemon.Path, unix.MNT_DETACH)
			rig.Serve(t, nil, daemon.Path)
			s.AwaitDeleted(pod)
		})
	}
}
