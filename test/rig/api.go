package rig

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Taint is the key of the agent's taint.
const Taint = "fusewatch.io/restaging"

// API is an administrator's client of a real API server.
type API struct {
	Kubeconfig string
	Host       string
	HTTP       *http.Client

	bindsClaims bool // set in kind; a bare API server has no controller that binds claims
}

// Connect returns a client for a kubeconfig file.
func Connect(t T, kubeconfig string) *API {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	Check(t, err)
	client, err := rest.HTTPClientFor(config)
	Check(t, err)
	return &API{Kubeconfig: kubeconfig, Host: config.Host, HTTP: client}
}

// Request sends a body, which is JSON if it is a string, and returns the answer.
func (a *API) Request(method, path string, body any) (status int, answer []byte, err error) {
	var text []byte
	if raw, ok := body.(string); ok {
		text = []byte(raw)
	} else if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return 0, nil, err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, a.Host+path, bytes.NewReader(text))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := a.HTTP.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(response.Body)
	return response.StatusCode, answer, err
}

// Do is Request for one that must succeed. Deleting what is gone succeeds.
func (a *API) Do(t T, method, path string, body any) []byte {
	t.Helper()
	status, answer, err := a.Request(method, path, body)
	if err != nil || status >= 300 && (method != http.MethodDelete || status != http.StatusNotFound) {
		t.Fatalf("%s %s: %d %v %s", method, path, status, err, answer)
	}
	return answer
}

// Decode parses JSON.
func Decode[V any](t T, text []byte) *V {
	t.Helper()
	var v V
	if err := json.Unmarshal(text, &v); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return &v
}

// Get fetches an object.
func Get[V any](t T, a *API, path string) *V {
	t.Helper()
	return Decode[V](t, a.Do(t, http.MethodGet, path, nil))
}

// Create makes an object in a collection.
func Create[V any](t T, a *API, collection string, object *V) *V {
	t.Helper()
	return Decode[V](t, a.Do(t, http.MethodPost, collection, object))
}

// Namespace makes a new one.
func (a *API) Namespace(t T) string {
	t.Helper()
	name := Unique("test")
	a.Do(t, http.MethodPost, "/api/v1/namespaces", fmt.Sprintf(`{"metadata":{"name":%q}}`, name))
	return name
}

// In returns the path of a namespace's collection of a core kind.
func In(namespace, resource string) string { return "/api/v1/namespaces/" + namespace + "/" + resource }

// PathOf returns a pod's path.
func PathOf(pod *corev1.Pod) string { return In(pod.Namespace, "pods/"+pod.Name) }

// Events returns the agent's Events about one object.
func (a *API) Events(t T, namespace string, about types.UID) []corev1.Event {
	t.Helper()
	return Get[corev1.EventList](t, a, In(namespace, "events?fieldSelector=source=fusewatch,involvedObject.uid="+string(about))).Items
}

// AwaitEvent waits for an Event about an object whose message contains each of the texts.
func (a *API) AwaitEvent(t T, namespace string, about types.UID, reason string, texts ...string) (found corev1.Event) {
	t.Helper()
	began := time.Now()
	Eventually(t, fmt.Sprintf("an Event %s with %q", reason, texts), func() bool {
		// An Event stays, and each look costs the API server a read of etcd, so a long wait looks less often.
		time.Sleep(min(time.Since(began)/50, 250*time.Millisecond))
		return slices.ContainsFunc(a.Events(t, namespace, about), func(e corev1.Event) bool {
			found = e
			return e.Reason == reason && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(e.Message, text) })
		})
	})
	return found
}

// Change is one event of a watch, with when it arrived.
type Change[V any] struct {
	Type   string
	Object *V
	Time   time.Time
}

// Watch calls handle for each change in a collection until the test ends. The path needs a query.
func Watch[V any](t T, a *API, path string, handle func(Change[V])) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	open := func(version string) (io.ReadCloser, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.Host+path+"&watch=true&resourceVersion="+version, nil)
		if err != nil {
			return nil, err
		}
		response, err := a.HTTP.Do(request)
		if err != nil {
			return nil, err
		}
		return response.Body, nil
	}
	stream, err := open("")
	Check(t, err)
	var reading sync.WaitGroup
	t.Cleanup(func() { cancel(); reading.Wait() })
	reading.Go(func() {
		// The API server ends a watch that falls behind.
		for version := ""; err == nil; stream, err = open(version) {
			var change Change[V]
			for events := json.NewDecoder(stream); events.Decode(&change) == nil; change = (Change[V]{}) {
				if change.Time = time.Now(); change.Type == "ERROR" {
					t.Errorf("the watch on %s has lost its place", path)
					cancel()
					break
				}
				version = any(change.Object).(metav1.Object).GetResourceVersion()
				handle(change)
			}
			_ = stream.Close()
		}
		if ctx.Err() == nil {
			t.Errorf("the watch on %s ended: %v", path, err)
		}
	})
}

