package heal

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// patient is a pod with a broken volume, in one pass.
type patient struct {
	policy.Case
	verdict    policy.Verdict
	restagings []*restaging
}

type patients map[fault.PodUID]*patient

// index is one snapshot's faults, by pod.
type index struct {
	of        *fault.Snapshot
	ailments  map[fault.PodUID][]policy.Ailment
	sightings map[fault.PodUID][]sighting
}

type sighting struct {
	fault.Sighting
	connection *fault.Connection
}

func newIndex(s *fault.Snapshot) index {
	x := index{s, map[fault.PodUID][]policy.Ailment{}, map[fault.PodUID][]sighting{}}
	add := func(use fault.Use, c *fault.Connection) {
		x.ailments[use.Pod] = with(x.ailments[use.Pod], policy.Ailment{
			Source: policy.Source{Kind: use.Kind, Name: use.Name, Volume: use.Volume}, Connection: c,
		})
	}
	for _, use := range s.Plain {
		add(use, nil)
	}
	for _, c := range s.Connections {
		if c.State == fault.Healthy || c.State == fault.Unprobed {
			continue
		}
		for _, use := range c.Uses {
			add(use, c)
		}
		for _, seen := range c.Sightings {
			x.sightings[seen.Pod] = append(x.sightings[seen.Pod], sighting{seen, c})
		}
	}
	return x
}

// with adds an ailment unless the volume is listed for that connection already. Dead ones come first.
func with(list []policy.Ailment, a policy.Ailment) []policy.Ailment {
	if slices.ContainsFunc(list, func(b policy.Ailment) bool { return b.Name == a.Name && b.Connection == a.Connection }) {
		return list
	}
	if a.Dead() && len(list) > 0 && !list[0].Dead() {
		return append([]policy.Ailment{a}, list...)
	}
	return append(slices.Clip(list), a)
}

// plan gives every affected pod its verdict. It writes nothing.
func (h *Healer) plan() patients {
	h.now, h.cfg, h.snapshot, h.wake = time.Now(), h.Config.Current(), h.Faults.Snapshot(), time.Time{}
	if h.index.of != h.snapshot {
		h.index = newIndex(h.snapshot)
	}
	all := patients{}
	for key, ailments := range h.index.ailments {
		if pod := h.Pods.Get(key); pod != nil {
			all[key] = &patient{Case: policy.Case{Pod: pod, Ailments: ailments}}
		}
	}
	for key, sightings := range h.index.sightings {
		if pod := h.Pods.Get(key); pod != nil {
			h.addSightings(all, pod, sightings)
		}
	}
	for _, p := range all {
		h.decide(p)
	}
	h.planRestagings(all)
	for _, p := range all {
		if p.verdict.Action == policy.Delete && h.cfg.DryRun {
			p.verdict = policy.Verdict{Action: policy.Spare, Reason: policy.DryRun, Detail: h.intent(p)}
		}
	}
	h.claims.forgetUnwanted()
	h.jobs.forgetUnwanted()
	h.evictable.forgetUnwanted()
	return all
}

func (h *Healer) intent(p *patient) string {
	intent := "it would have been deleted"
	if h.cfg.Method == config.Evict {
		intent = "it would have been evicted"
	}
	if len(p.restagings) > 0 {
		intent += " with the staged volume's other users, while the node was held"
	}
	return intent
}

func (all patients) add(pod *policy.Pod, a policy.Ailment) *patient {
	p := cmp.Or(all[pod.Key], &patient{Case: policy.Case{Pod: pod}})
	p.Ailments = with(p.Ailments, a)
	all[pod.Key] = p
	return p
}

// addSightings counts a dead mount in a container only if it is one of the pod's declared volumes.
func (h *Healer) addSightings(all patients, pod *policy.Pod, sightings []sighting) {
	for _, seen := range sightings {
		onHost := func(a policy.Ailment) bool { return a.Connection == seen.connection }
		if slices.ContainsFunc(h.index.ailments[pod.Key], onHost) {
			continue
		}
		volume, exact, ok := declaredAt(pod, seen.Path)
		// A FUSE mount that the pod has made by itself, in or on one of its volumes, is not kubelet's.
		if !ok || !seen.connection.EverUsed && (!exact || seen.Covers) {
			continue
		}
		// What lies below a hostPath is the host's business, not a volume of the pod's.
		if l := h.source(pod, volume); l.known && l.value.Kind != "" && (exact || l.value.Kind != fault.HostPath) {
			all.add(pod, policy.Ailment{Source: l.value, Connection: seen.connection})
		}
	}
}

// declaredAt finds the volume that is mounted closest above a path in a container.
// Containers can have different volumes at one path; a hostPath then wins.
func declaredAt(pod *policy.Pod, path string) (found policy.PodVolume, exact, ok bool) {
	longest := 0
	for _, volume := range pod.Volumes {
		for _, at := range volume.MountPaths {
			// Runtimes resolve links in the image, and nearly every image links /var/run to /run.
			if rest, linked := strings.CutPrefix(at, "/var/run/"); linked && strings.HasPrefix(path, "/run/") {
				at = "/run/" + rest
			}
			closer := len(at) > longest || len(at) == longest && volume.Source.Kind == fault.HostPath
			if closer && (path == at || strings.HasPrefix(path, at+"/")) {
				found, exact, longest = volume, path == at, len(at)
			}
		}
	}
	return found, exact, longest > 0
}

func (h *Healer) decide(p *patient) {
	p.verdict = policy.Decide(p.Case, h.cfg, h.snapshot.Surveyed)
	if p.verdict.Reason == policy.LookingUp || p.Job != policy.JobUnknown {
		pod := p.Pod
		job := h.jobs.get(h, pod.Owner.UID, func(ctx context.Context) (policy.JobRule, error) { return pods.Job(ctx, h.Client, pod) })
		p.verdict = unanswered(job.err)
		if p.Job = job.value; job.known {
			p.verdict = policy.Decide(p.Case, h.cfg, h.snapshot.Surveyed)
		}
	}
	if p.verdict.Action == policy.Wait && !p.verdict.Until.IsZero() {
		h.seenSince(p.verdict.Until)
	}
}
