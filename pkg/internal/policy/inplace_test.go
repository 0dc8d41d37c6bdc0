package policy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

const never, fallback, first = config.RepairNever, config.RepairFallback, config.RepairFirst

var direct = fault.Volume{Driver: "d", Handle: "direct"}

func newRepairingNode(repair config.Repair) *node {
	n := newNode(time.Minute)
	n.Config.Repair, n.Repairs = repair, map[fault.PodUID]RepairProgress{}
	n.Snapshot.Drivers["d"] = fault.Driver{State: fault.DriverUp, Endpoint: "/csi.sock"}
	return n
}

// outline says what each piece of work is, and whom it is for. A pod in brackets gets only the staging mount.
func outline(plan Plan) string {
	var all []string
	for _, w := range plan.Work {
		words := []string{string(w.Kind)}
		for _, c := range w.Cases {
			words = append(words, c.Pod.Name)
		}
		if r := w.Repair; r != nil {
			for _, user := range r.Users {
				words = append(words, map[bool]string{false: user.Pod.Name, true: "(" + user.Pod.Name + ")"}[user.Replaced])
			}
			if r.Stages {
				words = append(words, "staging")
			}
		}
		all = append(all, strings.Join(words, " "))
	}
	slices.Sort(all)
	return strings.Join(all, "; ")
}

// repairWanted is the work, and for the pod named "pod" the reason and a part of why it is not repaired.
type repairWanted struct {
	work       string
	reason     Reason
	unrepaired string
}

func (want repairWanted) check(t *testing.T, name string, plan Plan) {
	t.Helper()
	var c Case
	if planned := plan.Cases["pod"]; planned != nil {
		c = *planned
	}
	got := repairWanted{outline(plan), c.Verdict.Reason, c.Unrepaired}
	if got.work != want.work || got.reason != want.reason || !strings.Contains(got.unrepaired, want.unrepaired) || want.unrepaired == "" && got.unrepaired != "" {
		t.Errorf("%s: got %q, want %q", name, got, want)
	}
}

