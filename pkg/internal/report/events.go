package report

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// eventQueue writes Events in order, and outlasts an outage of the API server.
// client-go's recorder would drop an owner's Events after the 25th.
type eventQueue struct {
	client  rest.Interface
	node    string
	log     *slog.Logger
	pending chan *corev1.Event
	dropped func()
	latest  atomic.Pointer[time.Time] // when an Event was last added
}

func podReference(pod *policy.Pod) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)}
}

func ownerReference(pod *policy.Pod) (corev1.ObjectReference, bool) {
	o := pod.Owner
	return corev1.ObjectReference{APIVersion: o.APIVersion, Kind: o.Kind, Namespace: pod.Namespace, Name: o.Name, UID: types.UID(o.UID)},
		o.Kind != "" && !pod.Static
}

func (q *eventQueue) add(about corev1.ObjectReference, reason EventReason, warning bool, message string) {
	now := metav1.Now()
	event := &corev1.Event{
		// With the name chosen here, a retry cannot make a second Event.
		ObjectMeta:          metav1.ObjectMeta{Namespace: about.Namespace, Name: fmt.Sprintf("fusewatch.%x%s", now.UnixNano(), rand.String(6))},
		InvolvedObject:      about,
		Reason:              string(reason),
		Message:             strings.ToValidUTF8(message[:min(len(message), 1024)], ""),
		Type:                corev1.EventTypeNormal,
		Source:              corev1.EventSource{Component: "fusewatch", Host: q.node},
		ReportingController: "fusewatch",
		ReportingInstance:   q.node,
		FirstTimestamp:      now, LastTimestamp: now, Count: 1,
	}
	if warning {
		event.Type = corev1.EventTypeWarning
	}
	q.latest.Store(&now.Time)
	select {
	case q.pending <- event:
	default:
		q.dropped()
	}
}

// run writes Events until ctx ends, and then those still pending for up to a second.
func (q *eventQueue) run(ctx context.Context) {
	sending, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })()
	for sending.Err() == nil {
		select {
		case event := <-q.pending:
			q.awaitLull(event.FirstTimestamp.Time)
			q.send(sending, event)
		case <-ctx.Done():
			if len(q.pending) == 0 {
				return
			}
		}
	}
}

// awaitLull leaves the API server to a burst of deletions, until an Event is half a second old.
func (q *eventQueue) awaitLull(added time.Time) {
	const lull, patience = 30 * time.Millisecond, 500 * time.Millisecond
	for time.Since(*q.latest.Load()) < lull && time.Since(added) < patience {
		time.Sleep(lull)
	}
}

func (q *eventQueue) send(ctx context.Context, event *corev1.Event) {
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 5*time.Second) {
		err := q.client.Post().Namespace(event.Namespace).Resource("events").Body(event).Timeout(10 * time.Second).Do(ctx).Error()
		if err == nil || apierrors.IsAlreadyExists(err) {
			return
		}
		if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsNotFound(err) || apierrors.IsBadRequest(err) {
			q.log.Warn("an Event was refused", "error", err)
			q.dropped()
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}
