package soak

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// daemonFaults are cheap: their pods have a mount, and no container.
func (r *nodeRun) daemonFaults() []fault {
	return []fault{
		{"kill", 50, r.kill}, {"kill under a spared pod", 14, r.killSpared}, {"kill staged", 2, r.killStaged},
		{"stop", 34, r.stop}, {"unmount", 42, r.unmount}, {"pod churn", 22, r.churn},
	}
}

// The drivers of those pods. Their mounts are the run's own, so the agent is told not to remount them.
const (
	handDirect = "direct.by-hand.test"
	handStaged = "staged.by-hand.test"
)

func (r *nodeRun) serve(pod *corev1.Pod) *rig.Daemon {
	return rig.Serve(r.T, nil, r.VolumePath(pod, handDirect, rig.Unique("volume")))
}

// end does what kubelet and a driver do when a pod goes.
func (r *nodeRun) end(pod *corev1.Pod, path string) {
	r.excuse(time.Now(), pod.UID)
	r.unmountPath(path)
	r.forget(pod)
}

// forget removes a pod that has no mount.
func (r *nodeRun) forget(pod *corev1.Pod) {
	r.excuse(time.Now(), pod.UID)
	rig.Check(r.T, os.RemoveAll(r.Dir+"/pods/"+string(pod.UID)))
	r.Remove(pod)
}

func (r *nodeRun) unmountPath(path string) {
	if err := unix.Unmount(path, 0); err != nil {
		r.found(failedUnmounts, "%s: %v", path, err)
		rig.Check(r.T, unix.Unmount(path, unix.MNT_DETACH))
	}
}

func (r *nodeRun) kill(random *rand.Rand) {
	pod := r.PendingPod()
	daemon := r.serve(pod)
	pause(random, 100*time.Millisecond)
	r.expectDeletion(daemon.Kill, pod.UID)
	r.end(pod, daemon.Path)
}

func (r *nodeRun) killSpared(random *rand.Rand) {
	pod := r.PendingPod(rig.Annotated("report"))
	daemon := r.serve(pod)
	pause(random, 100*time.Millisecond)
	daemon.Kill()
	// Half of these unmount just as the agent probes, like a driver that ends its daemon first.
	if random.IntN(2) == 0 && !r.wait(func() bool { return has(&r.events.warned, pod.UID) }, untoldPods) {
		r.found(untoldPods, "the spared pod %s", pod.Name)
	}
	r.end(pod, daemon.Path)
}

func (r *nodeRun) killStaged(random *rand.Rand) {
	if !r.taint.affordable() {
		r.note(madeDirect)
		r.kill(random)
		return
	}
	volume := r.NewVolume(r.T, r.Namespace, handStaged, nil)
	claim := rig.With(rig.Claim(volume), rig.At("/data"))
	daemon, mounted, waiting := rig.Serve(r.T, nil, r.StagingPath(handStaged, volume)), r.Pod(claim), r.PendingPod(claim)
	path := r.VolumePath(mounted, handStaged, volume)
	rig.Bind(r.T, daemon.Path, path)
	pause(random, 100*time.Millisecond)
	r.expectDeletion(daemon.Kill, mounted.UID, waiting.UID)
	r.end(mounted, path)
	r.Remove(waiting)
	r.unmountPath(daemon.Path)
	rig.Check(r.T, os.RemoveAll(filepath.Dir(daemon.Path)))
}

func (r *nodeRun) stop(random *rand.Rand) {
	daemon := <-r.bystanders
	daemon.Signal(syscall.SIGSTOP)
	pause(random, 500*time.Millisecond)
	daemon.Signal(syscall.SIGCONT)
	r.bystanders <- daemon
}

func (r *nodeRun) unmount(random *rand.Rand) {
	pod := r.PendingPod()
	daemon := r.serve(pod)
	pause(random, 100*time.Millisecond)
	r.unmountPath(daemon.Path)
	if !r.wait(daemon.Exited, leakedDaemons) {
		r.found(leakedDaemons, "process %d outlives its mount at %s", daemon.PID, daemon.Path)
	}
	pause(random, 50*time.Millisecond)
	r.forget(pod)
}

func (r *nodeRun) churn(random *rand.Rand) {
	pod := r.PendingPod()
	r.VolumePath(pod, handDirect, "data")
	pause(random, 50*time.Millisecond)
	r.forget(pod)
}

// overflow loses a death in the trigger's full queue.
func (r *nodeRun) overflow(*rand.Rand) {
	pod := r.PendingPod()
	daemon := r.serve(pod)
	r.expectDeletion(func() {
		r.agent.Pause()
		defer r.agent.Signal(syscall.SIGCONT)
		if r.Trigger == "ebpf" {
			rig.FillRing(r.T, 1)
		} else {
			// fanotify merges the events of one process, so each needs its own.
			rig.Run(r.T, "busybox", "sh", "-c", `for _ in $(seq 0 $(cat /proc/sys/fs/fanotify/max_queued_events)); do (: <>/dev/fuse); done`)
		}
		daemon.Kill()
	}, pod.UID)
	r.end(pod, daemon.Path)
	rig.Eventually(r.T, "the queue's overflow to show", func() bool { return r.agent.Metric("fusewatch_lost_events_total") > 0 })
}
