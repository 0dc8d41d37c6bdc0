package soak

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

// patience outlasts kubelet's longest back-off for a volume, after a reboot or a series of short-lived agents.
const patience = 4 * time.Minute

// shortPatience is for what a sabotaged agent will never do.
const shortPatience = 5 * time.Second

// checker judges a run.
type checker struct {
	t      rig.T
	api    *rig.API
	pods   *rig.Pods
	host   *host
	events *events
	taint  *taint
	// expected are the counts that a sabotage is to raise. They are not waited for with full patience.
	expected []count

	mu       sync.Mutex
	excused  map[types.UID]time.Time
	findings map[finding]int
	tally    map[string]int // of what the run has done and seen
}

type finding struct {
	count count
	what  string
}

func newChecker(t rig.T, api *rig.API, node, namespace string, h *host) *checker {
	c := &checker{
		t: t, api: api, host: h,
		pods: rig.WatchPods(t, api, rig.In(namespace, "pods?")), events: watchEvents(t, api, namespace), taint: watchTaint(t, api, node),
		excused: map[types.UID]time.Time{}, findings: map[finding]int{}, tally: map[string]int{},
	}
	rig.Flood(t, func() {
		c.checkDisk()
		time.Sleep(250 * time.Millisecond)
	})
	return c
}

// found counts something once, however often it is seen.
func (c *checker) found(n count, format string, args ...any) {
	c.add(finding{n, fmt.Sprintf(format, args...)}, 1)
}

func (c *checker) add(f finding, amount int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if amount > 0 && c.findings[f] == 0 {
		c.findings[f] = amount
		c.t.Logf("%s %v: %s", time.Now().Format("15:04:05.000"), f.count, f.what)
	}
}

func (c *checker) note(what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tally[what]++
}

// excuse says that a deletion of the pods is no mistake from some time on.
func (c *checker) excuse(since time.Time, pods ...types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, uid := range pods {
		if earlier, ok := c.excused[uid]; !ok || since.Before(earlier) {
			c.excused[uid] = since
		}
	}
}

// wait waits for a condition. If that does not come, the caller raises one of the counts.
func (c *checker) wait(condition func() bool, otherwise ...count) bool {
	if slices.ContainsFunc(otherwise, func(n count) bool { return slices.Contains(c.expected, n) }) {
		return waitFor(shortPatience, condition)
	}
	return waitFor(patience, condition)
}

// awaitNone waits until nothing is owed, and counts what still is. Only the expected counts are cut short.
func (c *checker) awaitNone(owed func() []finding) {
	var left []finding
	began := time.Now()
	waitFor(patience, func() bool {
		left = owed()
		allExpected := !slices.ContainsFunc(left, func(f finding) bool { return !slices.Contains(c.expected, f.count) })
		return len(left) == 0 || allExpected && time.Since(began) > shortPatience
	})
	for _, f := range left {
		c.add(f, 1)
	}
}

func waitFor(limit time.Duration, condition func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := 10 * time.Millisecond; !condition(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// expectDeletion does what must get the pods deleted, and waits for that.
func (c *checker) expectDeletion(fault func(), pods ...types.UID) {
	c.excuse(time.Now(), pods...)
	fault()
	for _, uid := range pods {
		if !c.wait(func() bool { return !c.pods.Get(uid).Deleted.IsZero() }, missedDeaths) {
			c.found(missedDeaths, "pod %s was not deleted", uid)
		}
	}
}

func (c *checker) lastingUsage(agent int) (usage rig.Usage) {
	rig.Eventually(c.t, "the agent to have no job, and a spare helper", func() (atRest bool) {
		usage, atRest = rig.LastingUsageOf(agent)
		return atRest
	})
	return usage
}

// expectNoGrowth compares an agent at rest after warming up with itself at rest at the end.
// Go keeps the threads that a burst needed, and its heap swings with the collector.
func (c *checker) expectNoGrowth(before, after rig.Usage) {
	c.t.Logf("the agent at rest went from %d to %d descriptors, %d to %d threads, and %d to %d KiB of anonymous memory",
		before.Descriptors, after.Descriptors, before.Threads, after.Threads, before.AnonKiB, after.AnonKiB)
	const what = "the agent has grown"
	c.add(finding{descriptors, what}, after.Descriptors-before.Descriptors-4)
	c.add(finding{threads, what}, after.Threads-before.Threads-12)
	c.add(finding{memoryKiB, what}, after.AnonKiB-before.AnonKiB*5/4-4<<10)
}

func (c *checker) checkDisk() {
	for _, path := range c.host.mountPoints() {
		if c.host.hasFilesBeneath(path) {
			c.found(diskWrites, "there are files beneath %s", path)
		}
	}
	for _, file := range c.host.setAside() {
		c.found(diskWrites, "%s has been set aside", file)
	}
}

// expectNoSeal waits until none of some mount points is immutable.
func (c *checker) expectNoSeal(concerns func(path string) bool) {
	c.awaitNone(func() []finding { return c.seals(concerns) })
}

func (c *checker) seals(concerns func(path string) bool) (left []finding) {
	for _, path := range c.host.immutable(concerns) {
		left = append(left, finding{immutableDirectories, path})
	}
	return left
}

// expectNothingLeft waits for the mounts and the daemons of volumes that no pod has any longer to go.
func (c *checker) expectNothingLeft(concerns func(path string) bool) {
	c.awaitNone(func() (left []finding) {
		now := c.host.censusAfter(time.Now())
		for _, m := range now.mounts {
			if concerns(m.Mountpoint) {
				left = append(left, finding{leakedMounts, m.FSType + " is left at " + m.Mountpoint})
			}
		}
		for _, d := range now.daemons {
			if concerns(d.source + "/") {
				left = append(left, finding{leakedDaemons, fmt.Sprint("process ", d.pid, " still serves ", d.source)})
			}
		}
		return append(left, c.seals(concerns)...)
	})
}

// verdict ends the run. Every pod of the run must have been removed.
func (c *checker) verdict() Counts {
	if !c.wait(func() bool { on, _ := c.taint.state(); return !on }, leftoverTaints) {
		c.found(leftoverTaints, "the node is still tainted")
	}
	c.expectNothingLeft(func(path string) bool { return c.host.isVolumePath(path) || strings.HasPrefix(path, c.host.data+"/") })
	c.checkDisk()
	c.checkDeletions()
	c.checkOutcomes()
	failures, _ := filepath.Glob(c.host.shared + "/unmount-failed-*")
	for _, file := range failures {
		c.found(failedUnmounts, "%s", strings.TrimSpace(rig.Read(c.t, file)))
	}
	return c.counts()
}

func (c *checker) counts() (counts Counts) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for f, amount := range c.findings {
		counts[f.count] += amount
	}
	c.t.Logf("done and seen: %v", c.tally)
	c.t.Logf("%v", counts)
	return counts
}

func (c *checker) checkDeletions() {
	for _, pod := range c.pods.Where(func(p rig.PodHistory) bool { return !p.Deleted.IsZero() }) {
		c.mu.Lock()
		since, ok := c.excused[pod.UID]
		c.mu.Unlock()
		if !ok || pod.Deleted.Before(since) {
			c.found(wrongDeletions, "pod %s, with the annotations %v", pod.Name, pod.Annotations)
		}
	}
}
