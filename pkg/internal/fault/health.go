package fault

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// TriggerStatus says whether a trigger is attached and has passed its self-test.
type TriggerStatus struct {
	Name   Trigger
	Live   bool
	Hook   string // where it is attached, if live
	Reason string // why it is not live
	// Confirms is set if it names the connection that has ended, and the cause. Other triggers rely on fusectl.
	Confirms bool
}

// Health is how well the detector can see.
type Health struct {
	Started    bool // each trigger has been tried
	FUSE       bool // the fuse module is loaded
	Triggers   []TriggerStatus
	SelfTest   error // why fusectl is not trusted
	LastScan   time.Time
	LostEvents uint64
}

// Live reports whether a trigger works.
func (h Health) Live(name Trigger) bool {
	return slices.ContainsFunc(h.Triggers, func(t TriggerStatus) bool { return t.Name == name && t.Live })
}

// SeesTeardowns reports whether eBPF can confirm a death by itself. Its last resort is live without that.
func (h Health) SeesTeardowns() bool {
	return slices.ContainsFunc(h.Triggers, func(t TriggerStatus) bool { return t.Live && t.Confirms })
}

// Scanned reports whether the triggers have been tried, and the first scan has finished.
func (h Health) Scanned() bool { return h.Started && !h.LastScan.IsZero() }

// Blind says why the detector would miss a death, or is nil.
func (h Health) Blind(scanInterval time.Duration) error {
	switch {
	case !h.Scanned():
		return errors.New("the first scan has not finished")
	case h.SelfTest != nil && !h.SeesTeardowns():
		return fmt.Errorf("nothing can confirm a death; the container must be privileged, and the kernel's fusectl must pass the self-test: %w", h.SelfTest)
	default:
		return h.Stalled(scanInterval)
	}
}

// Stalled says that scans have stopped finishing, or is nil.
func (h Health) Stalled(scanInterval time.Duration) error {
	if !h.LastScan.IsZero() && time.Since(h.LastScan) > 2*scanInterval+time.Minute {
		return fmt.Errorf("no scan has finished since %s", h.LastScan.Format(time.RFC3339))
	}
	return nil
}
