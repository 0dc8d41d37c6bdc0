package incident

import (
	"slices"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/journal"
)

func TestACrashLoopFlushesOnlyItsOwnClosedEpisodes(t *testing.T) {
	const quiet = 20
	for pods, fitting := range map[int]int{1: maxEpisodes - quiet - 1, 100: (maxPastPods - quiet - 1) / 100} {
		var tracker Tracker
		add := func(namespace string, pods int, ended time.Time) *episode {
			e := &episode{Episode: journal.Episode{Pods: slices.Repeat([]journal.PastPod{{Namespace: namespace, Ended: ended}}, pods)}}
			tracker.history = append(tracker.history, e)
			tracker.trimHistory()
			return e
		}
		var want, loop []*episode
		for range quiet {
			want = append(want, add("quiet", 1, time.Now()))
		}
		want = append(want, add("looping", 1, time.Time{}))
		for range 2 * maxEpisodes {
			loop = append(loop, add("looping", pods, time.Now()))
		}
		if want = append(want, loop[len(loop)-fitting:]...); !slices.Equal(tracker.history, want) {
			t.Errorf("a loop of %d pods has left %d episodes; want the quiet ones, the open one and its latest %d", pods, len(tracker.history), fitting)
		}
	}
}
