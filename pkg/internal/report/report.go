// Package report tells people what the agent saw and did: in the log, in Events and in metrics.
package report

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// EventReason is the reason field of the agent's Events.
type EventReason string

// The Event reasons.
const (
	PodDeleted         EventReason = "FusePodDeleted"
	PodEvicted         EventReason = "FusePodEvicted"
	PodSpared          EventReason = "FusePodSpared"
	DryRun             EventReason = "FuseDryRun"
	MountUnhealthy     EventReason = "FuseMountUnhealthy"
	MountMissing       EventReason = "FuseMountMissing"
	BackingOff         EventReason = "FuseBackingOff"
	PodStuck           EventReason = "FusePodStuck"
	MountRepaired      EventReason = "FuseMountRepaired"
	PodHealed          EventReason = "FuseHealed"
	PodNotHealed       EventReason = "FuseNotHealed"
	NotSeen            EventReason = "FuseReplacementNotSeen"
	RestageFailed      EventReason = "FuseRestageFailed"
	MountCleared       EventReason = "FuseMountCleared"
	MountPlugged       EventReason = "FuseMountPlugged"
	ConnectionAborted  EventReason = "FuseConnectionAborted"
	PodRepaired        EventReason = "FuseRepairedInPlace"
	RepairFailed       EventReason = "FuseRepairFailed"
	ContainerStopped   EventReason = "FuseContainerStopped"
	ContainerRestarted EventReason = "FuseContainerRestarted"
	DriverReplaced     EventReason = "FuseDriverReplaced"
	GateFailed         EventReason = "FuseReadinessGateFailed"
	FilesSetAside      EventReason = "FuseFilesSetAside"
	JournalFailed      EventReason = "FuseJournalFailed"
	NodeTainted        EventReason = "FuseNodeTainted"
	NodeUntainted      EventReason = "FuseNodeUntainted"
	LeftBehind         EventReason = "FuseLeftBehind"
)

// Outcome is how an incident ended.
type Outcome string

// The outcomes.
const (
	Healed          Outcome = "healed"
	Repaired        Outcome = "repaired"          // by its driver or the host
	RepairedInPlace Outcome = "repaired_in_place" // by the agent
	Restarted       Outcome = "restarted"         // a container was, and the pod has stayed
	NeedsPerson     Outcome = "needs_person"
	Unverified      Outcome = "unverified" // the pod was deleted, and no replacement was seen to work
	Deleted         Outcome = "deleted"    // by someone else; only the history has this one
)

// IsGood reports whether the pod, or its replacement, was seen with a working mount.
func (o Outcome) IsGood() bool {
	return o == Healed || o == Repaired || o == RepairedInPlace || o == Restarted
}

// Reporter does all of the telling. Its methods never block.
type Reporter struct {
	Metrics   *Metrics
	Relatives *pods.Relatives
	Advisor   *advice.Advisor
	log       *slog.Logger
	events    *eventQueue
}

// New returns a reporter, whose Events are written while Run runs.
func New(client rest.Interface, advisor *advice.Advisor, log *slog.Logger) *Reporter {
	metrics := NewMetrics()
	return &Reporter{metrics, pods.NewRelatives(client), advisor, log, &eventQueue{
		client: client, node: advisor.Node, log: log, pending: make(chan *entry, queueSize), shared: map[sharing]*entry{}, dropped: metrics.eventsDropped.Inc,
	}}
}

// Run writes Events until shortly after ctx ends.
func (r *Reporter) Run(ctx context.Context) { r.events.run(ctx) }

// Written reports whether every Event that was queued before some time has left the queue.
func (r *Reporter) Written(before time.Time) bool {
	settled := r.events.settled.Load()
	return settled != nil && settled.After(before)
}

// Died counts a connection's death. It is called once, and only if a running pod was on it.
func (r *Reporter) Died(f fault.Fault) {
	r.Metrics.deaths.WithLabelValues(faultLabel(f), string(f.Cause.Kind)).Inc()
	r.Metrics.timeToNotice.WithLabelValues(string(f.Trigger)).Observe(f.Noticed.Sub(f.Began).Seconds())
}

