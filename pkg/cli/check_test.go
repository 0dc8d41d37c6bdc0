//go:build linux

package cli

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func TestCheckWaitsUntilTheHealthShowsTheFirstScan(t *testing.T) {
	var c checker
	snapshot, health := &fault.Snapshot{Surveyed: time.Now()}, fault.Health{Started: true}
	if c.settled(health, snapshot) {
		t.Errorf("check goes on, and then fails with %q", health.Blind(time.Second))
	}
	health.LastScan = time.Now()
	if !c.settled(health, snapshot) {
		t.Error("check still waits after the first scan")
	}
}
