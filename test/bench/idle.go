package main

import (
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

// cost is what an agent and its helpers take while nothing changes.
type cost struct {
	startUp, cpu time.Duration
	pssMiB       float64
	requests     int
}

// idle measures a node on which all is well, and the same node with one dead mount whose pod is spared.
// Its processes stay until the sandbox ends, so nothing else can be measured after it.
func idle(t rig.T) {
	b := &bed{Node: rig.NewNode(t, rig.StartAPIServer(t))}
	var small cost
	running := 0
	for _, count := range []int{100, 1000} {
		b.runPods(t, count-running)
		running = count
		started := time.Now()
		b.agent = b.StartAgent(b.Kubeconfig)
		b.agent.AwaitConnections(count, "healthy")
		startUp := time.Since(started)
		well := b.measureCost()
		if well.startUp = startUp; small == (cost{}) {
			small = well
			printCost(count, "all is well", well, "36 MiB, 60 ms, no request", well.pssMiB <= 36 && well.cpu <= 60*time.Millisecond && well.requests == 0)
		} else {
			linear := well.pssMiB <= 10*small.pssMiB && well.cpu <= 10*small.cpu && well.startUp <= 10*small.startUp
			printCost(count, "all is well", well, "at most ten times the small node's", linear && well.requests == 0)
		}
		for _, driver := range []string{rig.Direct, rig.Staged} {
			broken := b.measureSpared(driver == rig.Staged)
			times := float64(broken.cpu) / float64(well.cpu)
			printCost(count, fmt.Sprintf("a spared pod's %s mount is dead (%.2fx)", volumeKinds[driver], times), broken, "within 1.5x", times <= 1.5)
		}
		b.agent.Stop()
	}
}

func printCost(pods int, state string, c cost, target string, met bool) {
	fmt.Printf("| %d | %s | %.1f MiB | %s ms | %s ms | %d | %s: %s |\n", pods, state, c.pssMiB, ms(c.cpu), ms(c.startUp), c.requests, target, outcome(met))
}

// runPods gives each pod a connection, and a container with five processes.
func (b *bed) runPods(t rig.T, count int) {
	// The shell opens /dev/null for each job.
	const fourMore = `/busybox mkdir /dev; : >/dev/null; for _ in 1 2 3; do /busybox sleep 9999 & done; echo ready; exec /busybox sleep 9999`
	pods, paths, _ := b.fill(t, count, count)
	rig.InParallel(count, 4, func(i int) { b.Enter(pods[i], b.StartContainer(pods[i], paths[i], "/data"), fourMore) })
}

func (b *bed) measureSpared(staged bool) cost {
	v := b.StartVolume(staged)
	user := v.User(rig.Annotated("report"))
	time.Sleep(time.Second)
	v.Kill()
	b.AwaitEvent(b.T, b.Namespace, user.UID, "FusePodSpared")
	broken := b.measureCost()
	user.Container.Kill()
	if rig.TearDown(b.T, user.Target); staged {
		rig.TearDown(b.T, v.Staging)
	}
	b.Remove(user.Pod)
	return broken
}

func (b *bed) measureCost() cost {
	time.Sleep(15 * time.Second)
	// Two minutes take in one of the collections that Go forces. The probes and scrapes are a cluster's.
	const minutes = 2
	before, requests := rig.UsageOf(b.agent.PID), rig.PodAndNodeRequests(b.T, b.API)
	for tick := range 6 * minutes {
		if b.agent.Get("/readyz"); tick%3 == 0 {
			b.agent.Get("/healthz")
			b.agent.Get("/metrics")
		}
		time.Sleep(10 * time.Second)
	}
	after := rig.UsageOf(b.agent.PID)
	return cost{cpu: (after.CPU - before.CPU) / minutes, pssMiB: float64(after.PSSKiB) / 1024, requests: rig.PodAndNodeRequests(b.T, b.API) - requests}
}
