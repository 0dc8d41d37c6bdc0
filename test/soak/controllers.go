package soak

import (
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// controllers stand in for a plot's ReplicaSets and for the scheduler, and drive its kubelet.
type controllers struct {
	run     *nodeRun
	kubelet *kubelet
	shapes  []shape
	created []rig.Log[*corev1.Pod] // by workload
	onNode  []*podState
	removed atomic.Bool
}

func (r *nodeRun) deploy(p plot) *deployment {
	volume := r.NewVolume(r.T, r.Namespace, p.driver.name, p.driver.attributes())
	c := &controllers{
		run: r, shapes: p.shapes, created: make([]rig.Log[*corev1.Pod], len(p.shapes)),
		kubelet: &kubelet{Node: r.Node, ctx: r.ctx, plugin: r.plugins[p.driver.name], driver: p.driver, volume: volume, root: r.containerRoot, guarded: r.unguarded.RLocker()},
	}
	r.controllers.Go(func() {
		for r.ctx.Err() == nil && !c.reconcile() {
			time.Sleep(50 * time.Millisecond)
		}
	})
	return &deployment{volume: volume, pods: c.pods, remove: func() { c.removed.Store(true) }}
}

func (c *controllers) pods(workload int) (all []rig.PodHistory) {
	for _, pod := range c.created[workload].All() {
		history := c.run.pods.Get(pod.UID)
		if history.Pod == nil {
			history.Pod = pod // the watch has yet to show it
		}
		all = append(all, history)
	}
	return all
}

func (c *controllers) deleted(pod *corev1.Pod) bool { return !c.run.pods.Get(pod.UID).Deleted.IsZero() }

// reconcile reports whether there is nothing left to do. As in a cluster, a replacement arrives before the old pod is unpublished.
func (c *controllers) reconcile() (done bool) {
	removed := c.removed.Load()
	if !removed {
		c.replace()
	}
	c.onNode = slices.DeleteFunc(c.onNode, func(p *podState) bool {
		switch {
		case c.deleted(p.Pod):
			return c.kubelet.stop(p)
		case removed:
			c.run.Do(c.run.T, http.MethodDelete, rig.PathOf(p.Pod), nil)
		default:
			c.kubelet.start(p)
		}
		return false
	})
	return len(c.onNode) == 0 && c.kubelet.release() && removed
}

func (c *controllers) replace() {
	for i, shape := range c.shapes {
		options := shape.options(c.kubelet.volume)
		// The first pod does not wait for the taint, which is about other volumes.
		if earlier := c.created[i].All(); len(earlier) > 0 {
			if tainted, _ := c.run.taint.state(); !c.deleted(earlier[len(earlier)-1]) || tainted {
				continue
			}
			options = append(options, func(p *corev1.Pod) { p.OwnerReferences = earlier[0].OwnerReferences })
		}
		pod := c.run.PendingPod(append([]rig.PodOption{func(p *corev1.Pod) { p.Spec.Containers[0].Args = []string{"app"} }}, options...)...)
		c.created[i].Add(pod)
		c.onNode = append(c.onNode, &podState{Pod: pod, shape: shape})
	}
}