// Waiting logs a wait. There is no Event unless it lasts.
func (r *Reporter) Waiting(c policy.Case) {
	switch v := c.Verdict; {
	case v.Action == policy.Mend:
		r.log.Info("repairing a pod in place", attributes(c)...)
	case v.Action == policy.Wait && v.Reason != policy.LookingUp && v.Reason != policy.MayFinish && v.Reason != policy.Repairing:
		r.log.Info("waiting before healing a pod", attributes(c, "reason", v.Reason, "why", v.String())...)
	}
}

// Spared explains why a pod is left alone. first is false for an Event that renews an earlier one.
func (r *Reporter) Spared(f Finding, first bool) {
	v := f.Verdict
	if first {
		r.Metrics.refusals.WithLabelValues(string(v.Reason)).Inc()
	}
	reason, ok := map[policy.Reason]EventReason{
		policy.DryRun: DryRun, policy.NotDead: MountUnhealthy, policy.PlainDirectory: MountMissing, policy.BareHostPath: MountMissing,
		policy.BackingOff: BackingOff, policy.NotHelping: BackingOff, policy.RemountBackingOff: BackingOff,
	}[v.Reason]
	if !ok && f.Faults[0].SetAside {
		reason = MountMissing
	} else if !ok {
		reason = PodSpared
	}
	n := notice{reason: reason, calm: v.Reason == policy.Finished}
	n.text = fmt.Sprintf("%s The pod was not deleted: %s [%s].%s", describe(f.Faults), v, v.Reason, whyUnrepaired(f.Case))
	// The other reasons that need no person say all that there is to do.
	if f.NeedsPerson || v.Reason == policy.NotDead {
		n.steps = r.NextSteps(f)
	}
	r.tell(f.Case, n, "reason", v.Reason)
}

// Removed records a deletion or an eviction.
func (r *Reporter) Removed(c policy.Case, method config.Method) {
	if c.IsDriver() {
		r.Metrics.actions.WithLabelValues(driverReplaced, faultLabel(c.Faults[0])).Inc()
		r.tell(c, notice{reason: DriverReplaced, text: describe(c.Faults) + " The pod ran no other daemon, and was removed so that its replacement mounts again."})
		return
	}
	reason, action := PodDeleted, "deleted"
	if method == config.Evict {
		reason, action = PodEvicted, "evicted"
	}
	r.Metrics.actions.WithLabelValues(action, faultLabel(c.Faults[0])).Inc()
	text := fmt.Sprintf("%s The pod was %s so that its replacement gets a working mount.", describe(c.Faults), action)
	switch {
	case len(c.Stagings) == 0:
	case c.Stagings[0].DriversOwn:
		text += " The node is held until the driver has let go of the volume."
	default:
		text += " The node is held until kubelet has unstaged the volume."
	}
	r.tell(c, notice{reason: reason, text: text + whyUnrepaired(c)})
}

// Stopped records that some of a pod's containers have been sent SIGTERM.
func (r *Reporter) Stopped(c policy.Case, containers []fault.Container) {
	r.RepairStep(policy.Restart)
	var names []string
	for _, container := range containers {
		names = append(names, strconv.Quote(container.Name))
	}
	r.tell(c, notice{reason: ContainerStopped, text: fmt.Sprintf(
		"%s Container %s was stopped, so that kubelet starts it on the live mount; deleting the pod would have lost its local data.%s",
		describe(c.Faults), strings.Join(names, " and "), whyUnrepaired(c))})
}

// RepairStep counts a remount, a reattach or a restart that has worked for one pod.
func (r *Reporter) RepairStep(step policy.WorkKind) {
	r.Metrics.repairSteps.WithLabelValues(string(step), stepWorked).Inc()
}

// RepairFailed records a step that has failed for one pod. first is false for a repeated failure, which gets no Event.
func (r *Reporter) RepairFailed(c policy.Case, step policy.WorkKind, why string, first bool) {
	r.Metrics.repairSteps.WithLabelValues(string(step), stepFailed).Inc()
	c.Unrepaired = why
	if first {
		r.tell(c, notice{reason: RepairFailed, text: describe(c.Faults) + whyUnrepaired(c)}, "step", step)
	} else {
		r.log.Info("a repair in place has failed again", attributes(c, "why", why)...)
	}
}

