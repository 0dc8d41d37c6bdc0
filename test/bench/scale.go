package main

import (
	"fmt"
	"net/http"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// fill gives the node pods, on that many connections of one daemon.
func (b *bed) fill(t rig.T, count, connections int) ([]*corev1.Pod, []string, *rig.Daemon) {
	pods, paths := make([]*corev1.Pod, count), make([]string, count)
	rig.InParallel(count, 8, func(i int) {
		pods[i] = b.Pod()
		paths[i] = b.VolumePath(pods[i], rig.Direct, "data")
	})
	t.Cleanup(func() { tearDown(t, paths) })
	daemon := rig.Serve(t, nil, paths[:connections]...)
	for _, path := range paths[connections:] {
		rig.Bind(t, daemon.Path, path)
	}
	return pods, paths, daemon
}

// tearDown does kubelet's part, without which each round would leave the next more volumes to look at.
func tearDown(t rig.T, paths []string) {
	for _, path := range paths {
		rig.TearDown(t, path)
	}
}

// killAll times the deletion of a node's pods, in turn by the agent and by hand. Each pod has some more binds of its mount.
func (b *bed) killAll(t rig.T, count, connections, binds, rounds int) (c rig.Comparison) {
	for round := range 2 * rounds {
		rig.Scope(t, func(t rig.T) {
			// With the agent stopped, it does not read a growing table thousands of times.
			b.agent.Pause()
			pods, paths, daemon := b.fill(t, count, connections)
			b.bindAgain(t, pods, paths, binds)
			b.agent.Signal(syscall.SIGCONT)
			b.agent.AwaitConnections(connections, "healthy")
			time.Sleep(2 * time.Second)
			started := time.Now()
			if round%2 == 0 {
				daemon.Signal(syscall.SIGKILL)
				c.Agent = append(c.Agent, b.lastDeletion(pods...).Sub(started))
			} else {
				rig.InParallel(count, 32, func(i int) { b.Do(t, http.MethodDelete, rig.PathOf(pods[i]), nil) })
				c.Floor = append(c.Floor, b.lastDeletion(pods...).Sub(started))
			}
			rig.InParallel(count, 8, func(i int) { b.Remove(pods[i]) })
		})
		b.agent.AwaitMetric(0, "fusewatch_connections")
		b.awaitQuiet(t)
	}
	return c
}

// bindAgain gives each pod subPaths of its volume.
func (b *bed) bindAgain(t rig.T, pods []*corev1.Pod, paths []string, binds int) {
	for i, pod := range pods {
		for n := range binds {
			path := fmt.Sprintf("%s/pods/%s/volume-subpaths/data/app/%d", b.Dir, pod.UID, n)
			rig.Bind(t, paths[i], path)
		}
	}
}

// awaitQuiet waits for the agent to have written a round's Events, which would slow the next one down.
func (b *bed) awaitQuiet(t rig.T) {
	rig.Eventually(t, "the agent's last request", func() bool {
		before := rig.PodAndNodeRequests(t, b.API)
		time.Sleep(time.Second)
		return rig.PodAndNodeRequests(t, b.API) == before
	})
}

const besideTheDeletes = "the same DELETEs, 32 at a time"

func burst(t rig.T) {
	const count, rounds = 250, 9
	b := newBed(t, rig.StartAPIServer(t))
	for _, connections := range []int{1, count} {
		c := b.killAll(t, count, connections, 0, rounds)
		row(fmt.Sprintf("%d pods on %d connection(s), to the last deletion", count, connections), besideTheDeletes, c, "p50 within 1.25x", ratio(c, 50) <= 1.25)
	}
}

// storm has every connection of a node die, each with a pod and ten mounts.
func storm(t rig.T) {
	const binds, rounds = 9, 3
	b := newBed(t, rig.StartAPIServer(t))
	small, large := b.killAll(t, 100, 100, binds, rounds), b.killAll(t, 1000, 1000, binds, rounds)
	row("100 pods and 1,000 mounts, all dying", besideTheDeletes, small, "none", true)
	row("1,000 pods and 10,000 mounts, all dying", besideTheDeletes, large, "no faster growth than the DELETEs", ratio(large, 50) <= ratio(small, 50))
}
