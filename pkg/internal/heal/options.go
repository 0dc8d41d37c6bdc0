package heal

import (
	"context"
	"log/slog"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// Faults is the kernel side's detector. Only the aborts and UsersOf may block.
type Faults interface {
	Snapshot() *fault.Snapshot
	Changed() <-chan struct{}
	Resurvey()
	Recheck()
	Yield() (resume func())
	Ask(fault.Questions)
	Recollect(fault.Recollection)
	Abort(ctx context.Context, connection uint64) error
	AbortForDrill(ctx context.Context, connection uint64) error
	UsersOf(fault.Device) (fault.Users, error)
}

// Mounts does a job's mount work, in a helper process.
type Mounts interface {
	Change(context.Context, []fault.MountChange) (made []fault.MountChange, err error)
	Repair(context.Context, fault.Repair) (fault.Repaired, error)
	Stop(context.Context, fault.Stop) (stopped []fault.Container, err error)
}

// Guard keeps containers from writing to bare targets.
type Guard interface {
	Order(fault.Orders)
	Claim([]fault.Target)
	Release([]fault.Target)
}

// Journal stores what the next agent is to know.
type Journal interface {
	Save(journal.Journal) error
}

// Pods knows the node's pods. None of its methods may block.
type Pods interface {
	policy.Pods
	Synced() bool
	Trouble() policy.Trouble
	Changed() <-chan struct{}
}

// Options is what a Healer works with.
type Options struct {
	Faults Faults
	Mounts Mounts
	// Search finds what would go with a pod. It reads the node's disk, and never waits for a daemon.
	Search   func(fault.Search) fault.Contents
	Pods     Pods
	Config   *config.Source
	Client   rest.Interface
	Holder   *hold.Holder
	Reporter *report.Reporter
	Log      *slog.Logger
	Node     string
	// Parallel is how many deletions may be under way at once.
	Parallel int
	// WholeNode is set if Pods knows every pod of the node, the healthy ones too.
	WholeNode bool
	// Self is the agent's own pod, if it runs in one.
	Self fault.PodUID
}

// Charge is what an agent gets once it is the one that acts on its node.
// It is zero for an agent that takes no lock, since it never taints the node or changes a mount.
type Charge struct {
	Guard   Guard
	Journal Journal
	// Earlier is what the agent before it has left in the journal.
	Earlier journal.Journal
}
