package heal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// simAgent is one run of the real healer, holder and reporter in a world.
type simAgent struct {
	*world
	changed wake.Signal
	routes  *http.ServeMux
	crashed bool
	stop    func()
}

func (w *world) start() {
	a := &simAgent{world: w, changed: wake.New(), routes: http.NewServeMux()}
	a.route()
	client, err := pods.NewClient(&rest.Config{Host: "http://simulated", ContentConfig: rest.ContentConfig{ContentType: "application/json"}}, &http.Client{Transport: a})
	if err != nil {
		w.t.Fatal(err)
	}
	log := slog.New(slog.DiscardHandler)
	holder, reporter := hold.New(client, "node", log), report.New(client, "node", log)
	healer := New(Options{Faults: a, Pods: a, Config: config.Fixed(w.cfg), Client: client, Holder: holder, Reporter: reporter, Parallel: 4, Verify: true})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	a.stop = func() { cancel(); running.Wait() }
	w.change(func() { w.agent, w.informerLags = a, false })
	for _, run := range []func(context.Context){healer.Run, holder.Run, reporter.Run} {
		running.Go(func() { run(ctx) })
	}
}

func (a *simAgent) Changed() <-chan struct{} { return a.changed }
func (*simAgent) Synced() bool               { return true }
func (*simAgent) Resurvey()                  {} // each step of the world is a survey
func (*simAgent) RecheckStagings()           {}

func (a *simAgent) Snapshot() *fault.Snapshot {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.snapshot
}

func (a *simAgent) Get(key fault.PodUID) *policy.Pod {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.informed[key]
}

func (a *simAgent) All() []*policy.Pod {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.informed))
}

// RoundTrip is the API server. Some requests fail before they are carried out, and some after.
func (a *simAgent) RoundTrip(r *http.Request) (*http.Response, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	switch luck := a.luck.Float64(); {
	case a.crashed || luck < a.errorRate/4:
		return nil, errors.New("connection refused")
	case luck < a.errorRate*2/4:
		w.WriteHeader(http.StatusTooManyRequests)
	case luck < a.errorRate*3/4:
		w.WriteHeader(http.StatusInternalServerError)
	case luck < a.errorRate:
		a.routes.ServeHTTP(w, r)
		return nil, errors.New("the answer was lost")
	default:
		a.routes.ServeHTTP(w, r)
	}
	return w.Result(), nil
}

func handle[Body any](a *simAgent, pattern string, f func(name string, body Body) (status int, answer string)) {
	a.routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var body Body
		if r.Body != nil {
			_ = json.NewDecoder(r.Body).Decode(&body)
		}
		status, answer := f(r.PathValue("name"), body)
		w.WriteHeader(status)
		fmt.Fprint(w, answer)
	})
}

func (a *simAgent) route() {
	const pod = " /api/v1/namespaces/ns/pods/{name}"
	handle(a, "DELETE"+pod, a.remove)
	handle(a, "POST"+pod+"/eviction", func(name string, body struct{ DeleteOptions metav1.DeleteOptions }) (int, string) {
		return a.remove(name, body.DeleteOptions)
	})
	handle(a, "GET /api/v1/namespaces/ns/persistentvolumeclaims/{name}", func(name string, _ struct{}) (int, string) {
		return http.StatusOK, fmt.Sprintf(`{"spec":{"volumeName":%q}}`, name)
	})
	handle(a, "GET /api/v1/persistentvolumes/{name}", func(name string, _ struct{}) (int, string) {
		return http.StatusOK, fmt.Sprintf(`{"metadata":{"name":%q},"spec":{"csi":{"driver":"driver","volumeHandle":%[1]q}}}`, name)
	})
	handle(a, "POST /api/v1/namespaces/ns/events", func(_ string, event corev1.Event) (int, string) {
		a.events = append(a.events, event.Reason+" "+event.Message)
		return http.StatusCreated, "{}"
	})
	handle(a, "GET /api/v1/nodes/node", func(string, struct{}) (int, string) {
		ours := map[bool]string{true: `,{"key":"` + policy.Taint + `"}`}[a.tainted]
		return http.StatusOK, fmt.Sprintf(`{"metadata":{"resourceVersion":"%d"},"spec":{"taints":[{"key":"other"}%s]}}`, a.nodeRV, ours)
	})
	handle(a, "PATCH /api/v1/nodes/node", func(_ string, node corev1.Node) (int, string) {
		if node.ResourceVersion != strconv.Itoa(a.nodeRV) {
			return http.StatusConflict, ""
		}
		if len(node.Spec.Taints) == 0 || node.Spec.Taints[0].Key != "other" {
			a.t.Errorf("another taint was lost: %v", node.Spec.Taints)
		}
		a.tainted, a.nodeRV = len(node.Spec.Taints) > 1, a.nodeRV+1
		return http.StatusOK, "{}"
	})
}

// remove holds the properties of every single deletion.
func (a *simAgent) remove(name string, options metav1.DeleteOptions) (int, string) {
	i := slices.IndexFunc(a.pods, func(p *simPod) bool { return p.Name == name })
	if i < 0 {
		return http.StatusNotFound, ""
	}
	p, version := a.pods[i], options.Preconditions.ResourceVersion
	switch {
	case a.deletesFail:
		return http.StatusInternalServerError, ""
	case string(*options.Preconditions.UID) != p.UID || version != nil && *version != p.ResourceVersion:
		return http.StatusConflict, ""
	case len(options.DryRun) > 0:
		return http.StatusOK, "{}"
	case p.spared() || p.Finished || p.Terminating():
		a.t.Errorf("a spared, finished or terminating pod was deleted: %+v", p.Pod)
	case !p.broken():
		a.t.Errorf("%s was deleted, but uses no dead connection and no dead staged volume", name)
	case !a.tainted && slices.ContainsFunc(p.volumes, func(v *simVolume) bool { return dead(v.staging) }):
		a.t.Errorf("%s uses a dead staged volume, and was deleted without a hold", name)
	}
	a.terminate(p)
	a.deletions = append(a.deletions, time.Now())
	return http.StatusOK, "{}"
}
