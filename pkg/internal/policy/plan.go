// Package policy makes every decision: which pods to delete, repair, wait for or spare,
// which volumes to restage, which mounts to clear, and why. It does no I/O.
package policy

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Pods is the node's pods.
type Pods interface {
	Get(fault.PodUID) *Pod
	All() []*Pod
}

// Answer is the result so far of a look-up.
type Answer[V any] struct {
	Value   V
	Known   bool
	Trouble Trouble
}

// Situation is all that a plan is made from.
type Situation struct {
	Now      time.Time
	Config   *config.Config
	Snapshot *fault.Snapshot
	Pods     Pods
	Claims   map[Claim]Answer[Source]
	Jobs     map[string]Answer[JobRule] // by workload
	Contents map[fault.PodUID]Answer[fault.Contents]

	// What the agent remembers.
	Progress map[fault.Volume]Progress
	Removals map[fault.PodUID]*Removal
	Departed map[fault.PodUID]*Pod // pods that the API server no longer has, while their folder has leftovers
	Mounters Mounters
	Repairs  map[fault.PodUID]RepairProgress
	// Remounting has the volumes that a remount is staging again.
	Remounting map[fault.Volume]bool
	// StagedAgain has when one last did so, while a pod still has a fault on the volume.
	StagedAgain map[fault.Volume]time.Time

	// Gate is nil for a plan that will not be carried out, which then assumes that nothing holds its work up.
	Gate *Gate
	// Uninstalling pauses the agent, as a dry run does.
	Uninstalling bool
}

// Plan is what should be done now.
type Plan struct {
	Cases         map[fault.PodUID]*Case
	StagedVolumes map[fault.Volume]*StagedVolume
	Teardowns     map[fault.PodUID]*Teardown
	Work          []Work
	// The look-ups that the plan rests on, answered or not.
	Claims     map[Claim]bool
	Jobs       map[string]*Pod
	Searches   map[fault.PodUID]fault.Search
	HostMounts map[string]bool
	Trials     map[fault.PodUID]*Case
}

// WorkKind is a remedy.
type WorkKind string

// The kinds of work.
const (
	Replace  WorkKind = "replace"  // delete one pod, which may be a driver's, or the peers of a repair
	Restage  WorkKind = "restage"  // taint the node, and delete all users of some staged volumes
	TearDown WorkKind = "teardown" // clear or plug what keeps one stopped pod from ending
	Abort    WorkKind = "abort"    // end a hung connection, whose pods are then healed like any others
	Remount  WorkKind = "remount"  // have a driver mount one volume again, for pods that keep running, and then reattach
	Reattach WorkKind = "reattach" // swap the host's live mount of one volume into its pods' containers
	Restart  WorkKind = "restart"  // stop one pod's containers that keep a dead mount, so that kubelet starts them on the live one
	Unblock  WorkKind = "unblock"  // clear a dead mount of the host that keeps its own daemon's container from starting
)

// Work is what one job does, or several that begin together.
type Work struct {
	Kind     WorkKind
	Cases    []*Case           // the pods to delete, restart or unblock
	Volumes  []*StagedVolume   // for Restage: volumes that share a pod go together
	Teardown *Teardown         // for TearDown
	Hang     *Hang             // for Abort
	Repair   *Repair           // for Remount and Reattach
	Change   fault.MountChange // for Unblock

	shut   bool    // by the gate
	trials []*Case // that the gate has asked about
}

type planner struct {
	Situation
	plan Plan
	// unread has the broken pods that cannot be judged until a claim of theirs has been read.
	unread map[fault.PodUID]Trouble
	// goesWithPeers has a pod while it is judged without the wait for its driver.
	goesWithPeers map[fault.PodUID]bool
	// driverPods has, by driver, the pod whose own mount is dead.
	driverPods map[string]*Case
	// These are made when first needed.
	connections map[fault.PodUID][]*fault.Connection
	daemons     map[string][]hostDaemon
}

// MayChangeMounts reports whether the agent is allowed, and able, to clear and plug.
func (s Situation) MayChangeMounts() bool {
	return s.Config.ClearDeadMounts && s.Snapshot.SeesContainers
}

// Paused reports whether no work may begin or go on.
func (s Situation) Paused() bool { return s.Uninstalling || s.Config.DryRun }

