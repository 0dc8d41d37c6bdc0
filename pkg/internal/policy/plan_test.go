package policy

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

var (
	death  = time.Unix(1000, 0)
	staged = fault.Volume{Driver: "d", Handle: "staged"}
	set    = Owner{APIVersion: "apps/v1", Kind: "ReplicaSet", UID: "set"}
	job    = Owner{APIVersion: "batch/v1", Kind: "Job", UID: "job"}
)

type podList map[fault.PodUID]*Pod

func (l podList) Get(key fault.PodUID) *Pod { return l[key] }
func (l podList) All() []*Pod               { return slices.Collect(maps.Values(l)) }

// node builds a situation, which is looked at some time after a death.
type node struct {
	Situation
	pods podList
}

func newNode(after time.Duration) *node {
	n := &node{pods: podList{}}
	n.Situation = Situation{
		Now: death.Add(after), Config: config.Default(), Pods: n.pods,
		Claims: map[Claim]Answer[Source]{}, Jobs: map[string]Answer[JobRule]{}, Progress: map[fault.Volume]Progress{},
		Snapshot: &fault.Snapshot{
			Surveyed: death.Add(after), SeesContainers: true, Stagings: map[fault.Volume]fault.Staging{},
			Drivers: map[string]fault.Driver{"d": {State: fault.DriverUp}},
		},
	}
	n.Config.Repair = config.RepairNever // newRepairingNode has the other settings
	return n
}

func (n *node) pod(name string, pod Pod, faults ...fault.Fault) {
	pod.Namespace, pod.Name, pod.Key, pod.Started = "ns", name, fault.PodUID(name), !pod.Pending
	n.pods[pod.Key] = &pod
	for i, f := range faults {
		f.Pod, f.ID = pod.Key, uint64(i+1)
		n.Snapshot.Faults = append(n.Snapshot.Faults, f)
	}
}

func faultOf(driver string, state fault.State) fault.Fault {
	return fault.Fault{
		Use: fault.Use{Kind: fault.CSI, Volume: fault.Volume{Driver: driver}}, Where: fault.OnHost, Supply: fault.Fresh,
		Condition: fault.Condition{State: state, Noticed: death},
	}
}

func (n *node) stage(supply fault.Supply) {
	n.Snapshot.Stagings[staged] = fault.Staging{Volume: staged, Supply: supply, Condition: fault.Condition{State: fault.Dead, Noticed: death}}
	n.Claims[Claim{"ns", "data"}] = Answer[Source]{Value: Source{Kind: fault.CSI, Volume: staged}, Known: true}
}

// user adds a pod that claims the staged volume. Unless it is Pending it has that mounted, in the given state.
func (n *node) user(name string, pod Pod, state fault.State) {
	pod.Volumes = append(pod.Volumes, PodVolume{Claim: "data"})
	if pod.Pending {
		n.pod(name, pod)
		return
	}
	s := n.Snapshot.Stagings[staged]
	s.Pods = append(s.Pods, fault.PodUID(name))
	if n.Snapshot.Stagings[staged] = s; state == fault.Healthy {
		n.pod(name, pod)
		return
	}
	f := faultOf("d", state)
	f.Volume, f.Supply = staged, s.Supply
	n.pod(name, pod, f)
}

