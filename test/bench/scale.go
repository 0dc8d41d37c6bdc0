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

func burst(t rig.T) {
	const count, rounds = 250, 9
	b := newBed(t, rig.StartAPIServer(t))
	for _, connections := range []int{1, count} {
		var c rig.Comparison
		for round := range 2 * rounds {
			rig.Scope(t, func(t rig.T) {
				pods, _, daemon := b.fill(t, count, connections)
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
		}
		row(fmt.Sprintf("%d pods on %d connection(s), to the last deletion", count, connections), "the same DELETEs, 32 at a time", c, "p50 within 1.25x", ratio(c, 50) <= 1.25)
	}
}
