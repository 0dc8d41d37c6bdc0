//go:build rig

package node

import (
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

const abortSoon = "abortHungAfter: 2s"

func TestADaemonThatIsSlowOnAndOff(t *testing.T) {
	s := newScene(t)
	v := s.stage(20)
	agent := s.start(quickly...)
	agent.AwaitMetric(0, "fusewatch_connections_unsteady", rig.Staged)
	for range 3 {
		v.daemon.Fault("slow")
		agent.AwaitConnections(1, "hung")
		v.daemon.Fault("")
		agent.AwaitMetric(0, "fusewatch_pods_affected")
		if got := agent.Metric("fusewatch_connections_unsteady", rig.Staged); got != 1 {
			t.Errorf("between two slow spells the gauge is %v", got)
		}
	}
	s.catchUp()
	for _, pod := range v.pods {
		s.wantEvents(pod, 1)
	}
	s.untouched(v.pods...)
}

func TestAHungDaemonIsAbortedAndItsPodsHealed(t *testing.T) {
	s := newScene(t)
	v := s.stage(2)
	agent := s.start(append(quickly, s.configFlag(abortSoon))...)
	agent.AwaitConnections(1, "healthy")
	hung := time.Now() // the probe gets a second, and the hang two more
	v.daemon.Fault("hang")
	s.warned(v.pods[0].UID, "FuseConnectionAborted")
	if took := time.Since(hung); took < 3*time.Second {
		t.Errorf("the connection was aborted after %v", took)
	}
	v.awaitHold()
	s.AwaitEvent(t, s.Namespace, v.pods[1].UID, "FusePodDeleted", `"fusewatch" aborted the connection`)
	agent.AwaitMetric(1, "fusewatch_aborts_total")
}

func TestAHungPodIsDeletedOnlyOnceItsConnectionHasEnded(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	daemon := s.Serve(pod)
	var early atomic.Bool
	s.proxy.Observe(func(r rig.Request) {
		if r.Removes() && !r.Trial && !rig.Ended(t, daemon.Device) {
			early.Store(true)
		}
	})
	s.start(append(quickly, s.configFlag(abortSoon))...)
	daemon.Pause()
	if s.AwaitDeleted(pod); early.Load() {
		t.Error("the pod was deleted while its connection was up")
	}
}

func TestAHungDaemonIsNotAbortedUnlessEveryUserCanBeHealed(t *testing.T) {
	t.Parallel()
	with := func(option rig.PodOption) func(*staged) { return func(v *staged) { v.user(option) } }
	for name, c := range map[string]struct {
		config        string
		arrange       func(*staged)
		reason, words string
	}{
		"it is off by default":  {"", nil, "FuseMountUnhealthy", "[NotDead]"},
		"a dry run":             {abortSoon + "\ndryRun: true", nil, "FuseDryRun", "would have been aborted"},
		"an excluded driver":    {abortSoon + "\ndrivers: {include: [" + canary + ".fixture.test]}", nil, "FusePodSpared", "excludes the driver"},
		"an excluded user":      {abortSoon, with(rig.Annotated("report")), "FusePodSpared", "annotated"},
		"a user with no owner":  {abortSoon, with(rig.Unowned), "FusePodSpared", "[NotAborted]"},
		"a user past the taint": {abortSoon, with(toleratesAll), "FusePodSpared", "tolerates the taint"},
		"a user by hostPath": {abortSoon, func(v *staged) {
			v.StartContainer(v.Pod(rig.With(rig.HostPath(v.daemon.Path), rig.At("/data"))), v.daemon.Path, "/data")
		}, "FusePodSpared", "[NotAborted]"},
		"a removal would be refused": {abortSoon, func(v *staged) {
			v.proxy.Fail(func(r rig.Request) bool { return r.Removes() && r.Trial }, rig.Refusal(http.StatusForbidden))
		}, "FusePodSpared", "[APIRefused]"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(1)
			if c.arrange != nil {
				c.arrange(v)
			}
			agent := s.start(append(quickly, s.configFlag(c.config))...)
			v.daemon.Fault("hang")
			s.AwaitEvent(t, s.Namespace, v.pods[0].UID, c.reason, c.words)
			s.settle()
			if v.daemon.Fault(""); !rig.IsFUSE(v.daemon.Path) || agent.Metric("fusewatch_aborts_total") != 0 {
				t.Error("the connection was aborted")
			}
		})
	}
}