// Unmounted tells of a pod that has been repaired in place, but has another volume with nothing on its target.
func (r *Reporter) Unmounted(c policy.Case, target string) {
	text := fmt.Sprintf("Volume %q has a live mount again, but nothing is mounted at %q, "+
		"and the guard is off, so the pod's next container would write to the node's disk. Delete the pod and create it again.", c.Faults[0].Name, target)
	r.tellAll([]*policy.Pod{c.Pod}, notice{reason: MountMissing, text: text}, "pod", c.Pod.String(), "path", target)
}

// Aborted records the end of a hung connection, for the pods that are now to be healed.
func (r *Reporter) Aborted(hang *policy.Hang) {
	r.Metrics.aborts.Inc()
	var users []*policy.Pod
	for _, c := range hang.Cases {
		users = append(users, c.Pod)
	}
	text := fmt.Sprintf("A FUSE daemon of driver %.70q had been hung for %v, so its connection was aborted. Writes that it had not finished are lost.",
		hang.Driver(), time.Since(hang.Noticed).Round(time.Second))
	r.tellAll(users, notice{reason: ConnectionAborted, text: text}, "device", hang.Device.String())
}

// Failed records a request that will be tried again.
func (r *Reporter) Failed(err error, first bool) {
	r.Metrics.apiErrors.Inc()
	if first {
		r.log.Warn("a request failed; trying again", "error", err)
	}
}

// GateFailed reports a readiness gate that cannot be written.
func (r *Reporter) GateFailed(pod *policy.Pod, want policy.Readiness, trouble policy.Trouble) {
	effect := "it cannot become Ready"
	if want == policy.GateFalse {
		effect = "it stays in its Service with a broken volume"
	}
	text := fmt.Sprintf("The pod's condition %s cannot be written, so %s: %s. The agent needs to patch pods/status, which the chart grants under readinessGate.enabled.",
		policy.ReadinessGate, effect, trouble.Error)
	r.tellAll([]*policy.Pod{pod}, notice{reason: GateFailed, text: text}, "pod", pod.String())
}

// Stuck reports a deleted pod that does not go. It may have no fault.
func (r *Reporter) Stuck(s advice.Subject, whyNotCleared string) {
	r.Metrics.refusals.WithLabelValues(string(policy.StuckTerminating)).Inc()
	text := "The pod is still terminating well after its grace period, and will not be deleted again."
	if len(s.Faults) > 0 && s.Faults[0].State == fault.Hung {
		text += " " + describe(s.Faults)
	}
	if whyNotCleared != "" {
		text += " The agent has not cleared its mounts: " + whyNotCleared + "."
	}
	r.tellAll([]*policy.Pod{s.Pod}, notice{reason: PodStuck, text: text, steps: r.Advisor.Steps(s)}, "pod", s.Pod.String())
}

// Recovered logs that a daemon answers again.
func (r *Reporter) Recovered(c policy.Case) {
	r.log.Info("the volume answers again", "pod", c.Pod.String(), "volume", c.Faults[0].Name)
}

// Ending is a pod's outcome. With an empty note, an earlier Event has said it all.
type Ending struct {
	policy.Case
	Outcome Outcome
	Took    time.Duration
	Note    string
}

// Count records an outcome in the metrics.
func (r *Reporter) Count(e Ending) {
	r.Metrics.incidents.WithLabelValues(string(e.Outcome)).Observe(e.Took.Seconds())
}

// Ended tells of an outcome.
func (r *Reporter) Ended(e Ending) {
	if e.Note == "" {
		return
	}
	reason := map[Outcome]EventReason{
		Healed: PodHealed, Repaired: MountRepaired, RepairedInPlace: PodRepaired, Restarted: ContainerRestarted, NeedsPerson: PodNotHealed, Unverified: NotSeen,
	}[e.Outcome]
	n := notice{reason: reason, text: fmt.Sprintf("Volume %q: %s.", e.Faults[0].Name, e.Note), took: e.Took, calm: e.Outcome != NeedsPerson}
	if e.Outcome == Healed || e.Outcome == NeedsPerson || e.Outcome == Unverified {
		n.audience = OnlyOwners
	}
	r.tell(e.Case, n, "outcome", e.Outcome, "took", e.Took)
}

