package incident

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Record adds the open incidents, the counted deaths and the history to a journal, in an order that does not change.
func (t *Tracker) Record(s *Scene, j *journal.Journal) {
	for _, key := range slices.Sorted(maps.Keys(t.open)) {
		in, pod := t.open[key], t.open[key].Pod
		entry := journal.Incident{
			Pod:   journal.Pod{Key: key, UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name, Owner: journal.Owner(pod.Owner)},
			Began: in.began, Outcome: string(in.outcome), Repaired: s.Repairs[key].Worked, Restarted: s.Repairs[key].Restarted,
		}
		if r := s.Removals[key]; r != nil && !r.Done.IsZero() {
			entry.Removed = r.First
		}
		for _, reason := range slices.Sorted(maps.Keys(in.told)) {
			// An Event that is still queued would be lost with this agent.
			if t.reporter.Written(in.told[reason].at) {
				entry.Told = append(entry.Told, string(reason))
			}
		}
		for _, f := range in.Faults {
			if f.Kind != "" && f.Where != fault.AtStaging && !in.IsDriver() {
				entry.Mounts = append(entry.Mounts, journal.Mount{
					Kind: f.Kind, Name: f.Name, Volume: journal.Volume(f.Volume), Path: f.Path, HostPoint: f.HostPoint, Device: f.Device,
				})
			}
		}
		if len(entry.Mounts) > 0 || in.isStuck() {
			j.Incidents = append(j.Incidents, entry)
		}
	}
	for _, c := range s.Snapshot.Connections {
		if d := t.deaths[c.ID]; d != nil && d.counted {
			j.Deaths = append(j.Deaths, c.Device)
		}
	}
	slices.Sort(j.Deaths)
	j.History = t.History()
}

// LostMounts returns the mounts that the pods of a journal's incidents have lost.
func LostMounts(incidents ...journal.Incident) (all []fault.Fault) {
	for _, entry := range incidents {
		for _, m := range entry.Mounts {
			all = append(all, fault.Fault{
				Use:       fault.Use{Pod: entry.Pod.Key, Kind: m.Kind, Name: m.Name, Volume: fault.Volume(m.Volume), Path: m.Path},
				Condition: fault.Condition{Device: m.Device, State: fault.Dead, Began: entry.Began, Noticed: entry.Began},
				Where:     fault.OnHost, HostPoint: m.HostPoint,
			})
		}
	}
	return all
}

// Resume takes over an earlier agent's incidents. The snapshot must have been made with LostMounts in mind.
func (t *Tracker) Resume(s policy.Situation, j journal.Journal) {
	for _, entry := range j.Incidents {
		pod := entry.Pod
		in := t.incidentOf(&policy.Pod{Key: pod.Key, UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name, Owner: policy.Owner(pod.Owner)})
		in.Faults, in.began, in.outcome = LostMounts(entry), entry.Began, report.Outcome(entry.Outcome)
		for _, reason := range entry.Told {
			in.told[policy.Reason(reason)] = telling{}
		}
		if len(in.Faults) == 0 {
			in.began = time.Time{} // it is only stuck
		}
		if s.Repairs[pod.Key] = (policy.RepairProgress{Worked: entry.Repaired, Restarted: entry.Restarted}); !entry.Removed.IsZero() {
			// A pod that was there when this agent started has its time of creation for its arrival, which is in whole seconds.
			s.Removals[pod.Key] = &policy.Removal{Of: in.Case, First: entry.Removed.Truncate(time.Second), Done: entry.Removed}
		}
	}
	for _, c := range s.Snapshot.Connections {
		if c.State != fault.Healthy && slices.Contains(j.Deaths, c.Device) {
			t.deaths[c.ID] = &death{Condition: c.Condition, counted: true, seen: s.Now}
		}
	}
	t.resumeHistory(j.History, s.Now)
}