func TestWhenAPodWithADirectVolumeIsRepaired(t *testing.T) {
	type wanted = repairWanted
	owned, bare := Pod{Owner: set}, Pod{}
	remounted, reattached, replaced := wanted{"remount pod", Repairing, ""}, wanted{"reattach pod", Repairing, ""}, wanted{"replace pod", MountDead, ""}
	dead := faultOf("d", fault.Dead)
	dead.Volume, dead.Name, dead.Began = direct, "data", death
	volume := func(n *node) *PodVolume { return &n.pods["pod"].Volumes[0] }
	driver := func(p profile.Profile) func(*node) { return func(n *node) { n.Config.DriverSettings["d"] = p } }
	onHost := func(state fault.State) func(*node) {
		return func(n *node) {
			n.Snapshot.Faults[0].Where = fault.InContainer
			use := fault.Use{Pod: "pod", Kind: fault.CSI, Name: "data", Volume: direct, Path: "/target"}
			n.Snapshot.Connections = []*fault.Connection{{Condition: fault.Condition{State: state}, Uses: []fault.Use{use}}}
		}
	}
	kept := func(ago time.Duration) func(*node) {
		return func(n *node) {
			onHost(fault.Healthy)(n)
			n.Snapshot.Faults[0].Kept = fault.Kept{By: "process 7", Since: n.Now.Add(-ago)}
		}
	}
	failed := func(retryIn time.Duration) func(*node) {
		return func(n *node) {
			n.Repairs["pod"] = RepairProgress{Failed: Remount, Why: "it failed", RetryAt: n.Now.Add(retryIn)}
		}
	}
	nested := func(n *node) { volume(n).Mounts[0].Hides = "/data/scratch" }
	for name, c := range map[string]struct {
		repair  config.Repair
		pod     Pod
		arrange func(*node)
		want    wanted
	}{
		"never, with an owner":                     {never, owned, nil, replaced},
		"never, with none":                         {never, bare, nil, wanted{"", NoOwner, RepairIsOff}},
		"never, and it would not help":             {never, bare, nested, wanted{"", NoOwner, ""}},
		"fallback, with an owner":                  {fallback, owned, nil, replaced},
		"fallback, with none":                      {fallback, bare, nil, remounted},
		"fallback, for a static pod":               {fallback, Pod{Static: true}, nil, remounted},
		"fallback, once deleting has been refused": {fallback, owned, func(n *node) { n.Repairs["pod"] = RepairProgress{HeldUp: true} }, remounted},
		"first":                          {first, owned, nil, remounted},
		"first, once deleting has begun": {first, owned, func(n *node) { n.Removals = map[fault.PodUID]*Removal{"pod": {}} }, replaced},

		"annotated repair, with never":      {never, Pod{Owner: set, Annotation: AnnotationRepair}, nil, wanted{"", RepairOnly, RepairIsOff}},
		"annotated repair, with fallback":   {fallback, Pod{Owner: set, Annotation: AnnotationRepair}, nil, remounted},
		"annotated repair, after a failure": {first, Pod{Owner: set, Annotation: AnnotationRepair}, failed(time.Second), wanted{"", RepairOnly, "it failed"}},
		"annotated report":                  {first, Pod{Annotation: AnnotationReport}, nil, wanted{"", Annotated, ""}},
		"annotated with a typing error":     {first, Pod{Annotation: "repiar"}, nil, wanted{"", BadAnnotation, ""}},
		"an excluded namespace":             {first, owned, func(n *node) { n.Config.Namespaces.Exclude = []string{"ns"} }, wanted{"", NamespaceExcluded, ""}},
		"an excluded driver":                {first, owned, func(n *node) { n.Config.Drivers.Exclude = []string{"d"} }, wanted{"", DriverExcluded, ""}},
		"a terminating pod":                 {first, Pod{Deadline: death.Add(time.Hour)}, nil, wanted{"", Terminating, ""}},
		"a hung daemon":                     {first, owned, func(n *node) { n.Snapshot.Faults[0].State = fault.Hung }, wanted{"", NotDead, ""}},
		"a plain directory":                 {first, owned, func(n *node) { n.Snapshot.Faults[0].State = fault.Missing }, wanted{"", PlainDirectory, ""}},

		"no hostPID":                     {first, bare, func(n *node) { n.Snapshot.SeesContainers = false }, wanted{"", NoOwner, "hostPID"}},
		"a nested mount":                 {first, owned, nested, wanted{"replace pod", MountDead, "/data/scratch"}},
		"a sidecar":                      {first, bare, func(n *node) { volume(n).HasBystander, volume(n).BystanderEnded = true, death }, wanted{"", NoOwner, "sidecar"}},
		"a sidecar that has ended again": {first, bare, func(n *node) { volume(n).HasBystander, volume(n).BystanderEnded = true, n.Now }, wanted{"", NoOwner, "sidecar"}},
		"a bystander in a pod that may be finishing": {first, Pod{RunsToCompletion: true}, func(n *node) { volume(n).HasBystander, n.Now = true, death.Add(StatusTime) }, wanted{"", MayFinish, ""}},
		"a bystander that runs on":                   {first, bare, func(n *node) { volume(n).HasBystander = true }, remounted},
		"a bystander whose end may not show yet":     {first, owned, func(n *node) { volume(n).HasBystander, n.Now = true, death }, wanted{"", Repairing, ""}},
		"remounting is off":                          {first, owned, driver(profile.Profile{NoRemount: true}), wanted{"replace pod", MountDead, "remount: false"}},
		"and the host's path is live":                {first, owned, func(n *node) { driver(profile.Profile{NoRemount: true})(n); onHost(fault.Healthy)(n) }, reattached},
		"the driver's wait":                          {fallback, owned, driver(profile.Profile{Wait: time.Hour}), remounted},
		"and remounting is off":                      {fallback, owned, driver(profile.Profile{Wait: time.Hour, NoRemount: true}), wanted{"", DriverRepair, "remount: false"}},
		"in which it repairs the host's path":        {first, owned, func(n *node) { driver(profile.Profile{Wait: time.Hour})(n); onHost(fault.Healthy)(n) }, reattached},
		"the end of its wait":                        {fallback, owned, driver(profile.Profile{Wait: time.Minute}), remounted},
		"the driver is down":                         {first, owned, func(n *node) { n.Snapshot.Drivers["d"] = fault.Driver{State: fault.DriverDown} }, wanted{"", DriverDown, ""}},
		"its socket is not found":                    {first, owned, func(n *node) { clear(n.Snapshot.Drivers) }, wanted{"replace pod", MountDead, "socket"}},
		"the host's new mount is not probed yet":     {first, owned, onHost(fault.Unprobed), wanted{"", Repairing, ""}},
		"the host's new mount is hung":               {first, owned, onHost(fault.Hung), wanted{"replace pod", MountDead, "is hung"}},

		"a step is under way":    {first, owned, func(n *node) { n.Repairs["pod"] = RepairProgress{Running: 1} }, wanted{"", Repairing, ""}},
		"the remount has failed": {first, owned, failed(time.Second), wanted{"replace pod", MountDead, "it failed"}},
		"and is due again":       {fallback, bare, failed(0), remounted},
		"its daemons keep dying": {first, bare, func(n *node) { n.Repairs["pod"] = RepairProgress{BackOffUntil: n.Now.Add(time.Second)} }, wanted{"", RemountBackingOff, ""}},
		"a reattach has failed": {first, bare, func(n *node) {
			onHost(fault.Healthy)(n)
			n.Repairs["pod"] = RepairProgress{Failed: Reattach, Why: "it failed", RetryAt: n.Now.Add(time.Second)}
		}, wanted{"", NoOwner, "it failed"}},
		"a process keeps the dead mount": {first, owned, kept(time.Second), wanted{"", KeptOpen, "process 7"}},
		"it has had its time":            {first, owned, kept(holderPatience), wanted{"replace pod", MountDead, "process 7"}},
		"and its pod has no owner":       {first, bare, kept(holderPatience), wanted{"", StaleProcess, ""}},
		"and repair is off":              {never, owned, kept(holderPatience), wanted{"replace pod", MountDead, "process 7"}},
	} {
		n := newRepairingNode(c.repair)
		c.pod.Volumes = []PodVolume{{Source: Source{Kind: fault.CSI, Name: "data", Volume: direct}, Mounts: []VolumeMount{{Path: "/data"}}}}
		if n.pod("pod", c.pod, dead); c.arrange != nil {
			c.arrange(n)
		}
		c.want.check(t, name, n.Plan())
	}
}

