//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestHungDaemonsDoNotDelayADeath(t *testing.T) {
	const hung = 50
	s := alone(t)
	// With no time-out and no scan, a probe that waited for the hung ones would wait for ever.
	patient := s.start(neverScan, "--probe-timeout=1h")
	scanning := s.StartAgent(api.Kubeconfig, append(quickly, "--dry-run")...)
	var paths []string
	for range hung {
		paths = append(paths, s.VolumePath(s.Pod(), rig.Direct, "data"))
	}
	stuck := rig.Serve(t, []string{"-late-init"}, paths...)
	scanning.AwaitConnections(hung, "hung")
	before, scanned := rig.UsageOf(scanning.PID), scanning.Metric("fusewatch_last_scan_timestamp_seconds")

	pod := s.Pod()
	daemon := s.Serve(pod)
	patient.AwaitConnections(1, "healthy")
	patient.AwaitRest()
	daemon.Kill()
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodDeleted", "seen by fanotify")

	rig.Eventually(t, "30 more scans", func() bool { return scanning.Metric("fusewatch_last_scan_timestamp_seconds") > scanned+3 })
	after := rig.UsageOf(scanning.PID)
	if after.Threads > hung+40 || after.Descriptors > before.Descriptors+10 || after.AnonKiB > 2*before.AnonKiB {
		t.Errorf("with %d hung daemons the agent went from %+v to %+v", hung, before, after)
	}
	if deleted := s.proxy.Count(http.MethodDelete, ""); deleted != 1 {
		t.Errorf("%d pods were deleted, want 1", deleted)
	}
	patient.Stop()
	scanning.Stop()
	stuck.Kill()
}

func TestANewConnectionWithADeadOnesNumberIsLeftAlone(t *testing.T) {
	s := alone(t)
	agent := s.start(neverScan)
	reused := 0
	for range 20 {
		// The first pod is spared, so that the agent still has business with its number.
		first, second := s.Pod(rig.Annotated("report")), s.Pod()
		path := s.VolumePath(second, rig.Direct, "data")
		dead := s.Serve(first)
		dead.Kill()
		s.spared(first, "Annotated")
		agent.AwaitConnections(1, "dead")
		rig.TearDown(t, dead.Path)
		fresh := rig.Serve(t, nil, path)
		if fresh.Device == dead.Device {
			reused++
		}
		agent.AwaitConnections(1, "healthy")
		agent.AwaitConnections(0, "dead")
		rig.TearDown(t, path)
		fresh.Wait()
		agent.AwaitConnections(0, "healthy")
		s.ignored(second)
	}
	if reused == 0 {
		t.Error("the kernel never reused a number, so nothing was tested")
	}
}

func TestProbesNeverMakeAnUnmountFail(t *testing.T) {
	s := alone(t)
	s.start("--scan-interval=1ms")
	pod := s.Pod()
	daemon := rig.Serve(t, []string{"-trace"}, rig.TempDir(t))
	path := s.VolumePath(pod, rig.Direct, "data")
	rig.Mountpoint(t, path)
	unmounts := 0
	rig.Eventually(t, "300 probes among 2,000 unmounts", func() bool {
		for i := range 200 {
			rig.Check(t, unix.Mount(daemon.Path, path, "", unix.MS_BIND, ""))
			time.Sleep(time.Duration(i%8) * 500 * time.Microsecond)
			if err := unix.Unmount(path, 0); err != nil {
				t.Fatalf("unmount %d failed: %v", unmounts, err)
			}
			unmounts++
		}
		return unmounts >= 2000 && len(daemon.Lines.All()) >= 300
	})
	s.ignored(pod)
}

