package policy

import (
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

const (
	// TeardownTime is how long kubelet gets after a grace period to unmount and unstage.
	TeardownTime = 30 * time.Second
	maxHold      = 2 * time.Minute
	// A driver that is merely restarting is not worth an Event.
	driverPatience = 30 * time.Second
	// A daemon that unmounts itself was told to stop, perhaps along with its
	// plugin, whose socket lingers. A hold would then end early, and let the
	// replacements onto the bare directory.
	pluginExitTime = 3 * time.Second
)

// User is a pod on this node that wants a staged volume, with Decide's verdict on it.
type User struct {
	Pod     *Pod
	Verdict Verdict
	Mounted bool
}

// Volume is a broken staging and its users.
type Volume struct {
	Staging fault.Staging
	Users   []User
	Holding bool          // its hold has begun
	Begun   bool          // a user has been removed already, so that its replacement is on the way
	Budget  time.Duration // for how much longer the node may be held
}

// Restage decides whether to hold the node and delete all of a staged volume's
// users. kubelet unstages only when no pod on the node wants the volume, so
// deleting fewer than all, or letting a replacement land, heals nothing. With
// Delete, the verdict's Until is the hold's deadline.
func Restage(v Volume, cfg *config.Config, now time.Time) Verdict {
	if !cfg.Drivers.Passes(v.Staging.Volume.Driver) {
		return spare(DriverExcluded)
	}
	if !cfg.Restage {
		return spare(RestagingOff)
	}
	result := Verdict{Action: Delete, Reason: MountDead}
	deadline := now
	for _, user := range v.Users {
		gone, obstacle := leaves(user, v, cfg, now)
		switch {
		case obstacle != "":
			return Verdict{Action: Spare, Reason: UserInTheWay, Detail: fmt.Sprintf("pod %s is in the way: %s", user.Pod, obstacle)}
		case v.Holding:
		case gone.Sub(now) > maxHold:
			result = Verdict{Action: Wait, Reason: Restaging, Detail: fmt.Sprintf("pod %s is terminating", user.Pod), Until: gone.Add(-maxHold)}
		case user.Verdict.Action == Wait:
			result = user.Verdict
		}
		if gone.After(deadline) {
			deadline = gone
		}
	}
	noticed := v.Staging.Connection.Noticed
	switch patience := noticed.Add(driverPatience); {
	case result.Action == Wait:
		return result
	case v.Staging.Bare && !v.Holding && !v.Begun && now.Before(noticed.Add(pluginExitTime)):
		return Verdict{Action: Wait, Reason: Restaging, Until: noticed.Add(pluginExitTime)}
	case !v.Staging.DriverUp && now.Before(patience):
		// The taint could lock out the driver's own pod.
		return Verdict{Action: Wait, Reason: DriverDown, Until: patience}
	case !v.Staging.DriverUp:
		return spare(DriverDown)
	case !v.Holding && deadline.Sub(now) > v.Budget:
		return Verdict{Action: Spare, Reason: BudgetSpent, Until: now.Add(10 * time.Second)}
	}
	result.Until = deadline
	return result
}

// leaves returns by when a user will have let go of the volume, or why it will not.
func leaves(user User, v Volume, cfg *config.Config, now time.Time) (gone time.Time, obstacle string) {
	pod := user.Pod
	if pod.Terminating() {
		gone = pod.Deadline.Add(TeardownTime)
		if user.Mounted && !v.Holding && !now.Before(gone) {
			return gone, reasons[StuckTerminating]
		}
		return gone, ""
	}
	grace := Grace(pod, cfg)
	switch {
	case user.Verdict.Action == Spare:
		obstacle = user.Verdict.String()
	case pod.PassesTaint:
		obstacle = "it tolerates the taint or names its node, so its replacement would inherit the dead mount"
	case grace+TeardownTime > maxHold:
		obstacle = fmt.Sprintf("its grace period of %v is too long to hold the node for; see maxGracePeriod", grace)
	case v.Staging.Bare && cfg.Method == config.Evict && len(v.Users) > 1 && !v.Holding:
		obstacle = "a disruption budget could refuse it halfway, and the others' replacements would then write to the node's disk"
	}
	return now.Add(grace + TeardownTime), obstacle
}