func TestAMountThatItsDriverWouldNotRenewIsNotAborted(t *testing.T) {
	s := newScene(t)
	v := s.share("csi.quobyte.com", 1)
	s.start(append(quickly, s.configFlag(abortSoon))...)
	v.daemon.Fault("hang")
	s.spared(v.pods[0], "NotAborted", "another daemon")
	if v.daemon.Fault(""); !rig.IsFUSE(v.daemon.Path) {
		t.Error("the connection was aborted")
	}
}

// A sidecar's mount does not answer until the sidecar has started.
func TestAMountWhosePodHasNotStartedIsNotAborted(t *testing.T) {
	s := newScene(t)
	daemon := s.Serve(s.PendingPod(), "-late-init")
	agent := s.start(append(quickly, s.configFlag(abortSoon))...)
	agent.AwaitConnections(1, "hung")
	s.settle()
	if daemon.Signal(syscall.SIGUSR1); !rig.IsFUSE(daemon.Path) {
		t.Error("the connection was aborted")
	}
}

func TestAHungDaemonCanExitOnceItIsUnmounted(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*scene, *corev1.Pod, *rig.Daemon) (release func()){
		"a container has had it": func(s *scene, pod *corev1.Pod, d *rig.Daemon) func() {
			return s.StartContainer(pod, d.Path, "/data").Kill
		},
		"a file has been open": func(s *scene, _ *corev1.Pod, d *rig.Daemon) func() {
			// Another process has it, so that no child of this one inherits it.
			holder := rig.Start(s.t, "sh", "-c", `exec 3<"$1"; echo ready; exec sleep 9999`, "sh", d.Path)
			holder.Await("ready")
			return holder.Kill
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod := s.Pod()
			daemon := s.Serve(pod)
			release := hold(s, pod, daemon)
			agent := s.start(quickly...)
			daemon.Fault("hang")
			agent.AwaitConnections(1, "hung")
			rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
			rig.Throughout(t, 3*time.Second, "a connection that is still in use stays up", func() bool { return !rig.Ended(t, daemon.Device) })
			release()
			// The fixture waits for the request that hangs, so it takes both to show that the daemon was told to go.
			agent.Await("only a probe kept alive")
			daemon.Fault("")
			rig.Eventually(t, "the daemon to exit", daemon.Exited)
		})
	}
}

func TestAHungConnectionThatIsUnmountedIsNotAborted(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config string
		use    func(t *testing.T, mount string)
	}{
		"in a dry run": {"dryRun: true", func(*testing.T, string) {}},
		"while an overlay has it for a layer": {"", func(t *testing.T, mount string) {
			merged := rig.TempDir(t)
			rig.Mountpoint(t, merged)
			rig.Check(t, unix.Mount("overlay", merged, "overlay", 0, "lowerdir="+mount+"/sub:"+rig.TempDir(t)))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			daemon := s.Serve(s.Pod())
			c.use(t, daemon.Path)
			agent := s.start(append(quickly, s.configFlag(c.config))...)
			daemon.Fault("hang")
			agent.AwaitConnections(1, "hung")
			rig.Check(t, unix.Unmount(daemon.Path, unix.MNT_DETACH))
			rig.Throughout(t, longestPause, "the connection stays up", func() bool { return !rig.Ended(t, daemon.Device) })
			daemon.Fault("")
		})
	}
}

func TestAnOverwrittenLimitInFusectl(t *testing.T) {
	s := newScene(t)
	before, after := s.Pod(), s.Pod(rig.Unowned)
	first, second := s.Serve(before), s.Serve(after)
	first.Kill()
	rig.WriteControl(t, first.Device, "max_background", "12")
	agent := s.start(scanOften)
	s.warned(before.UID, "FuseMountUnhealthy", "is failing")

	second.Kill()
	agent.AwaitConnections(1, "dead")
	rig.WriteControl(t, second.Device, "max_background", "12")
	s.settle()
	agent.AwaitConnections(1, "dead")
	agent.AwaitConnections(1, "failing")
	s.untouched(before)
}
