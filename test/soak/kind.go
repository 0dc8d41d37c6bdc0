package soak

import (
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

type kindRun struct {
	*rig.Scene
	*Checker
	agentMu, outageMu sync.Mutex
	bystanders        chan string // their volumes
}

// InKind runs against the chart on a one-node cluster. A death counts as missed unless it is healed.
func InKind(t rig.T, kind *rig.Kind, seed uint64, count int) Counts {
	scene := kind.NewScene(t, kind.Nodes[0])
	r := &kindRun{Scene: scene, Checker: newChecker(t, scene.Pods, rig.Patience), bystanders: make(chan string, 2)}
	for _, driver := range []string{rig.Direct, rig.Staged} {
		volume := r.Volume(driver)
		r.Deployment(1, rig.UsingClaim(volume)).AwaitWorking(nil, volume)
		r.bystanders <- volume
	}
	faults := []fault{
		{"kill", 14, r.kill(rig.Direct)}, {"kill staged", 6, r.kill(rig.Staged)}, {"stop", 8, r.stop},
		{"pod churn and unmount", 8, r.churn}, {"API outage", 2, r.outage},
	}
	random := rand.New(rand.NewPCG(seed, 0))
	r.inject(random, count/2, 4, append(faults, fault{"agent kill", 2, r.killAgent})...)
	r.inject(random, count/4, 4, faults...)
	before := r.atRest()
	r.inject(random, count-count/2-count/4, 4, faults...)
	r.expectNoGrowth(before, r.atRest())
	r.expectNoTaint(r.API, r.Node)
	failures, _ := filepath.Glob(kind.Shared + "/unmount-failed-*")
	r.count(func(n *Counts) { n.FailedUnmounts = len(failures) })
	return r.verdict()
}

func (r *kindRun) atRest() rig.Usage {
	r.wait(func() bool {
		return rig.SumMetric(r.Metrics(r.T, r.Node), "fusewatch_connections") == float64(cap(r.bystanders))
	})
	return rig.UsageOf(rig.FindProcess(r.T, "/usr/local/bin/fusewatch run"))
}

func uids(pods []rig.PodHistory) (all []types.UID) {
	for _, pod := range pods {
		all = append(all, pod.UID)
	}
	return all
}

func (r *kindRun) remove(w *rig.Workload) {
	r.excuse(uids(w.History())...)
	r.Do(r.T, http.MethodDelete, w.Path, nil)
}

func (r *kindRun) kill(driver string) func(*rand.Rand) {
	return func(random *rand.Rand) {
		volume := r.Volume(driver)
		w := r.Deployment(1+random.IntN(2), rig.UsingClaim(volume))
		old := w.AwaitWorking(nil, volume)
		r.expectDeletion(func() { r.Kill(r.T, r.Node, volume) }, uids(old)...)
		w.AwaitWorking(old, volume)
		// A replacement that landed on the dead staging mount was right to go; one that has worked was not.
		r.mu.Lock()
		for _, pod := range w.History() {
			if _, ok := r.excused[pod.UID]; !ok && driver == rig.Staged && !pod.Deleted.IsZero() && r.FirstUse(volume, pod.UID).IsZero() {
				r.excused[pod.UID] = pod.Seen
			}
		}
		r.mu.Unlock()
		r.remove(w)
	}
}

func (r *kindRun) stop(random *rand.Rand) {
	volume := <-r.bystanders
	daemon := r.Daemons(r.T, r.Node, volume)
	r.Signal(r.T, r.Node, syscall.SIGSTOP, daemon)
	pause(random, 3*time.Second)
	r.Signal(r.T, r.Node, syscall.SIGCONT, daemon)
	r.bystanders <- volume
}

func (r *kindRun) churn(random *rand.Rand) {
	volume := r.Volume([]string{rig.Direct, rig.Staged}[random.IntN(2)])
	w := r.Deployment(1, rig.UsingClaim(volume))
	w.AwaitWorking(nil, volume)
	r.remove(w)
}

func (r *kindRun) outage(random *rand.Rand) {
	r.outageMu.Lock()
	defer r.outageMu.Unlock()
	server := r.Exec(r.T, r.Node, "pgrep -x kube-apiserver")
	r.Signal(r.T, r.Node, syscall.SIGSTOP, server)
	pause(random, 4*time.Second)
	r.Signal(r.T, r.Node, syscall.SIGCONT, server)
}

func (r *kindRun) killAgent(*rand.Rand) {
	r.agentMu.Lock()
	defer r.agentMu.Unlock()
	pod := r.Agent(r.T, r.Node)
	r.Signal(r.T, r.Node, syscall.SIGKILL, r.Exec(r.T, r.Node, "pgrep -f '^/usr/local/bin/fusewatch run'"))
	// A new pod, since kubelet would restart the container ever more slowly.
	r.Do(r.T, http.MethodDelete, rig.PathOf(pod), nil)
	rig.Eventually(r.T, "the new agent", func() bool { return rig.SumMetric(r.Metrics(r.T, r.Node), "fusewatch_ready") == 1 })
}
