package policy

import (
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Remedy is what is done for a pod, as the preflight and the history tell it.
type Remedy string

// The remedies, from the one that loses least.
const (
	RepairedInPlace Remedy = "repair"
	Restarted       Remedy = "restart" // of a container
	Replaced        Remedy = "replace"
	Restaged        Remedy = "restage" // replaced, while the node is tainted
	Undecided       Remedy = "undecided"
	NoRemedy        Remedy = "none"
)

// Remedy is the one that the verdict leads to.
func (c *Case) Remedy() Remedy {
	switch v := c.Verdict; {
	case v.NeedsPerson():
		return NoRemedy
	case v.Reason == Restarting:
		return Restarted
	case v.Reason == Repairing && c.afterRemount != "":
		return c.afterRemount
	case v.Action == Mend, v.Action == Clear, v.Reason == StaleProcess:
		return RepairedInPlace
	case v.Action == Delete && len(c.Stagings) > 0:
		return Restaged
	case v.Action == Delete, v.Reason == Repairing:
		return Replaced
	default:
		return Undecided
	}
}

// FallsShort reports whether a pod would get a worse remedy than its user can expect.
func (c *Case) FallsShort() bool {
	return c.Ungranted.Name != "" || c.Unrepaired != "" && c.Verdict.Action == Delete && prefersRepair(c)
}

// Loss says what a remedy takes from a pod. Writes that the daemon had not finished are lost in any case.
func (r Remedy) Loss(pod *Pod, cfg *config.Config) string {
	losesVolumes := pod.HasExpendable || !cfg.SpareLocalData && (len(pod.EmptyDirs) > 0 || pod.Ephemeral != "")
	switch {
	case r == RepairedInPlace:
		return "open files"
	case r == Restarted:
		return "a container's memory and files"
	case r != Replaced && r != Restaged:
		return ""
	case losesVolumes:
		return "memory, containers' files and local volumes"
	default:
		return "memory and containers' files"
	}
}

// Broken reports whether the pod itself has a dead mount, or a plain directory in its place. A hung daemon may recover.
func (c *Case) Broken() bool {
	return slices.ContainsFunc(c.Faults, func(f fault.Fault) bool {
		own := f.Where == fault.OnHost || f.Where == fault.InContainer
		return own && f.State.Lost()
	})
}