// Plan decides.
func (s Situation) Plan() Plan {
	p := newPlanner(s)
	p.decideAll()
	p.gateDeletions()
	p.planRepairs()
	p.planRestarts()
	p.planUnblocks()
	p.planAborts()
	p.tellPossibleUsers()
	p.planTeardowns()
	p.keepAdmitted()
	return p.plan
}

func newPlanner(s Situation) *planner {
	return &planner{Situation: s, unread: map[fault.PodUID]Trouble{}, goesWithPeers: map[fault.PodUID]bool{}, driverPods: map[string]*Case{}, plan: Plan{
		Cases: map[fault.PodUID]*Case{}, StagedVolumes: map[fault.Volume]*StagedVolume{}, Teardowns: map[fault.PodUID]*Teardown{},
		Claims: map[Claim]bool{}, Jobs: map[string]*Pod{}, HostMounts: map[string]bool{}, Trials: map[fault.PodUID]*Case{},
		Searches: map[fault.PodUID]fault.Search{},
	}}
}

// decideAll gives each pod with a fault its verdict.
func (p *planner) decideAll() {
	p.collectCases()
	p.judgeDriverPods()
	p.planStagedVolumes()
	for _, c := range p.plan.Cases {
		if len(c.Stagings) == 0 && !c.IsDriver() {
			c.Verdict = p.decide(c)
		}
	}
	withPeers := map[*Case]bool{}
	for _, all := range p.findPeers() {
		together := p.judgePeers(all)
		if len(together) > 0 {
			p.plan.Work = append(p.plan.Work, Work{Kind: Replace, Cases: together})
		}
		for _, c := range together {
			withPeers[c] = true
		}
	}
	for _, c := range p.plan.Cases {
		if c.Verdict.Action == Delete && len(c.Stagings) == 0 && !withPeers[c] {
			p.plan.Work = append(p.plan.Work, Work{Kind: Replace, Cases: []*Case{c}})
		}
	}
}

func (p *planner) claim(claim Claim) Answer[Source] {
	p.plan.Claims[claim] = true
	return p.Claims[claim]
}

func (p *planner) job(pod *Pod) Answer[JobRule] {
	p.plan.Jobs[pod.Workload()] = pod
	return p.Jobs[pod.Workload()]
}

func (p *planner) collectCases() {
	// The host's faults come first, since they name their volume without a look-up.
	for _, where := range []fault.Where{fault.OnHost, fault.InDriver, fault.InContainer} {
		for _, f := range p.Snapshot.Faults {
			if f.Where != where {
				continue
			}
			pod := p.Pods.Get(f.Pod)
			if pod == nil || p.meansPlainDirectory(f) || where == fault.InDriver && !p.isDriversOwn(pod, f) {
				continue
			}
			named := where != fault.InContainer || f.ID == 0 && f.Kind != "" // a directory, sealed or not, is known by its path
			if !named && !p.nameVolume(pod, &f) {
				continue
			}
			if f.Kind == fault.HostPath {
				p.findHostSupply(pod, &f)
			}
			p.addFault(pod, f)
		}
	}
}

// meansPlainDirectory lets a user say that a driver keeps its files in the staging directory itself.
func (p *planner) meansPlainDirectory(f fault.Fault) bool {
	return f.State == fault.Missing && f.Detail != "" && !f.Plug && !p.Config.Drivers.Passes(f.Volume.Driver)
}

func (p *planner) addFault(pod *Pod, f fault.Fault) {
	c := p.plan.Cases[pod.Key]
	if c == nil {
		c = &Case{Pod: pod}
		p.plan.Cases[pod.Key] = c
	}
	if !slices.ContainsFunc(c.Faults, f.Same) {
		c.Faults = append(c.Faults, f)
		slices.SortStableFunc(c.Faults, byRank)
	}
}

// byRank puts the fault first that a verdict is most likely to be about.
func byRank(a, b fault.Fault) int { return rank(a) - rank(b) }

func rank(f fault.Fault) int {
	switch {
	case f.Where == fault.InDriver:
		return -1
	case Curable(f):
		return 0
	case f.State.Lost():
		return 1
	default:
		return 2
	}
}