func TestWhenAStagedVolumeIsRemounted(t *testing.T) {
	type wanted = repairWanted
	beside := func(pod Pod, state fault.State) func(*node) { return func(n *node) { n.user("other", pod, state) } }
	withBare := func(arrange func(*node)) func(*node) {
		return func(n *node) { n.user("other", Pod{}, fault.Dead); arrange(n) }
	}
	tainting := func(n *node) {
		n.Repairs["pod"] = RepairProgress{HeldUp: true, Why: "it failed", RetryAt: n.Now}
		n.Progress[staged] = Progress{Deadline: n.Now.Add(time.Minute)}
	}
	for name, c := range map[string]struct {
		repair  config.Repair
		arrange func(*node)
		want    wanted
	}{
		"never, beside a bare pod":         {never, beside(Pod{}, fault.Dead), wanted{"", UserInTheWay, RepairIsOff}},
		"fallback, if all can be replaced": {fallback, beside(Pod{Owner: set}, fault.Dead), wanted{"restage other pod", MountDead, ""}},
		"fallback, beside a bare pod":      {fallback, beside(Pod{}, fault.Dead), wanted{"remount other (pod) staging", Repairing, ""}},
		"fallback, once that is staged again": {fallback, withBare(func(n *node) {
			clear(n.Snapshot.Stagings)
			n.Snapshot.Faults[0].Supply, n.Snapshot.Faults[1].Supply = fault.Fresh, fault.Fresh
		}), wanted{"remount other; replace pod", MountDead, ""}},
		"fallback, beside an excluded pod":      {fallback, beside(Pod{Annotation: AnnotationReport}, fault.Dead), wanted{"remount (pod) staging", Repairing, ""}},
		"first":                                 {first, beside(Pod{Owner: set}, fault.Dead), wanted{"remount other pod staging", Repairing, ""}},
		"first, beside an excluded pod":         {first, beside(Pod{Annotation: AnnotationReport}, fault.Dead), wanted{"remount pod staging", Repairing, ""}},
		"first, beside a Pending pod":           {first, beside(Pod{Owner: set, Pending: true}, ""), wanted{"remount pod staging", Repairing, ""}},
		"a pod is on the bare directory":        {first, beside(Pod{Owner: set}, fault.Missing), wanted{"", UserInTheWay, "has to go first"}},
		"restaging is off":                      {first, func(n *node) { n.Config.Restage = false }, wanted{"remount pod staging", Repairing, ""}},
		"the node is never held for the driver": {first, func(n *node) { n.Config.DriverSettings["d"] = profile.Profile{NoHold: true} }, wanted{"remount pod staging", Repairing, ""}},
		"a hold has begun":                      {first, func(n *node) { n.Progress[staged] = Progress{Stage: Holding} }, wanted{"restage pod", MountDead, ""}},
		"the remount has failed": {first, func(n *node) {
			n.Repairs["pod"] = RepairProgress{Why: "it failed", RetryAt: n.Now.Add(time.Second)}
		}, wanted{"restage pod", MountDead, "it failed"}},
		"a failed remount falls due while the taint is being written": {fallback, tainting, wanted{"restage pod", MountDead, ""}},
		"a bare pod arrives while the taint is being written":         {fallback, withBare(tainting), wanted{"remount other pod staging", Repairing, ""}},
		"the write of the taint is refused": {fallback, func(n *node) {
			tainting(n)
			n.Gate = &Gate{Budget: time.Hour, Trials: map[fault.PodUID]Answer[struct{}]{"pod": {Known: true}}, Untainted: spare(APIRefused)}
		}, wanted{"remount pod staging", Repairing, ""}},
		"the taint has not come by its deadline": {fallback, func(n *node) {
			tainting(n)
			n.Progress[staged] = Progress{Deadline: n.Now}
		}, wanted{"remount pod staging", Repairing, ""}},
		"another's remount is under way": {fallback, func(n *node) { n.Remounting = map[fault.Volume]bool{staged: true} }, wanted{"", Repairing, ""}},
	} {
		n := newRepairingNode(c.repair)
		n.stage(fault.DeadShared)
		n.user("pod", Pod{Owner: set}, fault.Dead)
		c.arrange(n)
		c.want.check(t, name, n.Plan())
	}
}

