// Package soak is a seeded chaos run, and the checker that judges it. The
// checker knows only what the run did and what the API server and /proc show.
package soak

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Counts are what went wrong. In a good run, every one is zero.
type Counts struct {
	MissedDeaths, WrongDeletions, FailedUnmounts, LeftoverTaints int
	// Each of these is the growth beyond its allowance.
	Descriptors, Threads, MemoryKiB int
}

// Checker judges a run.
type Checker struct {
	t        rig.T
	pods     *rig.Pods
	patience time.Duration

	mu      sync.Mutex
	excused map[types.UID]time.Time
	done    map[string]int
	counts  Counts
}

func newChecker(t rig.T, pods *rig.Pods, patience time.Duration) *Checker {
	return &Checker{t: t, pods: pods, patience: patience, excused: map[types.UID]time.Time{}, done: map[string]int{}}
}

func (c *Checker) count(change func(*Counts)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.counts)
}

// excuse says that from now on, the pods' deletion is no mistake.
func (c *Checker) excuse(pods ...types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range pods {
		if _, ok := c.excused[uid]; !ok {
			c.excused[uid] = time.Now()
		}
	}
}

func (c *Checker) wait(condition func() bool) bool {
	for deadline := time.Now().Add(c.patience); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// expectDeletion does what must get the pods deleted, and waits for that.
func (c *Checker) expectDeletion(fault func(), pods ...types.UID) {
	c.excuse(pods...)
	fault()
	for _, uid := range pods {
		if !c.wait(func() bool { return !c.pods.Get(uid).Deleted.IsZero() }) {
			c.t.Logf("missed: pod %s", uid)
			c.count(func(n *Counts) { n.MissedDeaths++ })
		}
	}
}

func (c *Checker) expectNoTaint(api *rig.API, node string) {
	if !c.wait(func() bool { return !api.Tainted(c.t, node) }) {
		c.count(func(n *Counts) { n.LeftoverTaints++ })
	}
}

// expectNoGrowth compares an agent at rest after warming up with itself at rest at the end.
// Go keeps the threads that a burst needed, and its heap swings with the collector.
func (c *Checker) expectNoGrowth(before, after rig.Usage) {
	c.t.Logf("the agent at rest went from %d to %d descriptors, %d to %d threads, and %d to %d KiB of anonymous memory",
		before.Descriptors, after.Descriptors, before.Threads, after.Threads, before.AnonKiB, after.AnonKiB)
	c.count(func(n *Counts) {
		n.Descriptors += max(0, after.Descriptors-before.Descriptors-4)
		n.Threads += max(0, after.Threads-before.Threads-12)
		n.MemoryKiB += max(0, after.AnonKiB-before.AnonKiB*5/4-4<<10)
	})
}

// verdict ends the run.
func (c *Checker) verdict() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, pod := range c.pods.Where(func(p rig.PodHistory) bool { return !p.Deleted.IsZero() }) {
		if since, ok := c.excused[pod.UID]; !ok || pod.Deleted.Before(since) {
			c.t.Logf("wrongly deleted: pod %s", pod.Name)
			c.counts.WrongDeletions++
		}
	}
	c.t.Logf("faults: %v", c.done)
	c.t.Logf("%+v", c.counts)
	return c.counts
}

// fault is one kind of disturbance, and how often it comes.
type fault struct {
	name   string
	weight int
	inject func(*rand.Rand)
}

// inject runs a number of faults, several at a time. The seed fixes which they are and in what order they begin.
func (c *Checker) inject(random *rand.Rand, count, atOnce int, faults ...fault) {
	var deck []fault
	for _, f := range faults {
		for range f.weight {
			deck = append(deck, f)
		}
	}
	// Dealing from a shuffled deck gives even a short run every kind.
	var plan []fault
	for len(plan) < count {
		random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		plan = append(plan, deck...)
	}
	seed := random.Uint64()
	rig.InParallel(count, atOnce, func(i int) {
		plan[i].inject(rand.New(rand.NewPCG(seed, uint64(i))))
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.done[plan[i].name]++; (i+1)%1000 == 0 {
			fmt.Printf("%d of %d faults\n", i+1, count)
		}
	})
}

func pause(random *rand.Rand, longest time.Duration) {
	time.Sleep(time.Duration(random.Int64N(int64(longest))))
}