// Held counts a hold for one volume.
func (r *Reporter) Held() { r.Metrics.holds.Inc() }

// Tainted tells the Node why it takes no new pods. The holder has logged that.
func (r *Reporter) Tainted(volumes []fault.Volume, deadline time.Time) {
	r.events.add(nodeReference(r.events.node), notice{reason: NodeTainted, text: describeTaint(volumes, deadline), calm: true})
}

// Untainted tells the Node that the taint has gone.
func (r *Reporter) Untainted(after time.Duration) {
	text := fmt.Sprintf("The taint %s was removed after %v.", policy.Taint, after.Round(time.Millisecond))
	r.events.add(nodeReference(r.events.node), notice{reason: NodeUntainted, text: text, calm: true})
}

// Restage is a hold that has ended with its volume still broken.
type Restage struct {
	fault.Staging
	Users     []*policy.Pod // all that it has had
	Left      []*policy.Pod // those that are still there
	MayChange bool          // the agent may clear
	Err       error         // of the last clear
}

// RestageFailed reports a hold that has run out.
func (r *Reporter) RestageFailed(failure Restage) {
	r.Metrics.restageFailures.Inc()
	n := notice{reason: RestageFailed, text: describeFailure(failure, r.events.node) + r.byHand(failure.Staging)}
	r.tellAll(failure.Users, n, "driver", failure.Volume.Driver, "path", failure.Path)
}

// byHand is the same for all of a volume's pods. It is empty, or begins with a space.
func (r *Reporter) byHand(staging fault.Staging) (text string) {
	for _, step := range r.Advisor.Fill(advice.Subject{Case: policy.Case{Stagings: []fault.Staging{staging}}}, policy.ByHand...) {
		text += " Next step: " + step.String()
	}
	return text
}

// MountChanged records a clear, a plug or a directory that was set aside, for the pods whose volume it was.
// A warning goes to the pods and their owners, and any other change to ifRoutine.
func (r *Reporter) MountChanged(change fault.MountChange, users []*policy.Pod, ifRoutine Audience) {
	reason, action := MountPlugged, "plugged"
	switch change.Action {
	case fault.Clear:
		reason, action = MountCleared, "cleared"
	case fault.Unblock:
		reason, action = MountCleared, "unblocked"
	case fault.SetAside:
		reason, action = FilesSetAside, "set_aside"
	}
	r.Metrics.mountActions.WithLabelValues(action).Inc()
	n := notice{reason: reason, text: describeChange(change, r.events.node), calm: reason == MountCleared || change.Action == fault.Fill}
	if n.calm {
		n.audience = ifRoutine
	}
	r.tellAll(users, n, "path", change.Path)
}

// JournalFailed tells the Node what a journal that cannot be read or written costs.
func (r *Reporter) JournalFailed(effect string, err error) {
	r.tellAll(nil, notice{reason: JournalFailed, text: effect + ": " + pods.Quote(err) + "."})
}

// Leaves tells what stays on the node, if anything does, when its agent stops and has no successor.
func (r *Reporter) Leaves(ctx context.Context, left fault.LeftBehind) {
	items := r.describeLeft(left)
	if len(items) == 0 {
		return
	}
	const heading, told = "The agent has stopped. If no other follows, this stays on the node:", 50
	r.log.Warn(heading, "items", items, "event", LeftBehind)
	if more := len(items) - told; more > 0 {
		items = append(items[:told], fmt.Sprintf(`And %d more: look in fusewatch/stranded under kubelet's directory, and run "findmnt -t fuse.fusewatch".`, more))
	}
	// It has commands for root, so it goes to the agents' namespace, where no tenant can forge one.
	about := nodeReference(r.events.node)
	if self := r.Advisor.Pods.Get(r.Advisor.Self); self != nil {
		about = podReference(self)
	}
	r.events.writeNow(ctx, about, notice{reason: LeftBehind, text: heading + LeftItem + strings.Join(items, LeftItem)})
}

// LeftItem comes before each item of a LeftBehind Event.
const LeftItem = " * "