func TestTheVerdictOnOnePod(t *testing.T) {
	plain, juice, hung, excluded := faultOf("d", fault.Dead), faultOf("csi.juicefs.com", fault.Dead), faultOf("d", fault.Hung), faultOf("x", fault.Dead)
	down, missing, unsure, plug := faultOf("down", fault.Dead), faultOf("d", fault.Missing), plain, juice
	unsure.Supply, plug.Plug = fault.SupplyUnknown, true
	faults := func(all ...fault.Fault) []fault.Fault { return all }
	for name, c := range map[string]struct {
		pod       Pod
		faults    []fault.Fault
		job       JobRule
		seenAfter time.Duration
		want      Reason
	}{
		"a dead volume":                                   {Pod{Owner: set}, faults(plain), 0, -time.Hour, MountDead},
		"a hung one":                                      {Pod{Owner: set}, faults(hung), 0, time.Hour, NotDead},
		"a hung one and a dead one":                       {Pod{Owner: set}, faults(hung, plain), 0, 0, MountDead},
		"an excluded one and a dead one":                  {Pod{Owner: set}, faults(excluded, plain), 0, 0, MountDead},
		"a dead one and a plain directory":                {Pod{Owner: set}, faults(plain, missing), 0, guardTime, PlainDirectory},
		"a plain directory that the guard may yet see to": {Pod{Owner: set}, faults(plain, missing), 0, 0, LookingUp},
		"an unknown supply":                               {Pod{Owner: set}, faults(plain, unsure), 0, time.Hour, LookingUp},
		"a driver that is down":                           {Pod{Owner: set}, faults(plain, down), 0, 0, DriverDown},
		"no look since the driver's wait":                 {Pod{Owner: set}, faults(juice), 0, 29 * time.Second, DriverRepair},
		"a look after the driver's wait":                  {Pod{Owner: set}, faults(juice), 0, 30 * time.Second, MountDead},
		"no driver repairs a plug":                        {Pod{Owner: set}, faults(plug), 0, 0, MountDead},
		"only one of two can be repaired":                 {Pod{Owner: set}, faults(juice, plain), 0, 0, MountDead},
		"a Job that may be finishing":                     {Pod{Owner: job, RunsToCompletion: true}, faults(plain), JobIgnoresDisruption, 9 * time.Second, MayFinish},
		"a Job that is still running":                     {Pod{Owner: job, RunsToCompletion: true}, faults(plain), JobIgnoresDisruption, 10 * time.Second, MountDead},
		"a Job that has not started":                      {Pod{Owner: job, RunsToCompletion: true, Pending: true}, faults(plain), JobIgnoresDisruption, 0, MountDead},
		"a Job whose policy is not yet known":             {Pod{Owner: job}, faults(plain), JobUnknown, 0, LookingUp},
		"a Job that would fail":                           {Pod{Owner: job}, faults(plain), JobCountsFailure, 0, JobWouldFail},
		"a ReplicationController":                         {Pod{Owner: Owner{APIVersion: "v1", Kind: "ReplicationController"}}, faults(plain), 0, 0, MountDead},
		"an opted-in pod on an excluded driver":           {Pod{Annotation: AnnotationDelete}, faults(excluded), 0, 0, DriverExcluded},
	} {
		n := newNode(c.seenAfter)
		n.Config.Drivers.Exclude, n.Snapshot.Drivers["down"] = []string{"x"}, fault.Driver{State: fault.DriverDown}
		n.pod("pod", c.pod, c.faults...)
		n.Jobs[n.pods["pod"].Workload()] = Answer[JobRule]{Value: c.job, Known: c.job != JobUnknown}
		plan := n.Plan()
		if got := plan.Cases["pod"].Verdict; got.Reason != c.want || (len(plan.Work) == 1) != (c.want == MountDead) {
			t.Errorf("%s: got %+v and %d pieces of work, want %s", name, got, len(plan.Work), c.want)
		}
	}
}

func TestRestageWaitsForTerminatingUsersWithinLimits(t *testing.T) {
	for graceLeft, want := range map[time.Duration]Verdict{
		time.Second:      {Action: Delete, Until: death.Add(time.Minute)},
		80 * time.Second: {Action: Delete, Until: death.Add(110 * time.Second)},
		5 * time.Minute:  {Action: Spare, Until: death.Add(210 * time.Second)},
		-time.Minute:     {Action: Spare},
	} {
		n := newNode(0)
		n.stage(fault.DeadShared)
		n.user("living", Pod{Owner: set, Grace: 30 * time.Second}, fault.Dead)
		n.user("leaving", Pod{Deadline: death.Add(graceLeft)}, fault.Dead)
		if got := n.Plan().Cases["living"].Verdict; got.Action != want.Action || !got.Until.Equal(want.Until) {
			t.Errorf("with %v of grace left: got %+v, want %+v", graceLeft, got, want)
		}
	}
}

