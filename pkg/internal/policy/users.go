package policy

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Stage is how far the work on a broken staged volume has come.
type Stage int

// The stages of a restage, as far as a plan needs them.
const (
	NotBegun Stage = iota
	Holding        // the node is tainted for it, and its users may be deleted
	Unstaged       // kubelet counts it as unstaged, though it has kept its record
	Ended          // a hold has ended, and the volume is still listed as broken
)

// Progress is what the agent remembers of a broken staged volume.
type Progress struct {
	Stage Stage
	// While the taint is claimed: when the hold ends at the latest, and when the taint was last read back.
	Deadline, TaintSeen time.Time
	// Retained is set while its driver would give a new pod the old daemon, which only the API server shows.
	Retained fault.Staging
	// Claims are those of the volume's users so far, which their replacements have too.
	Claims map[Claim]bool
	// Thorough asks for the claims of every pod that is not Ready: a second PersistentVolume can have the same handle.
	Thorough bool
}

// StagedVolume is a broken staged volume and its users.
type StagedVolume struct {
	fault.Staging
	// Users are the pods that keep kubelet from unstaging the volume.
	Users []*Pod
	// Claims are Progress.Claims and those of the present users.
	Claims map[Claim]bool
	// Unused is set if it is certain that no pod on the node has or wants the volume.
	Unused bool
	// Verdict is the same for volumes that go together. With Delete, Until is the hold's deadline.
	Verdict Verdict

	lookups []Trouble // of the unanswered look-ups without which it cannot begin
	mayWait map[*Pod]Trouble
}

// underWay reports whether the volume looks as it would in the middle of a restage.
func (r *StagedVolume) underWay() bool {
	return len(r.Users) == 0 || slices.ContainsFunc(r.Users, (*Pod).Terminating)
}

// Deserted reports whether no pod is known to have or want the volume. Unused is the certainty of that.
func (r *StagedVolume) Deserted() bool { return len(r.Users) == 0 && len(r.Pods) == 0 }

// AwaitsOnlyTheAPI reports whether the node's plugin has done its part, and the volume is yet to be detached.
func (r *StagedVolume) AwaitsOnlyTheAPI() bool { return r.Supply == fault.Retained && r.Deserted() }

// waiting reports whether a user is yet to start on the volume.
func (r *StagedVolume) waiting(pod *Pod) bool {
	return !pod.Terminating() && (pod.Pending || !pod.Ready && !slices.Contains(r.Pods, pod.Key))
}

// findUsers goes by the mounts and by kubelet's records. A pod that has neither is not Ready: it is Pending, or
// has stayed Running through a reboot. Its claims are read only if a known user has one of the same name.
func (p *planner) findUsers(r *StagedVolume) {
	progress := p.Progress[r.Volume]
	keys := slices.Clone(r.Pods)
	for key, c := range p.plan.Cases {
		if slices.ContainsFunc(c.Faults, func(f fault.Fault) bool { return f.Volume == r.Volume }) && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	r.Claims = map[Claim]bool{}
	maps.Copy(r.Claims, progress.Claims)
	for _, key := range keys {
		if pod := p.Pods.Get(key); pod != nil && (!pod.Finished || pod.Terminating()) {
			r.addUser(pod)
		}
	}
	if r.Supply.Broken() && p.Config.Restage && p.Config.Drivers.Passes(r.Volume.Driver) {
		p.findWaitingUsers(r, progress.Thorough || r.Unrestored)
	}
	slices.SortFunc(r.Users, func(a, b *Pod) int { return strings.Compare(a.String(), b.String()) })
}

func (r *StagedVolume) addUser(pod *Pod) {
	r.Users = append(r.Users, pod)
	for _, claim := range pod.Claims() {
		r.Claims[claim] = true
	}
}

func (p *planner) findWaitingUsers(r *StagedVolume, thorough bool) {
	// A dead mount that has outlived its pods gives no claim to go by.
	abandoned := r.Supply == fault.DeadShared && len(r.Pods) == 0 && !p.Snapshot.Surveyed.Before(r.unstagedBy())
	blind := abandoned && len(r.Claims) == 0
	thorough = thorough || abandoned && p.Progress[r.Volume].Stage != Holding
	shared := maps.Clone(r.Claims)
	unread := map[*Pod]Trouble{}
	for _, pod := range p.Pods.All() {
		if pod.Ready || pod.Finished || r.hasUser(pod) {
			continue
		}
		// A pod that may be deleted for another volume must not turn out to have wanted this one.
		broken := p.plan.Cases[pod.Key] != nil && pod.Pending
		for _, claim := range pod.Claims() {
			if !shared[claim] && !thorough && !broken {
				continue
			}
			answer := p.claim(claim)
			if answer.Known && answer.Value.Volume == r.Volume {
				r.addUser(pod)
				delete(unread, pod)
				break
			}
			if answer.Known {
				continue
			}
			unread[pod] = answer.Trouble
			if broken {
				p.unread[pod.Key] = answer.Trouble
			}
			if shared[claim] {
				r.lookups = append(r.lookups, answer.Trouble)
			}
		}
	}
	r.Unused = thorough && len(unread) == 0 && r.Deserted()
	if blind && len(r.Users) == 0 {
		r.mayWait = unread
	}
}

// tellPossibleUsers is for pods whose claims cannot be read. Any of them may be waiting for the dead mount.
func (p *planner) tellPossibleUsers() {
	for _, r := range p.plan.StagedVolumes {
		for pod, trouble := range r.mayWait {
			if verdict := trouble.Verdict(LookingUp, p.Now); verdict.NeedsPerson() && p.plan.Cases[pod.Key] == nil && !pod.Terminating() {
				verdict.Detail = "so it is not known whether the pod waits for this volume: " + verdict.Detail
				p.plan.Cases[pod.Key] = &Case{Pod: pod, Faults: []fault.Fault{p.wantOf(pod, r)}, Verdict: verdict}
			}
		}
	}
}

// unstagedBy returns when an ordinary unstage would have removed the dead mount.
func (r *StagedVolume) unstagedBy() time.Time {
	return Latest(r.Condition.Noticed, r.Vacant).Add(unstageTime)
}

// groups puts volumes together that share a pod which is yet to be deleted.
func groups(all map[fault.Volume]*StagedVolume) [][]*StagedVolume {
	byPath := func(a, b *StagedVolume) int { return strings.Compare(a.Path, b.Path) }
	return connect(slices.SortedFunc(maps.Values(all), byPath), (*StagedVolume).sharesPod)
}

// connect puts items together that are linked, directly or through others.
func connect[Item any](items []Item, linked func(a, b Item) bool) (result [][]Item) {
	for _, item := range items {
		group := []Item{item}
		result = slices.DeleteFunc(result, func(other []Item) bool {
			joined := slices.ContainsFunc(other, func(member Item) bool { return linked(item, member) })
			if joined {
				group = append(group, other...)
			}
			return joined
		})
		result = append(result, group)
	}
	return result
}

func (r *StagedVolume) sharesPod(other *StagedVolume) bool {
	return slices.ContainsFunc(r.Users, func(pod *Pod) bool { return !pod.Terminating() && other.hasUser(pod) })
}

func (r *StagedVolume) hasUser(pod *Pod) bool {
	return slices.ContainsFunc(r.Users, func(user *Pod) bool { return user.Key == pod.Key })
}
