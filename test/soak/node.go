package soak

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Options say how long and hard a run on a bare API server is.
type Options struct {
	Seed     uint64
	Faults   int
	Binary   string
	Trigger  string
	Patience time.Duration // after which a death counts as missed
}

type nodeRun struct {
	*rig.Node
	*Checker
	Options
	proxy    *rig.Proxy
	reported sync.Map // the UIDs that have an Event about a death

	// Each of these faults happens only one at a time.
	agentMu, outageMu sync.Mutex
	agent             *rig.Agent
	bystanders        chan *rig.Daemon
}

// OnNode runs real daemons and the real agent, and does kubelet's work itself.
func OnNode(t rig.T, api *rig.API, opts Options) Counts {
	node := rig.NewNode(t, api)
	r := &nodeRun{Node: node, Options: opts, proxy: rig.StartProxy(t, api), bystanders: make(chan *rig.Daemon, 8)}
	r.Checker = newChecker(t, rig.WatchPods(t, api, rig.In(node.Namespace, "pods?")), opts.Patience)
	rig.Watch(t, api, rig.In(node.Namespace, "events?"), func(c rig.Change[corev1.Event]) {
		if strings.Contains(c.Object.Message, "is dead") {
			r.reported.Store(c.Object.InvolvedObject.UID, true)
		}
	})
	r.StartPlugin(rig.Staged, "-stage")
	for range cap(r.bystanders) {
		r.bystanders <- r.Serve(r.Pod())
	}
	r.startAgent()

	faults := []fault{
		{"kill", 60, r.kill}, {"kill under a spared pod", 16, r.killSpared}, {"kill staged", 4, r.killStaged},
		{"stop", 40, r.stop}, {"unmount", 50, r.unmount}, {"pod churn", 27, r.churn}, {"API outage", 1, r.outage},
	}
	random := rand.New(rand.NewPCG(opts.Seed, 0))
	// A restart would hide a leak, so one agent sees the second half through.
	r.inject(random, opts.Faults/2, 24, append(faults, fault{"agent kill", 2, r.killAgent})...)
	r.inject(random, 1, 1, fault{"agent kill", 1, r.killAgent})
	r.inject(random, 1, 1, fault{"overflow", 1, r.overflow})
	r.inject(random, opts.Faults/6, 24, faults...)
	before := r.atRest()
	r.inject(random, opts.Faults-opts.Faults/2-opts.Faults/6-2, 24, faults...)
	r.expectNoGrowth(before, r.atRest())
	r.expectNoTaint(api, node.Name)
	r.checkBystanders()
	return r.verdict()
}

func (r *nodeRun) startAgent() {
	address := rig.FreeAddress()
	r.agent = rig.LaunchAgent(r.T, address, r.Binary, "run", "--node-name", r.Name, "--kubelet-dir", r.Dir, "--kubeconfig", r.proxy.Kubeconfig,
		"--listen-address", address, "--triggers", r.Trigger, "--scan-interval=250ms", "--probe-timeout=100ms")
	r.agent.Await("trigger is live")
}

func (r *nodeRun) atRest() rig.Usage {
	r.wait(func() bool { return r.agent.Metric("fusewatch_connections") == float64(cap(r.bystanders)) })
	// Probes and requests in flight hold descriptors for a moment.
	least := rig.UsageOf(r.agent.PID)
	for range 20 {
		r.proxy.CloseIdle()
		time.Sleep(100 * time.Millisecond)
		if now := rig.UsageOf(r.agent.PID); now.Descriptors < least.Descriptors {
			least = now
		}
	}
	return least
}

// checkBystanders tells a wrong deletion from the deletion of a pod whose daemon has ended by accident.
func (r *nodeRun) checkBystanders() {
	for range cap(r.bystanders) {
		if daemon := <-r.bystanders; daemon.Exited() {
			r.T.Errorf("the daemon of %s was to stay up, but exited with %d:\n%s", daemon.Path, daemon.Wait(), daemon.Output())
		}
	}
}

// end does what kubelet and a driver do when a pod goes.
func (r *nodeRun) end(pod *corev1.Pod, path string) {
	r.excuse(pod.UID)
	r.unmountPath(path)
	rig.Check(r.T, os.RemoveAll(r.Dir+"/pods/"+string(pod.UID)))
	r.Remove(pod)
}

func (r *nodeRun) unmountPath(path string) {
	if err := unix.Unmount(path, 0); err != nil {
		r.T.Logf("unmount %s: %v", path, err)
		r.count(func(n *Counts) { n.FailedUnmounts++ })
		rig.Check(r.T, unix.Unmount(path, unix.MNT_DETACH))
	}
}

func (r *nodeRun) kill(random *rand.Rand) {
	pod := r.PendingPod()
	daemon := r.Serve(pod)
	pause(random, 100*time.Millisecond)
	r.expectDeletion(daemon.Kill, pod.UID)
	r.end(pod, daemon.Path)
}

func (r *nodeRun) killSpared(random *rand.Rand) {
	pod := r.PendingPod(rig.Annotated("report"))
	daemon := r.Serve(pod)
	pause(random, 100*time.Millisecond)
	daemon.Kill()
	// Half of these unmount just as the agent probes, like a driver that ends its daemon first.
	if random.IntN(2) == 0 && !r.wait(func() bool { _, told := r.reported.Load(pod.UID); return told }) {
		r.count(func(n *Counts) { n.MissedDeaths++ })
	}
	r.end(pod, daemon.Path)
}

func (r *nodeRun) killStaged(random *rand.Rand) {
	volume := r.NewVolume(r.T, r.Namespace, rig.Staged, nil)
	claim := rig.With(rig.Claim(volume), rig.At("/data"))
	daemon, mounted, waiting := rig.Serve(r.T, nil, r.StagingPath(rig.Staged, volume)), r.Pod(claim), r.PendingPod(claim)
	path := r.VolumePath(mounted, rig.Staged, volume)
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
	daemon := r.Serve(pod)
	pause(random, 100*time.Millisecond)
	r.unmountPath(daemon.Path)
	r.wait(daemon.Exited)
	pause(random, 50*time.Millisecond)
	r.excuse(pod.UID)
	r.Remove(pod)
}

func (r *nodeRun) churn(random *rand.Rand) {
	pod := r.PendingPod()
	r.VolumePath(pod, rig.Direct, "data")
	pause(random, 50*time.Millisecond)
	r.excuse(pod.UID)
	r.Remove(pod)
}

func (r *nodeRun) outage(random *rand.Rand) {
	r.outageMu.Lock()
	defer r.outageMu.Unlock()
	r.proxy.Down()
	pause(random, time.Second)
	r.proxy.Up()
}

func (r *nodeRun) killAgent(random *rand.Rand) {
	r.agentMu.Lock()
	defer r.agentMu.Unlock()
	r.agent.Kill()
	pause(random, 200*time.Millisecond)
	r.startAgent()
}

// overflow loses a death in the trigger's full queue.
func (r *nodeRun) overflow(*rand.Rand) {
	pod := r.PendingPod()
	daemon := r.Serve(pod)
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
	// The loss shows only once the whole queue is read, which takes longer than a sabotaged agent is given for a death.
	rig.Within(r.T, max(r.Patience, rig.Patience), "the queue's overflow to show", func() bool { return r.agent.Metric("fusewatch_lost_events_total") > 0 })
}