func TestOpeningTheFuseDeviceInALoopCostsLittle(t *testing.T) {
	s := alone(t)
	pod := s.Pod()
	daemon := s.Serve(pod, "-trace")
	agent := s.start(neverScan, "--triggers=fanotify")
	agent.AwaitConnections(1, "healthy")
	daemon.Await("probed")
	probes, before, started := len(daemon.Lines.All()), rig.UsageOf(agent.PID), time.Now()

	var opens atomic.Int64
	flooding := rig.Flood(t, func() {
		if device, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0); err == nil {
			opens.Add(1)
			_ = device.Close()
		}
	})
	rig.Throughout(t, 5*time.Second, "no daemon is probed", func() bool { return len(daemon.Lines.All()) == probes })
	share := float64(rig.UsageOf(agent.PID).CPU-before.CPU) / float64(time.Since(started))
	t.Logf("%d opens cost the agent %.1f%% of a core", opens.Load(), 100*share)
	if share > 0.25 || opens.Load() < 10000 {
		t.Errorf("%d opens cost the agent %.1f%% of a core", opens.Load(), 100*share)
	}
	daemon.Kill()
	s.AwaitDeleted(pod)
	flooding()
}

func TestAFullNodeIsNotHeldBack(t *testing.T) {
	const count = 250
	s := alone(t)
	daemon := rig.Serve(t, nil, rig.TempDir(t))
	pods := make([]*corev1.Pod, count)
	rig.InParallel(count, 8, func(i int) {
		pods[i] = s.Pod(rig.OwnedBy("apps/v1", "ReplicaSet", fmt.Sprint(s.Name, "-web")))
		rig.Bind(t, daemon.Path, s.VolumePath(pods[i], rig.Direct, "data"))
	})
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")

	// Each request waits until 16 have been under way at once.
	var underWay atomic.Int32
	s.proxy.Refuse(func(r rig.Request) int {
		if r.Method == http.MethodDelete && underWay.Add(1) < 16 {
			for deadline := time.Now().Add(rig.Patience); underWay.Load() < 16 && time.Now().Before(deadline); {
				time.Sleep(time.Millisecond)
			}
		}
		return 0
	})
	daemon.Kill()
	// At client-go's default rate this would take 48 s.
	rig.Within(t, 30*time.Second, "every deletion", func() bool { return agent.Metric("fusewatch_actions_total") == count })
	s.AwaitDeleted(pods...)
	if sent := s.proxy.Count(http.MethodDelete, ""); sent != count {
		t.Errorf("%d DELETEs were sent for %d pods", sent, count)
	}
	agent.AwaitMetric(0, "fusewatch_refusals_total")
}

// It runs the plain binary, since the race detector takes memory of its own.
func TestAFullNodesDeadMountsAreClearedWithinHalfOfTheMemoryLimit(t *testing.T) {
	const halfTheLimitKiB = 128 << 10
	for _, c := range []struct{ pods, otherMounts int }{{250, 0}, {110, 10000}} {
		t.Run(fmt.Sprintf("%d pods among %d mounts", c.pods, c.otherMounts), func(t *testing.T) {
			s := alone(t)
			rig.Crowd(t, s.Dir+"/pods/crowd", c.otherMounts)
			daemon, targets := rig.Serve(t, nil, rig.TempDir(t)), make([]string, c.pods)
			rig.InParallel(c.pods, 8, func(i int) {
				pod := s.Pod()
				targets[i] = s.VolumePath(pod, rig.Direct, "data")
				rig.Bind(t, daemon.Path, targets[i])
				s.Do(t, http.MethodDelete, rig.PathOf(pod)+"?gracePeriodSeconds=600", nil)
				s.MarkStopped(pod)
			})
			address := rig.FreeAddress()
			agent := rig.LaunchAgent(t, address, "fusewatch", "run", "--node-name", s.Name, "--kubelet-dir", s.Dir, "--kubeconfig", api.Kubeconfig, "--listen-address", address)
			agent.AwaitConnections(1, "healthy")
			var peak atomic.Int64
			stop := rig.Flood(t, func() {
				peak.Store(max(peak.Load(), int64(rig.UsageOf(agent.PID).PSSKiB)))
				time.Sleep(20 * time.Millisecond)
			})
			daemon.Kill()
			agent.AwaitMetric(float64(c.pods), "fusewatch_mount_actions_total", "cleared")
			stop()
			if t.Logf("the agent and its helpers took up to %d MiB", peak.Load()>>10); peak.Load() > halfTheLimitKiB {
				t.Error("that is too much")
			}
			agent.Stop()
		})
	}
}