func TestWhenAHostMountIsReattached(t *testing.T) {
	type wanted = repairWanted
	for name, c := range map[string]struct {
		repair config.Repair
		listed bool
		host   fault.State
		want   wanted
	}{
		"never":                              {never, false, fault.Healthy, wanted{"", HostPathNotListed, RepairIsOff}},
		"fallback, if it is not listed":      {fallback, false, fault.Healthy, wanted{"reattach pod", Repairing, ""}},
		"fallback, if it is listed":          {fallback, true, fault.Healthy, wanted{"replace pod", MountDead, ""}},
		"first":                              {first, true, fault.Healthy, wanted{"reattach pod", Repairing, ""}},
		"the host's mount is not probed yet": {first, true, fault.Unprobed, wanted{"", Repairing, ""}},
		"the host's mount is dead":           {first, true, fault.Dead, wanted{"", HostPath, ""}},
	} {
		n := newRepairingNode(c.repair)
		if n.Snapshot.HostMounts = map[string]fault.State{"/mnt/a": c.host}; c.listed {
			n.Config.HostPaths = []string{"/mnt"}
		}
		volume := PodVolume{Source: Source{Kind: fault.HostPath, Name: "host", HostPath: "/mnt/a/x"}, Mounts: []VolumeMount{{Path: "/data"}}}
		n.pod("pod", Pod{Owner: set, Volumes: []PodVolume{volume}}, fault.Fault{
			Use: fault.Use{Path: "/data"}, Condition: fault.Condition{State: fault.Dead, Device: 7, Noticed: death}, Where: fault.InContainer, HostPoints: []string{"/mnt/a"},
		})
		plan := n.Plan()
		c.want.check(t, name, plan)
		for _, w := range plan.Work {
			if w.Kind == Reattach && !slices.Equal(w.Repair.Users[0].Reattach.Swaps, []fault.Swap{{Dead: 7, Live: "/mnt/a"}}) {
				t.Errorf("%s: the swaps are %+v", name, w.Repair.Users[0].Reattach.Swaps)
			}
		}
	}
}

func TestAHostMountThatWasNeverSeenIsSwappedWithinEachSubPath(t *testing.T) {
	n := newRepairingNode(first)
	n.Snapshot.HostMounts = map[string]fault.State{"/mnt/a": fault.Healthy}
	volume := PodVolume{Source: Source{Kind: fault.HostPath, Name: "host", HostPath: "/mnt/a"}, Mounts: []VolumeMount{{Path: "/in", SubPath: "in"}, {Path: "/out", SubPath: "out"}}}
	dead := fault.Fault{Use: fault.Use{Path: "/in"}, Condition: fault.Condition{State: fault.Dead, Device: 7, Noticed: death}, Where: fault.InContainer}
	n.pod("pod", Pod{Owner: set, Volumes: []PodVolume{volume}}, dead)
	want := []fault.Swap{{Dead: 7, Live: "/mnt/a", Within: "/mnt/a/in"}, {Dead: 7, Live: "/mnt/a", Within: "/mnt/a/out"}}
	if plan := n.Plan(); outline(plan) != "reattach pod" || !slices.Equal(plan.Work[0].Repair.Users[0].Reattach.Swaps, want) {
		t.Errorf("the plan is %q, with other swaps than %v", outline(plan), want)
	}
}
