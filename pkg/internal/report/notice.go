package report

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// notice is what an Event says.
type notice struct {
	reason EventReason
	// text names no pod, so that the pods of one fate share an Event on their owner and their claim.
	text string
	// took is the time since the death, for an outcome.
	took time.Duration
	// steps are for one pod, and are left out of an Event that several share.
	steps    []advice.Step
	calm     bool // it is no warning
	audience Audience
}

// Audience says which objects get an Event that is about some pods.
type Audience int

// The audiences. The log always has a line.
const (
	PodsAndOwners Audience = iota
	OnlyOwners             // the pods are gone
	OnlyPods
	OnlyLog
)

// namedPods is how many pods a shared Event names, and toldSteps how many next steps an Event gives.
const namedPods, toldSteps = 10, 3

// message is for the owner or the claim of some pods, or with no names for any other object.
func (n notice) message(names ...string) string {
	text := n.text
	if n.took > 0 {
		text += fmt.Sprintf(" That took %v from the mount's death.", n.took.Round(time.Millisecond))
	}
	if len(names) > 1 {
		return "Pods " + some(names) + ": " + text
	}
	for i, step := range n.steps[:min(len(n.steps), toldSteps)] {
		if i == 0 {
			text += " Next step: " + step.String()
		} else {
			text += " ; or else: " + step.String()
		}
	}
	if len(names) == 1 {
		return "Pod " + names[0] + ": " + text
	}
	return text
}

func some(names []string) string {
	if more := len(names) - namedPods; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:namedPods], ", "), more)
	}
	return strings.Join(names, ", ")
}

// tell also writes to the claim of each broken volume.
func (r *Reporter) tell(c policy.Case, n notice, logged ...any) {
	r.tellAll([]*policy.Pod{c.Pod}, n, attributes(c, logged...)...)
	for _, f := range c.Faults {
		if pods.MayHaveClaim(c.Pod, f.Name) {
			r.events.share(c.Pod.Namespace+"/volume/"+f.Name, c.Pod.Name, n, func(ctx context.Context) (corev1.ObjectReference, error) {
				return r.Relatives.Claim(ctx, c.Pod, f.Name)
			})
		}
	}
}

// tellAll writes to the pods' owners too, since a pod's own Events are hard to find once it is gone. With no pod, it writes to the Node.
func (r *Reporter) tellAll(all []*policy.Pod, n notice, logged ...any) {
	level := slog.LevelWarn
	if n.calm {
		level = slog.LevelInfo
	}
	r.log.Log(context.Background(), level, n.message(), append(logged, "event", n.reason)...)
	if len(all) == 0 {
		r.events.add(nodeReference(r.events.node), n)
	}
	for _, pod := range all {
		if n.audience == PodsAndOwners || n.audience == OnlyPods {
			r.events.add(podReference(pod), n)
		}
		if n.audience == OnlyPods || n.audience == OnlyLog {
			continue
		}
		if owner, owned := ownerReference(pod); owned {
			r.events.share(pod.Workload(), pod.Name, n, just(owner))
		}
		if pods.MayHaveDeployment(pod) {
			r.events.share(pod.Workload()+"/deployment", pod.Name, n, func(ctx context.Context) (corev1.ObjectReference, error) {
				return r.Relatives.Deployment(ctx, pod)
			})
		}
	}
}

func attributes(c policy.Case, more ...any) []any {
	f := c.Faults[0]
	all := []any{"pod", c.Pod.String(), "volume", f.Name, "driver", f.Volume.Driver}
	if f.State != fault.Missing {
		all = append(all, "device", f.Device.String(), "state", f.State, "trigger", f.Trigger, "noticed", f.Noticed)
	}
	return append(all, more...)
}