func TestWhenAStagedVolumeIsRestaged(t *testing.T) {
	owned, pending, leaving := Pod{Owner: set}, Pod{Owner: set, Pending: true, Arrived: death}, Pod{Owner: set, Deadline: death.Add(time.Minute)}
	broken := func(n *node) { n.user("broken", owned, fault.Dead) }
	// The driver is known not to mount the volume at publish. The pod arrives 10 s after the death.
	unrestored := func(folderMade time.Duration, stage Stage) func(*node) {
		return func(n *node) {
			s := n.Snapshot.Stagings[staged]
			s.Unrestored, s.ID.Born = true, death.Add(folderMade).UnixNano()
			n.Snapshot.Stagings[staged], n.Progress[staged] = s, Progress{Stage: stage}
			n.user("waiting", Pod{Owner: set, Pending: true, Arrived: death.Add(10 * time.Second)}, "")
		}
	}
	for name, c := range map[string]struct {
		supply  fault.Supply
		after   time.Duration
		arrange func(*node)
		want    Reason
		deleted string
	}{
		"a broken user":             {fault.DeadShared, 0, broken, MountDead, "broken"},
		"an unknown supply":         {fault.SupplyUnknown, time.Hour, broken, LookingUp, ""},
		"a bare path, at first":     {fault.Bare, 2 * time.Second, broken, Restaging, ""},
		"a bare path, later":        {fault.Bare, 3 * time.Second, broken, MountDead, "broken"},
		"a bare path and no plug":   {fault.Bare, time.Minute, func(n *node) { broken(n); n.Config.ClearDeadMounts = false }, ClearingOff, ""},
		"a driver that is not seen": {fault.DeadShared, 0, func(n *node) { broken(n); clear(n.Snapshot.Drivers) }, DriverDown, ""},
		"a mount service that is being replaced": {fault.DeadShared, 0, func(n *node) {
			broken(n)
			n.Mounters = Mounters{"service": {State: MounterLockedOut, Since: death}}
		}, DriverDown, ""},
		"an ordinary unstage":                        {fault.DeadShared, 4 * time.Second, func(*node) {}, Restaging, ""},
		"a mount that has outlived its pods":         {fault.DeadShared, 5 * time.Second, func(*node) {}, MountDead, ""},
		"a pod that has waited 29 s for a bare path": {fault.Bare, 39 * time.Second, unrestored(-time.Hour, NotBegun), Restaging, ""},
		"one that has waited 30 s":                   {fault.Bare, 40 * time.Second, unrestored(-time.Hour, NotBegun), MountDead, "waiting"},
		"one whose staging has begun later":          {fault.Bare, 40 * time.Second, unrestored(20*time.Second, NotBegun), Restaging, ""},
		"one whose volume has been unstaged":         {fault.Bare, time.Hour, unrestored(-time.Hour, Unstaged), Restaging, ""},
		"a bare path with no user":                   {fault.Bare, time.Hour, func(*node) {}, Restaging, ""},
		"a pod that waits for that mount":            {fault.DeadShared, 5 * time.Second, func(n *node) { n.user("waiting", pending, "") }, MountDead, "waiting"},
		"one that has stayed Running through a reboot": {fault.DeadShared, 5 * time.Second, func(n *node) {
			n.pod("rebooted", Pod{Owner: set, Volumes: []PodVolume{{Claim: "data"}}})
		}, MountDead, "rebooted"},
		"a working pod and a terminating one": {fault.DeadShared, time.Hour, func(n *node) {
			n.user("working", owned, fault.Healthy)
			n.user("leaving", leaving, fault.Dead)
			n.Removals = map[fault.PodUID]*Removal{"leaving": {}}
		}, Restaging, ""},
		"a working pod and a broken one": {fault.DeadShared, 0, func(n *node) { broken(n); n.user("working", owned, fault.Healthy) }, MountDead, "broken working"},
		"a pod that went for another volume": {fault.DeadShared, 0, func(n *node) {
			n.user("leaving", leaving, fault.Dead)
			n.Removals = map[fault.PodUID]*Removal{"leaving": {}}
		}, MountDead, ""},
		"a Pending user whose claim cannot be read": {fault.DeadShared, 0, func(n *node) {
			broken(n)
			n.user("waiting", pending, "")
			n.Claims[Claim{"ns", "data"}] = Answer[Source]{Trouble: Trouble{Denial: APIRefused, Since: death}}
		}, APIRefused, ""},
	} {
		n := newNode(c.after)
		n.stage(c.supply)
		c.arrange(n)
		plan := n.Plan()
		var deleted []string
		for _, w := range plan.Work {
			for _, c := range w.Cases {
				deleted = append(deleted, c.Pod.Name)
			}
		}
		if got := plan.StagedVolumes[staged].Verdict; got.Reason != c.want || strings.Join(deleted, " ") != c.deleted {
			t.Errorf("%s: got %+v and the deletions %q; want %s and %q", name, got, deleted, c.want, c.deleted)
		}
	}
}

