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
func (b *bed) fill(t rig.T, count, connections int) ([]*corev1.Pod, *rig.Daemon) {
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
	return pods, daemon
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
				pods, daemon := b.fill(t, count, connections)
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

type idleCost struct {
	startUp, cpu time.Duration
	pssMiB       float64
	requests     int
}

func idle(t rig.T) {
	api := rig.StartAPIServer(t)
	var small, large idleCost
	rig.Scope(t, func(t rig.T) { small = measureIdle(t, api, 100) })
	rig.Scope(t, func(t rig.T) { large = measureIdle(t, api, 1000) })
	linear := large.pssMiB <= 10*small.pssMiB && large.cpu <= 10*small.cpu && large.startUp <= 10*small.startUp
	for _, r := range []struct {
		pods int
		idleCost
		target string
		met    bool
	}{
		{100, small, "36 MiB, 60 ms, no request", small.pssMiB <= 36 && small.cpu <= 60*time.Millisecond && small.requests == 0},
		{1000, large, "at most ten times that", linear && large.requests == 0},
	} {
		fmt.Printf("| %d | %.1f MiB | %s ms | %s ms | %d | %s: %s |\n", r.pods, r.pssMiB, ms(r.cpu), ms(r.startUp), r.requests, r.target, outcome(r.met))
	}
}

func measureIdle(t rig.T, api *rig.API, count int) (cost idleCost) {
	b := &bed{Node: rig.NewNode(t, api)}
	b.fill(t, count, count)
	rig.Write(t, b.Dir+"/config.yaml", "version: 1")
	started := time.Now()
	agent := b.StartAgent(api.Kubeconfig, "--config", b.Dir+"/config.yaml")
	agent.AwaitConnections(count, "healthy")
	cost.startUp = time.Since(started)
	time.Sleep(10 * time.Second)

	// Two minutes take in one of the collections that Go forces. The probes and scrapes are a cluster's.
	const minutes = 2
	before, requests := rig.UsageOf(agent.PID), rig.PodAndNodeRequests(t, api)
	for tick := range 6 * minutes {
		if agent.Get("/readyz"); tick%3 == 0 {
			agent.Get("/healthz")
			agent.Get("/metrics")
		}
		time.Sleep(10 * time.Second)
	}
	after := rig.UsageOf(agent.PID)
	cost.cpu, cost.pssMiB, cost.requests = (after.CPU-before.CPU)/minutes, float64(after.PSSKiB)/1024, rig.PodAndNodeRequests(t, api)-requests
	return cost
}
