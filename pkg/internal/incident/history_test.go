package incident

import (
	"slices"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/journal"
)

func TestACrashLoopFlushesOnlyItsOwnClosedEpisodes(t *testing.T) {
	var tracker Tracker
	add := func(namespace string, ended time.Time) *episode {
		e := &episode{Episode: journal.Episode{Pods: []journal.PastPod{{Namespace: namespace, Ended: ended}}}}
		tracker.history = append(tracker.history, e)
		tracker.trimHistory()
		return e
	}
	want := []*episode{add("quiet", time.Now()), add("looping", time.Time{})}
	var loop []*episode
	for range 2 * maxEpisodes {
		loop = append(loop, add("looping", time.Now()))
	}
	want = append(want, loop[len(loop)-(maxEpisodes-len(want)):]...)
	if !slices.Equal(tracker.history, want) {
		t.Errorf("got %d episodes, from %+v on; want the quiet one, the open one and the latest", len(tracker.history), tracker.history[0])
	}
}
