// Package report tells people what the agent saw and did: in the log, in Events and in metrics.
package report

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// EventReason is the reason field of the agent's Events.
type EventReason string

// The Event reasons.
const (
	PodDeleted     EventReason = "FusePodDeleted"
	PodEvicted     EventReason = "FusePodEvicted"
	PodSpared      EventReason = "FusePodSpared"
	DryRun         EventReason = "FuseDryRun"
	MountUnhealthy EventReason = "FuseMountUnhealthy"
	MountMissing   EventReason = "FuseMountMissing"
	BackingOff     EventReason = "FuseBackingOff"
	PodStuck       EventReason = "FusePodStuck"
	MountRepaired  EventReason = "FuseMountRepaired"
	PodHealed      EventReason = "FuseHealed"
	PodNotHealed   EventReason = "FuseNotHealed"
)

// Outcome is how an incident ended.
type Outcome string

// The outcomes.
const (
	Healed      Outcome = "healed"
	Repaired    Outcome = "repaired"
	NeedsPerson Outcome = "needs_person"
)

// Reporter does all of the telling. Its methods never block.
type Reporter struct {
	Metrics *Metrics
	log     *slog.Logger
	events  *eventQueue
}

// New returns a reporter, whose Events are written while Run runs.
func New(client rest.Interface, node string, log *slog.Logger) *Reporter {
	metrics := NewMetrics()
	return &Reporter{metrics, log, &eventQueue{
		client: client, node: node, log: log, pending: make(chan *corev1.Event, 4096), dropped: metrics.eventsDropped.Inc,
	}}
}

// Run writes Events until shortly after ctx ends.
func (r *Reporter) Run(ctx context.Context) { r.events.run(ctx) }

// Died counts a connection's death. It is called once, and only if a running pod was on it.
func (r *Reporter) Died(c *fault.Connection, driver string) {
	r.Metrics.deaths.WithLabelValues(driverLabel(driver), string(c.Cause.Kind)).Inc()
	r.Metrics.timeToNotice.WithLabelValues(string(c.Trigger)).Observe(c.Noticed.Sub(c.Began).Seconds())
}

// Waiting logs a wait. There is no Event until its end.
func (r *Reporter) Waiting(c policy.Case, v policy.Verdict) {
	if v.Reason != policy.LookingUp && v.Reason != policy.MayFinish {
		r.log.Info("waiting before deleting a pod", attributes(c, "reason", v.Reason, "why", v.String())...)
	}
}

// Spared explains why a pod is left alone. If a volume of its must be staged again, it gives the remedy.
func (r *Reporter) Spared(c policy.Case, v policy.Verdict, staged bool) {
	r.Metrics.refusals.WithLabelValues(string(v.Reason)).Inc()
	reason, ok := map[policy.Reason]EventReason{
		policy.DryRun: DryRun, policy.NotDead: MountUnhealthy, policy.PlainDirectory: MountMissing, policy.BackingOff: BackingOff,
	}[v.Reason]
	if !ok {
		reason = PodSpared
	}
	message := fmt.Sprintf("Pod %s was not deleted: %s [%s].", c.Pod.Name, v, v.Reason)
	if staged && v.Reason != policy.DryRun && v.Reason != policy.PlainDirectory {
		message += fmt.Sprintf(" To heal it by hand: kubectl cordon %[1]s, delete every pod there that uses the volume, wait until they are gone, kubectl uncordon %[1]s.", r.events.node)
	}
	r.tell(c, reason, v.Reason != policy.Finished, Describe(c.Ailments)+" "+message, "reason", v.Reason)
}

// Removed records a deletion or an eviction.
func (r *Reporter) Removed(c policy.Case, evicted, staged bool) {
	reason, action := PodDeleted, "deleted"
	if evicted {
		reason, action = PodEvicted, "evicted"
	}
	r.Metrics.actions.WithLabelValues(action, driverLabel(c.Ailments[0].Volume.Driver)).Inc()
	message := fmt.Sprintf("%s Pod %s was %s so that its replacement gets a working mount.", Describe(c.Ailments), c.Pod.Name, action)
	if staged {
		message += " The node is held until kubelet has unstaged the volume."
	}
	r.tell(c, reason, true, message)
}

