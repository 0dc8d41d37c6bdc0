package fault

import "fmt"

// CauseKind is why a connection ended. The eBPF trigger can tell, and so can the status of its daemon's pod.
type CauseKind string

// The kinds of cause.
const (
	Unexplained  CauseKind = "unknown"
	Killed       CauseKind = "killed"
	Crashed      CauseKind = "crashed"
	Exited       CauseKind = "exited"
	OOMKilled    CauseKind = "oom-killed"
	Closed       CauseKind = "closed"
	Aborted      CauseKind = "aborted"
	ForceUnmount CauseKind = "force-unmounted"
	PodDeleted   CauseKind = "pod-deleted"
	Drill        CauseKind = "drill"
)

// CauseKinds lists every kind of cause.
var CauseKinds = []CauseKind{Unexplained, Killed, Crashed, Exited, OOMKilled, Closed, Aborted, ForceUnmount, PodDeleted, Drill}

// Cause says why a connection ended. It is zero while the connection is up.
type Cause struct {
	Kind    CauseKind
	Process string // the name of the process that ended it, chosen by that process
	Code    int    // the signal or the exit status
	// ByKernel is set if a kernel thread aborted it. A request time-out is the usual reason, but the event does not say.
	ByKernel bool
	// Pod is the daemon's, as NAMESPACE/NAME, if that is where the cause lies.
	Pod string
}

func (c Cause) String() string {
	switch c.Kind {
	case Killed:
		return fmt.Sprintf("its daemon %q was killed by signal %d", c.Process, c.Code)
	case Crashed:
		return fmt.Sprintf("its daemon %q crashed with signal %d", c.Process, c.Code)
	case Exited:
		return fmt.Sprintf("its daemon %q exited with status %d", c.Process, c.Code)
	case OOMKilled:
		if c.Pod != "" {
			return fmt.Sprintf("the container of its daemon %q, in pod %s, was killed for lack of memory", c.Process, c.Pod)
		}
		return fmt.Sprintf("its daemon %q was killed for lack of memory", c.Process)
	case PodDeleted:
		return fmt.Sprintf("its daemon %q ended when pod %s was deleted, as in a rollout", c.Process, c.Pod)
	case Drill:
		return "a drill has ended the connection"
	case Closed:
		return fmt.Sprintf("its daemon %q closed the connection", c.Process)
	case Aborted:
		if c.ByKernel {
			return "the kernel aborted the connection, as it does when a request times out"
		}
		return fmt.Sprintf("%q aborted the connection", c.Process)
	case ForceUnmount:
		return fmt.Sprintf("%q unmounted it by force", c.Process)
	default:
		return "its daemon ended or the connection was aborted"
	}
}
