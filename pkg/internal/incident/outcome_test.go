package incident

import (
	"log/slog"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

type onePod struct{ *policy.Pod }

func (p onePod) Get(fault.PodUID) *policy.Pod { return p.Pod }
func (p onePod) All() []*policy.Pod           { return []*policy.Pod{p.Pod} }

func TestAStuckStaticPodThatComesBackIsNoLongerFollowed(t *testing.T) {
	pod := &policy.Pod{Key: "hash", Static: true}
	s := &Scene{Situation: policy.Situation{Snapshot: &fault.Snapshot{}, Pods: onePod{pod}, Repairs: map[fault.PodUID]policy.RepairProgress{}}}
	tracker := NewTracker(report.New(nil, &advice.Advisor{}, slog.New(slog.DiscardHandler)), true)
	tracker.Resume(s.Situation, journal.Journal{Incidents: []journal.Incident{{Pod: journal.Pod{Key: pod.Key}, Told: []string{string(policy.StuckTerminating)}}}})
	for _, s.Now = range []time.Time{time.Now(), time.Now().Add(time.Minute)} {
		s.Agenda = wake.NewAgenda(s.Now, s.Now)
		tracker.Follow(s)
	}
	if tracker.IsOpen(pod.Key) {
		t.Error("its incident is still open")
	}
}