// Pods follows some pods.
type Pods struct {
	mu    sync.Mutex
	byUID map[types.UID]*PodHistory
}

// PodHistory is a pod's latest state, and when it was first seen Ready and deleted.
type PodHistory struct {
	*corev1.Pod
	Seen, Ready, Deleted time.Time
	Gone                 bool
}

// WatchPods follows the pods of a collection. The path needs a query.
func WatchPods(t T, a *API, path string) *Pods {
	t.Helper()
	p := &Pods{byUID: map[types.UID]*PodHistory{}}
	Watch(t, a, path, func(c Change[corev1.Pod]) {
		p.mu.Lock()
		defer p.mu.Unlock()
		h := p.byUID[c.Object.UID]
		if h == nil {
			h = &PodHistory{Seen: c.Time}
			p.byUID[c.Object.UID] = h
		}
		h.Pod, h.Gone = c.Object, c.Type == "DELETED"
		if h.Deleted.IsZero() && (h.Gone || h.DeletionTimestamp != nil) {
			h.Deleted = c.Time
		}
		ready := func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }
		if h.Ready.IsZero() && slices.ContainsFunc(h.Status.Conditions, ready) {
			h.Ready = c.Time
		}
	})
	return p
}

// Get returns a pod's history, which is zero if it has not been seen.
func (p *Pods) Get(uid types.UID) PodHistory {
	p.mu.Lock()
	defer p.mu.Unlock()
	if h := p.byUID[uid]; h != nil {
		return *h
	}
	return PodHistory{}
}

// Where returns the histories that match, oldest first.
func (p *Pods) Where(match func(PodHistory) bool) (found []PodHistory) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range p.byUID {
		if match(*h) {
			found = append(found, *h)
		}
	}
	slices.SortFunc(found, func(a, b PodHistory) int { return a.Seen.Compare(b.Seen) })
	return found
}

// Tainted reports whether a node has the agent's taint.
func (a *API) Tainted(t T, node string) bool {
	t.Helper()
	return HasTaint(Get[corev1.Node](t, a, "/api/v1/nodes/"+node))
}

// TaintDeadline returns the deadline in the value of the agent's taint, which must be on.
func (a *API) TaintDeadline(t T, node string) time.Time {
	t.Helper()
	for _, taint := range Get[corev1.Node](t, a, "/api/v1/nodes/"+node).Spec.Taints {
		if taint.Key == Taint {
			digits, _, _ := strings.Cut(taint.Value, ".")
			seconds, err := strconv.ParseInt(digits, 10, 64)
			Check(t, err)
			return time.Unix(seconds, 0)
		}
	}
	t.Fatalf("node %s is not held", node)
	return time.Time{}
}

// HasTaint reports whether a Node object has the agent's taint.
func HasTaint(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == Taint })
}

// WatchHolds logs each time that the agent's taint goes on a node from now on.
func WatchHolds(t T, a *API, node string) *Log[time.Time] {
	t.Helper()
	holds, on := &Log[time.Time]{}, false
	Watch(t, a, "/api/v1/nodes?fieldSelector=metadata.name="+node, func(c Change[corev1.Node]) {
		if HasTaint(c.Object) && !on {
			holds.Add(c.Time)
		}
		on = HasTaint(c.Object)
	})
	return holds
}

// Kubectl runs kubectl as the administrator.
func (a *API) Kubectl(t T, args ...string) string {
	t.Helper()
	return Run(t, append([]string{"kubectl", "--kubeconfig", a.Kubeconfig, "--cache-dir", a.Kubeconfig + ".cache"}, args...)...)
}

// GetAsNode returns the status of a request that impersonates a node.
func (a *API) GetAsNode(t T, node, path string) int {
	t.Helper()
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, a.Host+path, nil)
	Check(t, err)
	request.Header.Set("Impersonate-User", "system:node:"+node)
	response, err := a.HTTP.Do(request)
	Check(t, err)
	defer response.Body.Close()
	return response.StatusCode
}