// Failed records a request that will be tried again.
func (r *Reporter) Failed(err error, first bool) {
	r.Metrics.apiErrors.Inc()
	if first {
		r.log.Warn("a request failed; trying again", "error", err)
	}
}

// Stuck reports a deleted pod that does not go.
func (r *Reporter) Stuck(c policy.Case) {
	r.Metrics.refusals.WithLabelValues(string(policy.StuckTerminating)).Inc()
	r.tell(c, PodStuck, true, fmt.Sprintf("Pod %s is still terminating well after its grace period, and will not be deleted again. Check its finalizers, its driver and kubelet's log.", c.Pod.Name))
}

// Recovered logs that a daemon answers again.
func (r *Reporter) Recovered(c policy.Case) {
	r.log.Info("the volume answers again", "pod", c.Pod.String(), "volume", c.Ailments[0].Name)
}

// Ended records an incident's outcome. With an empty note, an earlier Event has said it all.
func (r *Reporter) Ended(c policy.Case, outcome Outcome, took time.Duration, note string) {
	r.Metrics.incidents.WithLabelValues(string(outcome)).Observe(took.Seconds())
	if note == "" {
		return
	}
	message := fmt.Sprintf("Volume %q of pod %s, %v after its mount died: %s.", c.Ailments[0].Name, c.Pod.Name, took.Round(time.Millisecond), note)
	reason := map[Outcome]EventReason{Healed: PodHealed, Repaired: MountRepaired, NeedsPerson: PodNotHealed}[outcome]
	r.tell(c, reason, outcome == NeedsPerson, message, "outcome", outcome, "took", took)
}

// Held counts a hold for one volume.
func (r *Reporter) Held() { r.Metrics.holds.Inc() }

// tell writes to the pod's owner too, since a pod's own Events are hard to find once it is gone.
func (r *Reporter) tell(c policy.Case, reason EventReason, warning bool, message string, more ...any) {
	level := slog.LevelInfo
	if warning {
		level = slog.LevelWarn
	}
	r.log.Log(context.Background(), level, message, attributes(c, append(more, "event", reason)...)...)
	if reason != PodHealed && reason != PodNotHealed {
		r.events.add(podReference(c.Pod), reason, warning, message)
	}
	if owner, ok := ownerReference(c.Pod); ok {
		r.events.add(owner, reason, warning, message)
	}
}

func attributes(c policy.Case, more ...any) []any {
	a := c.Ailments[0]
	all := []any{"pod", c.Pod.String(), "volume", a.Name, "driver", a.Volume.Driver}
	if conn := a.Connection; conn != nil {
		all = append(all, "device", conn.Device.String(), "state", conn.State, "trigger", conn.Trigger, "noticed", conn.Noticed)
	}
	return append(all, more...)
}

// Describe says in a sentence or three what is wrong with a pod's volumes. Text from outside is quoted.
func Describe(ailments []policy.Ailment) string {
	var sentences []string
	for _, a := range ailments[:min(3, len(ailments))] {
		volume := fmt.Sprintf("FUSE volume %.100q", a.Name)
		if a.Volume.Driver != "" {
			volume += fmt.Sprintf(" of driver %.70q", a.Volume.Driver)
		}
		switch c := a.Connection; {
		case c == nil:
			sentences = append(sentences, volume+" has become a plain directory: what the pod writes there does not reach the volume.")
		case c.State == fault.Dead:
			sentences = append(sentences, fmt.Sprintf("%s is dead: %s (seen by %s).", volume, c.Cause, c.Trigger))
		default:
			sentences = append(sentences, fmt.Sprintf("%s is %s: %s.", volume, c.State, c.Detail))
		}
	}
	return strings.Join(sentences, " ")
}
