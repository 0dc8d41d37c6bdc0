// Package bubble runs tests in simulated time. Use it in place of synctest.Test.
package bubble

import (
	"runtime"
	"testing"
	"testing/synctest"
)

// Test is synctest.Test, on one processor if the race detector is on. The test must not be a parallel one.
//
// Go 1.26 gives all of a bubble's timers one context in the race detector, and the detector
// crashes if two threads fire timers at once. See https://go.dev/issue/78156.
func Test(t *testing.T, body func(*testing.T)) {
	t.Helper()
	if raceDetector {
		before := runtime.GOMAXPROCS(1)
		defer runtime.GOMAXPROCS(before)
	}
	synctest.Test(t, body)
}
