package pods

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Informer holds pods, by the name of their folder on the node.
type Informer struct {
	controller cache.Controller
	changed    wake.Signal

	mu   sync.RWMutex
	pods map[fault.PodUID]*policy.Pod
	// mirrors are kept apart, so that none can take the place of a pod whose UID the API server has chosen.
	mirrors map[fault.PodUID]*policy.Pod
	trouble policy.Trouble
}

// stored is what client-go keeps in place of each whole pod.
type stored struct {
	metav1.ObjectMeta
	pod *policy.Pod
}

// OnNode follows the pods of one node. An empty name would select the unscheduled pods.
func OnNode(client rest.Interface, node, kubeletDir string) *Informer {
	return newInformer(client, fields.OneTermEqualSelector("spec.nodeName", node), kubeletDir)
}

// Everywhere follows every pod of the cluster.
func Everywhere(client rest.Interface) *Informer { return newInformer(client, fields.Everything(), "") }

func newInformer(client rest.Interface, selector fields.Selector, kubeletDir string) *Informer {
	i := &Informer{changed: wake.New(), pods: map[fault.PodUID]*policy.Pod{}, mirrors: map[fault.PodUID]*policy.Pod{}}
	_, i.controller = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: i.observed(cache.NewListWatchFromClient(client, "pods", metav1.NamespaceAll, selector)),
		ObjectType:    &corev1.Pod{},
		Transform: func(object any) (any, error) {
			pod, ok := object.(*corev1.Pod)
			if !ok {
				return object, nil
			}
			return &stored{metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, ResourceVersion: pod.ResourceVersion}, Trim(pod, kubeletDir)}, nil
		},
		Handler: cache.ResourceEventHandlerDetailedFuncs{
			AddFunc:    func(added any, atStart bool) { i.replace(nil, unwrap(added), atStart) },
			UpdateFunc: func(old, updated any) { i.replace(unwrap(old), unwrap(updated), false) },
			DeleteFunc: func(deleted any) { i.replace(unwrap(deleted), nil, false) },
		},
	})
	return i
}

// A watch that could not connect is tried again after a pause that doubles between these two.
// After repeated outages client-go would wait for up to a minute, blind to new pods.
const firstReconnect, lastReconnect = 100 * time.Millisecond, 2 * time.Second

// watchPatience is how long the API server may take to open a watch before that counts as trouble.
const watchPatience = 10 * time.Second

var errNoAnswer = errors.New("the API server does not answer")

// observed notes the failures that client-go would only log.
func (i *Informer) observed(source *cache.ListWatch) *cache.ListWatch {
	list, open := source.ListWithContextFunc, source.WatchFuncWithContext
	source.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		pods, err := list(ctx, options)
		if err != nil {
			i.note(err) // a list that works ends no trouble: the watch after it may be refused
		}
		return pods, err
	}
	source.WatchFuncWithContext = func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
		for pause := firstReconnect; ; pause = min(2*pause, lastReconnect) {
			silence := time.AfterFunc(watchPatience, func() { i.note(errNoAnswer) })
			events, err := open(ctx, options)
			// After a time-out, client-go returns a watch that has ended, and no error.
			if silence.Stop(); reflect.TypeOf(events) == reflect.TypeOf(watch.NewEmptyWatch()) {
				i.note(errNoAnswer)
			} else {
				i.note(err)
			}
			if !utilnet.IsConnectionRefused(err) {
				return events, err
			}
			select {
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-time.After(wait.Jitter(pause, 1)):
			}
		}
	}
	return source
}

func (i *Informer) note(err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.trouble = TroubleAfter(i.trouble, err, time.Now())
	i.changed.Raise()
}

// Trouble says why the pods may be out of date.
func (i *Informer) Trouble() policy.Trouble {
	i.mu.RLock()
	defer i.mu.RUnlock()
	return i.trouble
}

func unwrap(object any) *policy.Pod {
	if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = tombstone.Obj
	}
	if s, ok := object.(*stored); ok {
		return s.pod
	}
	return nil
}

// replace also serves a delete and a create that arrive as one update with a new UID.
func (i *Informer) replace(old, pod *policy.Pod, atStart bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if old != nil && i.shelfOf(old)[old.Key] != nil && i.shelfOf(old)[old.Key].UID == old.UID {
		delete(i.shelfOf(old), old.Key)
	}
	if pod != nil {
		if old != nil && old.UID == pod.UID {
			pod.Arrived, pod.Leaving = old.Arrived, old.Leaving
		} else if !atStart || pod.Arrived.After(time.Now()) {
			pod.Arrived = time.Now() // the time of its creation is in whole seconds, and by another clock
		}
		if pod.Terminating() {
			pod.Leaving = cmp.Or(pod.Leaving, time.Now())
		}
		if shelf := i.shelfOf(pod); shelf[pod.Key] == nil {
			shelf[pod.Key] = pod
		}
	}
	i.changed.Raise()
}

func (i *Informer) shelfOf(pod *policy.Pod) map[fault.PodUID]*policy.Pod {
	if pod.Static {
		return i.mirrors
	}
	return i.pods
}

// Run follows the API server until ctx ends.
func (i *Informer) Run(ctx context.Context) { i.controller.RunWithContext(ctx) }

// Synced reports whether the first list has arrived whole.
func (i *Informer) Synced() bool { return i.controller.HasSynced() }

// Changed is signalled after a pod has changed. It serves one receiver.
func (i *Informer) Changed() <-chan struct{} { return i.changed }

// Get returns a pod, or nil.
func (i *Informer) Get(key fault.PodUID) *policy.Pod {
	i.mu.RLock()
	defer i.mu.RUnlock()
	return cmp.Or(i.pods[key], i.mirrors[key])
}

// All returns the pods in no particular order.
func (i *Informer) All() []*policy.Pod {
	i.mu.RLock()
	defer i.mu.RUnlock()
	all := slices.Collect(maps.Values(i.pods))
	for key, mirror := range i.mirrors {
		// A mirror that still goes by its own UID stands for no static pod, and kubelet never runs it.
		if i.pods[key] == nil && string(key) != mirror.UID {
			all = append(all, mirror)
		}
	}
	return all
}
