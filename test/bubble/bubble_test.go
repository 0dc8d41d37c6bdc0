package bubble

import (
	"sync"
	"testing"
	"time"
)

// A timer that is already due fires on the thread of the goroutine that waits for it.
func TestTimersThatFireAtOnceDoNotCrashTheRaceDetector(t *testing.T) {
	const goroutines, rounds = 4, 100_000
	Test(t, func(t *testing.T) {
		start := time.Now()
		var waiting sync.WaitGroup
		for range goroutines {
			waiting.Go(func() {
				timer := time.NewTimer(time.Hour)
				for range rounds {
					for _, pause := range []time.Duration{0, time.Second} {
						timer.Reset(pause)
						<-timer.C
					}
				}
			})
		}
		waiting.Wait()
		if passed := time.Since(start); passed != rounds*time.Second {
			t.Errorf("%v of simulated time passed, want %v", passed, rounds*time.Second)
		}
	})
}