func TestOtherPodsClaimsAreNotRead(t *testing.T) {
	n := newNode(time.Minute)
	n.stage(fault.DeadShared)
	n.user("broken", Pod{Owner: set}, fault.Dead)
	n.pod("running", Pod{Ready: true, Volumes: []PodVolume{{Claim: "other"}}})
	n.pod("pending", Pod{Pending: true, Volumes: []PodVolume{{Claim: "another"}}})
	if plan := n.Plan(); len(plan.Claims) > 0 || len(plan.Work) != 1 {
		t.Errorf("the plan reads %v, and has %d pieces of work", plan.Claims, len(plan.Work))
	}
}

func TestAPodWhoseClaimCannotBeReadIsToldButIsNoUser(t *testing.T) {
	for _, stage := range []Stage{NotBegun, Holding} {
		n := newNode(time.Minute)
		n.stage(fault.DeadShared)
		n.Progress[staged] = Progress{Stage: stage, Thorough: true}
		n.pod("stranger", Pod{Owner: set, Pending: true, Volumes: []PodVolume{{Claim: "other"}}})
		n.Claims[Claim{"ns", "other"}] = Answer[Source]{Trouble: Trouble{Denial: APIRefused, Since: death}}
		plan := n.Plan()
		if v, verdict := plan.StagedVolumes[staged], plan.Cases["stranger"].Verdict; v.Unused || len(v.Users) > 0 || verdict.Reason != APIRefused {
			t.Errorf("in stage %d the volume is %+v, and the verdict %+v", stage, v, verdict)
		}
	}
}

func TestEveryPodInTheWayIsNamed(t *testing.T) {
	n := newNode(0)
	n.stage(fault.DeadShared)
	n.user("broken", Pod{Owner: set}, fault.Dead)
	n.user("a", Pod{}, fault.Dead)
	n.user("b", Pod{}, fault.Healthy)
	n.user("c", Pod{Owner: set, PassesTaint: true, Pending: true}, "")
	got := n.Plan().Cases["broken"].Verdict
	if got.Reason != UserInTheWay || !strings.Contains(got.Detail, "pods ns/a, ns/b are") || !strings.Contains(got.Detail, "pod ns/c is") {
		t.Errorf("got %+v", got)
	}
}

