package report

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

const (
	// maxMessage has room for the names of a full node's pods. The API's limit of 1 KiB is only for Events with an eventTime.
	maxMessage = 32 << 10
	// A failed Event is tried again after a pause that doubles between these two.
	firstRetry, lastRetry = 100 * time.Millisecond, 20 * time.Second
	// One that admission denies is given up after refusalPatience.
	refusalPatience = 10 * time.Minute
	drainTime       = time.Second
	queueSize       = 4096
	requestTimeout  = 10 * time.Second
)

// eventQueue writes Events, in order unless one fails, and outlasts an outage of the API server.
// client-go's recorder would drop an owner's Events after the 25th.
type eventQueue struct {
	client  rest.Interface
	node    string
	log     *slog.Logger
	pending chan *entry
	retries []*entry // the soonest first; only run uses it
	dropped func()
	latest  atomic.Pointer[time.Time] // when an Event was last added
	settled atomic.Pointer[time.Time] // when none was last left to write

	mu     sync.Mutex
	shared map[sharing]*entry
}

func podReference(pod *policy.Pod) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)}
}

// nodeReference has the node's name as its UID, as kubelet's own Events do, so that "kubectl describe node" finds it.
func nodeReference(node string) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node, UID: types.UID(node)}
}

func ownerReference(pod *policy.Pod) (corev1.ObjectReference, bool) {
	o := pod.Owner
	return corev1.ObjectReference{APIVersion: o.APIVersion, Kind: o.Kind, Namespace: pod.Namespace, Name: o.Name, UID: types.UID(o.UID)},
		o.Kind != "" && !pod.Static
}

// subject finds the object that an Event is about, when that is sent. The Event is dropped if the result is zero.
type subject func(context.Context) (corev1.ObjectReference, error)

func just(about corev1.ObjectReference) subject {
	return func(context.Context) (corev1.ObjectReference, error) { return about, nil }
}

// entry is an Event that is yet to be written.
type entry struct {
	notice
	about subject
	added time.Time
	// sharing is zero unless it is about the owner or the claim of pods.
	sharing sharing
	pods    []string

	// These are set from the first attempt on.
	event *corev1.Event
	pause time.Duration
	at    time.Time
}

// sharing is what pods must have in common to share an Event.
type sharing struct {
	group, text string
	reason      EventReason
}

func (q *eventQueue) add(about corev1.ObjectReference, n notice) {
	q.enqueue(&entry{notice: n, about: just(about)})
}

// writeNow passes the queue, which an outage may have filled. It is for an agent that is stopping, and so outlasts ctx.
func (q *eventQueue) writeNow(ctx context.Context, about corev1.ObjectReference, n notice) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTime)
	defer cancel()
	e := &entry{notice: n, about: just(about), added: time.Now()}
	e.event = q.compose(e)
	if err := q.write(ctx, e); err != nil {
		q.log.Warn("an Event could not be written", "error", err)
	}
}

// share adds a pod to the Event that says the same of its group, if that is still queued.
func (q *eventQueue) share(group, pod string, n notice, about subject) {
	q.mu.Lock()
	defer q.mu.Unlock()
	key := sharing{group, n.text, n.reason}
	if e := q.shared[key]; e == nil {
		if e = (&entry{notice: n, about: about, sharing: key, pods: []string{pod}}); q.enqueue(e) {
			q.shared[key] = e
		}
	} else if !slices.Contains(e.pods, pod) {
		e.pods, e.took = append(e.pods, pod), max(e.took, n.took)
	}
}

func (q *eventQueue) enqueue(e *entry) (queued bool) {
	e.added = time.Now()
	q.latest.Store(new(e.added))
	select {
	case q.pending <- e:
		return true
	default:
		q.dropped()
		return false
	}
}

// compose closes an entry to further pods.
func (q *eventQueue) compose(e *entry) *corev1.Event {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.shared, e.sharing)
	message, added := e.message(e.pods...), metav1.NewTime(e.added)
	event := &corev1.Event{
		// With the name chosen here, a retry cannot make a second Event.
		ObjectMeta:          metav1.ObjectMeta{Name: fmt.Sprintf("fusewatch.%x%s", e.added.UnixNano(), rand.String(6))},
		Reason:              string(e.reason),
		Message:             strings.ToValidUTF8(message[:min(len(message), maxMessage)], ""),
		Type:                corev1.EventTypeWarning,
		Source:              corev1.EventSource{Component: "fusewatch", Host: q.node},
		ReportingController: "fusewatch",
		ReportingInstance:   q.node,
		FirstTimestamp:      added, LastTimestamp: added, Count: 1,
	}
	if e.calm {
		event.Type = corev1.EventTypeNormal
	}
	return event
}

// run writes Events until ctx ends, and then those still pending for up to drainTime.
func (q *eventQueue) run(ctx context.Context) {
	sending, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(drainTime, stop) })()
	for sending.Err() == nil {
		var due <-chan time.Time
		if now := time.Now(); len(q.retries) > 0 {
			due = time.After(q.retries[0].at.Sub(now))
		} else if len(q.pending) == 0 {
			q.settled.Store(&now)
		}
		select {
		case next := <-q.pending:
			q.awaitLull(next.added)
			next.event = q.compose(next)
			q.send(sending, next)
		case <-due:
			next := q.retries[0]
			q.retries = q.retries[1:]
			q.send(sending, next)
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

func (q *eventQueue) write(ctx context.Context, e *entry) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	about, err := e.about(ctx)
	if about.Name == "" {
		return err
	}
	e.event.Namespace, e.event.InvolvedObject = cmp.Or(about.Namespace, metav1.NamespaceDefault), about
	return q.client.Post().Namespace(e.event.Namespace).Resource("events").Body(e.event).Do(ctx).Error()
}

// send puts a failed Event aside, so that a broken webhook in one namespace holds up no other's.
func (q *eventQueue) send(ctx context.Context, r *entry) {
	err := q.write(ctx, r)
	if err == nil || apierrors.IsAlreadyExists(err) {
		return
	}
	// These two mean that the agent lacks the right, or that the namespace is going.
	hopeless := apierrors.IsForbidden(err) || apierrors.IsNotFound(err)
	refusedForLong := pods.Refused(err) && time.Since(r.added) > refusalPatience
	if hopeless || refusedForLong || len(q.retries) >= queueSize {
		q.log.Warn("an Event could not be written", "error", err)
		q.dropped()
		return
	}
	r.pause = min(max(2*r.pause, firstRetry), lastRetry)
	r.at = time.Now().Add(r.pause)
	i, _ := slices.BinarySearchFunc(q.retries, r, func(a, b *entry) int { return a.at.Compare(b.at) })
	q.retries = slices.Insert(q.retries, i, r)
}
