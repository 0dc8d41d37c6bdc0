package policy

import (
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

func TestHowLongAPodWaitsForItsDriver(t *testing.T) {
	const seaweed, juice = "seaweedfs-csi-driver", "csi.juicefs.com"
	follows, cutOff := VolumeMount{Propagation: FromHost}, VolumeMount{}
	for name, c := range map[string]struct {
		driver       string
		mounts       []VolumeMount
		mended, want time.Duration
	}{
		"with no sign of a repair":           {seaweed, []VolumeMount{cutOff}, 0, 45 * time.Second},
		"after an early step":                {seaweed, []VolumeMount{cutOff}, 10 * time.Second, 45 * time.Second},
		"after a late step":                  {seaweed, []VolumeMount{cutOff}, 44 * time.Second, 64 * time.Second},
		"while the steps never end":          {seaweed, []VolumeMount{cutOff}, time.Hour, 90 * time.Second},
		"if the repair propagates to it":     {juice, []VolumeMount{follows}, 0, 30 * time.Second},
		"if it misses one of its containers": {juice, []VolumeMount{follows, cutOff}, 0, 0},
		"if that is an init container":       {juice, []VolumeMount{follows, {DuringInit: true}}, 0, 30 * time.Second},
	} {
		n, f := newNode(0), faultOf(c.driver, fault.Dead)
		if f.Name = "data"; c.mended > 0 {
			f.Mended = death.Add(c.mended)
		}
		n.pod("pod", Pod{Owner: set, Volumes: []PodVolume{{Source: Source{Kind: fault.CSI, Name: "data"}, Mounts: c.mounts}}}, f)
		got := n.Plan().Cases["pod"].Verdict
		if c.want == 0 && got.Action != Delete || c.want > 0 && (got.Reason != DriverRepair || got.Until.Sub(death) != c.want) {
			t.Errorf("%s: got %+v, want a wait of %v", name, got, c.want)
		}
	}
}

// peer adds a user of JuiceFS's dead connection. A repaired one has no fault left.
func (n *node) peer(name string, pod Pod, propagation Propagation, repaired bool) {
	pod.Volumes = []PodVolume{{Source: Source{Kind: fault.CSI, Name: "data"}, Mounts: []VolumeMount{{Propagation: propagation}}}}
	f := faultOf("csi.juicefs.com", fault.Dead)
	if f.Name, f.Pod, f.ID = "data", fault.PodUID(name), 1; !repaired {
		n.pod(name, pod, f)
		return
	}
	n.pod(name, pod)
	n.Snapshot.Overlays = append(n.Snapshot.Overlays, fault.Overlay{Condition: f.Condition, Uses: []fault.Use{f.Use}})
}

func TestThePeersOfARepairGetOneDecision(t *testing.T) {
	owned, orphan := Pod{Owner: set}, Pod{}
	for name, c := range map[string]struct {
		after       time.Duration
		peer        Pod
		propagation Propagation
		repaired    bool
		want        Reason
		deleted     int
	}{
		"a peer that may be repaired goes along": {0, owned, FromHost, false, MountDead, 2},
		"so does one that has been":              {0, owned, FromHost, true, MountDead, 2},
		"a spared one that may be is waited for": {0, orphan, FromHost, false, DriverRepair, 0},
		"but not beyond the wait":                {time.Minute, orphan, FromHost, false, MountDead, 1},
		"a spared one keeps its repair":          {time.Hour, orphan, FromHost, true, SharedRepair, 0},
		"a spared one that no repair can get to": {0, orphan, NoPropagation, false, MountDead, 1},
		"a terminating one has nothing to lose":  {0, Pod{Deadline: death}, FromHost, true, MountDead, 1},
	} {
		n := newNode(c.after)
		n.peer("cut-off", owned, NoPropagation, false)
		n.peer("peer", c.peer, c.propagation, c.repaired)
		plan, deleted := n.Plan(), 0
		for _, w := range plan.Work {
			deleted += len(w.Cases)
		}
		if got := plan.Cases["cut-off"].Verdict; got.Reason != c.want || deleted != c.deleted || len(plan.Work) > 1 {
			t.Errorf("%s: got %+v, and %d deletions in %d pieces of work", name, got, deleted, len(plan.Work))
		}
	}
}

func TestARepairedPodHasNoOutcomeWhileAPeerIsUndecided(t *testing.T) {
	n := newNode(time.Second)
	n.peer("waiting", Pod{Owner: set}, FromHost, false)
	n.peer("repaired", Pod{Owner: set}, FromHost, true)
	if plan := n.Plan(); plan.Cases["repaired"] == nil || plan.Cases["repaired"].Verdict.Action != Wait || len(plan.Work) > 0 {
		t.Errorf("got %+v, and the work %+v", plan.Cases["repaired"], plan.Work)
	}
	n.Snapshot.Faults = nil
	if plan := n.Plan(); len(plan.Cases) > 0 {
		t.Errorf("once all are repaired, the cases are %+v", plan.Cases)
	}
}

func TestPeersWithOtherFaults(t *testing.T) {
	onStaging := func(n *node, name string) {
		n.stage(fault.DeadShared)
		s, f := n.Snapshot.Stagings[staged], faultOf("d", fault.Dead)
		s.Pods, f.Pod, f.ID, f.Volume, f.Supply = []fault.PodUID{fault.PodUID(name)}, fault.PodUID(name), 9, staged, fault.DeadShared
		n.Snapshot.Stagings[staged], n.Snapshot.Faults = s, append(n.Snapshot.Faults, f)
	}
	for name, c := range map[string]struct {
		arrange  func(*node)
		replaced string
	}{
		"a repaired pod that hangs on another volume goes along": {func(n *node) {
			n.peer("a", Pod{Owner: set}, NoPropagation, false)
			n.peer("b", Pod{Owner: set}, FromHost, true)
			hung := faultOf("d", fault.Hung)
			hung.Pod, hung.ID = "b", 9
			n.Snapshot.Faults = append(n.Snapshot.Faults, hung)
		}, "a b"},
		"a restage that may be held up takes no working peer": {func(n *node) {
			n.peer("a", Pod{Owner: set}, FromHost, true)
			n.peer("b", Pod{Owner: set}, FromHost, true)
			onStaging(n, "a")
		}, ""},
		"a spared user of a staged volume keeps its repair": {func(n *node) {
			n.peer("a", Pod{Owner: set}, NoPropagation, false)
			n.peer("b", Pod{}, FromHost, true)
			onStaging(n, "b")
		}, ""},
	} {
		n := newNode(time.Minute)
		c.arrange(n)
		var replaced []string
		for _, w := range n.Plan().Work {
			for _, c := range w.Cases {
				if w.Kind == Replace {
					replaced = append(replaced, c.Pod.Name)
				}
			}
		}
		if strings.Join(replaced, " ") != c.replaced {
			t.Errorf("%s: %q are replaced", name, replaced)
		}
	}
}

func TestARepairOnTopDoesNotEndTheWaitForADriverThatMayReachAll(t *testing.T) {
	n := newNode(time.Second)
	n.Config.DriverSettings["csi.juicefs.com"] = profile.Profile{Wait: time.Minute, Reach: profile.All}
	n.peer("cut-off", Pod{Owner: set}, NoPropagation, false)
	n.peer("repaired", Pod{Owner: set}, FromHost, true)
	if work := n.Plan().Work; len(work) > 0 {
		t.Errorf("during the wait, the work is %+v", work)
	}
	n.Snapshot.Surveyed = death.Add(time.Minute)
	if work := n.Plan().Work; len(work) != 1 || len(work[0].Cases) != 2 {
		t.Errorf("after the wait, the work is %+v", work)
	}
}