func TestWhenAPodsLeftoversAreCleared(t *testing.T) {
	stopped := Pod{Finished: true, Deadline: death.Add(time.Minute)}
	for name, c := range map[string]struct {
		pod     Pod
		arrange func(*node)
		want    Action
	}{
		"it has stopped":            {stopped, func(*node) {}, Clear},
		"its grace period is over":  {Pod{Deadline: death}, func(*node) {}, Clear},
		"it is in its grace period": {Pod{Deadline: death.Add(time.Second)}, func(*node) {}, Wait},
		"it has a process":          {stopped, func(n *node) { n.Snapshot.Containers.Running = map[fault.PodUID][]string{"pod": {""}} }, Wait},
		"its driver is down":        {stopped, func(n *node) { n.Snapshot.Drivers["d"] = fault.Driver{State: fault.DriverDown} }, Spare},
		"it is annotated":           {Pod{Deadline: death, Annotation: AnnotationReport}, func(*node) {}, Spare},
		"its driver is excluded":    {stopped, func(n *node) { n.Config.Drivers.Exclude = []string{"d"} }, Spare},
		"clearing is off":           {stopped, func(n *node) { n.Config.ClearDeadMounts = false }, Spare},
		"there is no hostPID":       {stopped, func(n *node) { n.Snapshot.SeesContainers = false }, Spare},
		"it is running":             {Pod{}, func(*node) {}, ""},
		"it has merely finished":    {Pod{Finished: true}, func(*node) {}, ""},
		"and holds up a restage":    {Pod{Finished: true}, func(n *node) { n.Progress[staged] = Progress{Stage: Holding} }, Clear},
		"nothing is known of it":    {stopped, func(n *node) { clear(n.pods) }, ""},
	} {
		n := newNode(0)
		n.pod("pod", c.pod)
		n.Snapshot.Leftovers = []fault.Leftover{{Kind: fault.DeadMount, Pod: "pod", Volume: staged}}
		c.arrange(n)
		var got Action
		if teardown := n.Plan().Teardowns["pod"]; teardown != nil {
			got = teardown.Verdict.Action
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAMounterIsLockedOutUntilItsSuccessorIsBound(t *testing.T) {
	ready := Pod{Mounter: true, Owner: set, Ready: true}
	leaving, starting, tolerant := ready, ready, ready
	leaving.Deadline, starting.Ready = death, false
	tolerant.Deadline, tolerant.PassesTaint = death, true
	var mounters Mounters
	for i, step := range []struct {
		after time.Duration
		pods  []*Pod
		want  bool
	}{
		{0, []*Pod{&ready}, false}, {0, []*Pod{&leaving}, true}, {time.Minute, nil, true}, {time.Minute, []*Pod{&starting}, false},
		{time.Minute, []*Pod{&leaving, &ready}, false}, {time.Minute, nil, true}, {4 * time.Minute, nil, false},
		{4 * time.Minute, []*Pod{&tolerant}, false}, {4 * time.Minute, nil, false},
	} {
		mounters = mounters.Update(step.pods, death.Add(step.after))
		if _, got := mounters.lockedOut(); got != step.want {
			t.Errorf("step %d: locked out is %v", i, got)
		}
	}
}

func TestAHoldMayLastLongerOnACrowdedNode(t *testing.T) {
	const grace = 5 * time.Second
	for pods, want := range map[int]time.Duration{9: grace + TeardownTime, 50: grace + TeardownTime + 50*time.Second, 100: MaxHold} {
		n := newNode(time.Minute)
		n.stage(fault.DeadShared)
		for i := range pods {
			n.user(strconv.Itoa(i), Pod{Owner: set, Grace: grace}, fault.Dead)
		}
		if v := n.Plan().StagedVolumes[staged].Verdict; v.Action != Delete || v.Until.Sub(n.Now) != want {
			t.Errorf("%d pods: got %v for %v, want a hold of %v", pods, v, v.Until.Sub(n.Now), want)
		}
	}
}
