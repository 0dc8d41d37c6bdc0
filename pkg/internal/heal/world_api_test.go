package heal

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

type simNode struct {
	tainted   bool
	value     string
	version   int
	holds     int
	asked     int // writes that were sent, whatever came of them
	contested int // writes that someone else's is yet to come just before
	watchers  []wake.Signal
}

func (n *simNode) json() string {
	ours := ""
	if n.tainted {
		ours = fmt.Sprintf(`,{"key":%q,"value":%q}`, policy.Taint, n.value)
	}
	return fmt.Sprintf(`{"apiVersion":"v1","kind":"Node","metadata":{"name":"node","resourceVersion":"%d"},"spec":{"taints":[{"key":"other"}%s]}}`, n.version, ours)
}

// mishap is what can happen to a request.
type mishap int

const (
	noMishap mishap = iota
	unreachable
	busy
	denied
	serverError
	slow
	noAnswer
	lostAnswer
	lateCommit
	emptyOK
	mishaps
)

// apiTrouble strikes a share of the requests whose method and path contain a text.
type apiTrouble struct {
	rate         float64
	only         string
	mishap       mishap // or a random one, if none
	sparesTrials bool
}

func (w *world) mishapFor(r *http.Request) mishap {
	switch {
	case w.luck.Float64() >= w.api.rate || !strings.Contains(r.Method+" "+r.URL.Path, w.api.only):
		return noMishap
	case w.api.sparesTrials && r.URL.Query().Has("dryRun"):
		return noMishap
	case w.api.mishap != noMishap:
		return w.api.mishap
	default:
		return 1 + mishap(w.luck.IntN(int(mishaps)-1))
	}
}

// request is one that has reached the API server, which may carry it out later.
type request struct {
	*http.Request
	from *simAgent
	body []byte
	sent time.Time
	// needsTaint has the pod's staged volumes that were broken when its removal was sent.
	needsTaint []*simVolume
}

func answer(status int, body string) *http.Response {
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	fmt.Fprint(w, body)
	return w.Result()
}

// RoundTrip is the API server.
func (a *simAgent) RoundTrip(sent *http.Request) (*http.Response, error) {
	r := &request{Request: sent, from: a, sent: time.Now()}
	if sent.Body != nil {
		r.body, _ = io.ReadAll(sent.Body)
	}
	a.mu.Lock()
	what, delay := a.mishapFor(sent), time.Duration(a.luck.Int64N(int64(2*time.Second)))
	if a.crashed {
		what = unreachable
	} else {
		a.checkRemovalSent(r)
	}
	// A repair needs no Event and no removal.
	if what != noMishap && !a.crashed && (sent.Method == http.MethodGet || sent.Method == http.MethodPatch) {
		a.lastMishap = time.Now()
		a.keepHistory() // the agent may act on this before the world changes again
	}
	if sent.Method == http.MethodPatch && strings.Contains(sent.URL.Path, "/nodes/") {
		if a.node.asked++; a.node.contested > 0 {
			a.node.contested--
			a.node.version++
		}
	}
	a.mu.Unlock()
	watch := r.URL.Query().Has("watch")
	switch {
	case what == unreachable, watch && what != noMishap:
		return nil, errors.New("connection refused")
	case watch:
		return a.watchNode(r), nil
	}
	switch what {
	case busy, denied, serverError:
		return answer(map[mishap]int{busy: http.StatusTooManyRequests, denied: http.StatusBadRequest, serverError: http.StatusInternalServerError}[what], ""), nil
	case emptyOK:
		if r.Method == http.MethodPatch {
			return answer(http.StatusOK, "{}"), nil
		}
	case slow:
		if wake.Sleep(r.Context(), delay); r.Context().Err() != nil {
			return nil, r.Context().Err()
		}
	case lateCommit:
		a.background.Go(func() {
			time.Sleep(requestTimeout + delay)
			_ = a.serve(r).Body.Close()
		})
		fallthrough
	case noAnswer:
		<-r.Context().Done()
		return nil, r.Context().Err()
	case lostAnswer:
		_ = a.serve(r).Body.Close()
		return nil, errors.New("the answer was lost")
	}
	return a.serve(r), nil
}

func (a *simAgent) watchNode(r *request) *http.Response {
	if !a.mayWatch {
		return answer(http.StatusForbidden, "")
	}
	changed := wake.New()
	changed.Raise()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.node.watchers = append(a.node.watchers, changed)
	out, in := io.Pipe()
	a.background.Go(func() {
		defer in.Close()
		for {
			select {
			case <-r.Context().Done():
				return
			case <-changed:
				fmt.Fprintf(in, `{"type":"MODIFIED","object":%s}`, locked(a, a.node.json))
			}
		}
	})
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}}, Body: out}
}

var route = regexp.MustCompile(`^/apis?/(?:storage.k8s.io/)?v1/(?:namespaces/\w+/)?(\w+)/?([^/]*)`)

func (w *world) serve(r *request) *http.Response {
	w.mu.Lock()
	defer w.mu.Unlock()
	parts := route.FindStringSubmatch(r.URL.Path)
	switch resource, name := parts[1], parts[2]; resource {
	case "csidrivers":
		return answer(http.StatusOK, fmt.Sprintf(`{"spec":{"attachRequired":%v}}`, name == rememberingDriver))
	case "volumeattachments":
		return answer(http.StatusOK, `{"status":{"attached":true}}`)
	case "pods":
		if r.Method == http.MethodGet {
			return w.getPod(name)
		}
		return answer(w.remove(name, r), "{}")
	case "persistentvolumeclaims":
		return answer(http.StatusOK, fmt.Sprintf(`{"spec":{"volumeName":%q}}`, name))
	case "persistentvolumes":
		const volume = `{"metadata":{"name":%q},"spec":{"claimRef":{"namespace":"ns","name":%[1]q},"csi":{"driver":%q,"volumeHandle":%[1]q}}}`
		return answer(http.StatusOK, fmt.Sprintf(volume, name, w.volumeOf(name).Driver))
	case "events":
		event := decode[corev1.Event](w, r)
		w.events = append(w.events, simEvent{event.InvolvedObject.Kind, event.InvolvedObject.Name, event.Reason + " " + event.Message})
		w.checkHealed(event)
		w.checkRepaired(event, r.from)
		return answer(http.StatusCreated, "{}")
	default:
		if r.Method == http.MethodPatch && !w.patchNode(decode[corev1.Node](w, r)) {
			return answer(http.StatusConflict, "")
		}
		return answer(http.StatusOK, w.node.json())
	}
}

func decode[V any](w *world, r *request) (v V) {
	if err := json.NewDecoder(bytes.NewReader(r.body)).Decode(&v); err != nil {
		w.t.Errorf("%s %s: %v", r.Method, r.URL, err)
	}
	return v
}

func (w *world) patchNode(patch corev1.Node) bool {
	n, taints := &w.node, patch.Spec.Taints
	if patch.ResourceVersion != strconv.Itoa(n.version) {
		return false
	}
	if len(taints) == 0 || taints[0].Key != "other" {
		w.t.Errorf("another taint was lost: %v", taints)
	}
	if len(taints) > 1 && !n.tainted {
		n.holds++
	}
	n.tainted, n.value, n.version = len(taints) > 1, taints[len(taints)-1].Value, n.version+1
	for _, watcher := range n.watchers {
		watcher.Raise()
	}
	return true
}

func (w *world) pod(name string) *simPod {
	if i := slices.IndexFunc(w.pods, func(p *simPod) bool { return p.Name == name }); i >= 0 {
		return w.pods[i]
	}
	return nil
}

func (w *world) getPod(name string) *http.Response {
	p := w.pod(name)
	if p == nil {
		return answer(http.StatusNotFound, "")
	}
	deleted, volumes := "null", []string{}
	if p.Terminating() {
		deleted = strconv.Quote(p.Deadline.Format(time.RFC3339))
	}
	for _, v := range p.volumes {
		volumes = append(volumes, fmt.Sprintf(`{"name":%q,"persistentVolumeClaim":{"claimName":%[1]q}}`, v.Handle))
	}
	const pod = `{"metadata":{"namespace":"ns","name":%q,"uid":%q,"deletionTimestamp":%s},"spec":{"volumes":[%s]}}`
	return answer(http.StatusOK, fmt.Sprintf(pod, p.Name, p.UID, deleted, strings.Join(volumes, ",")))
}

func (w *world) deleteOptions(r *request) metav1.DeleteOptions {
	if r.Method == http.MethodPost {
		return decode[struct{ DeleteOptions metav1.DeleteOptions }](w, r).DeleteOptions
	}
	return decode[metav1.DeleteOptions](w, r)
}

func (w *world) remove(name string, r *request) (status int) {
	p, options := w.pod(name), w.deleteOptions(r)
	switch version := options.Preconditions.ResourceVersion; {
	case p == nil:
		return http.StatusNotFound
	case string(*options.Preconditions.UID) != p.UID || version != nil && *version != p.ResourceVersion:
		return http.StatusConflict
	case len(options.DryRun) > 0, p.Terminating() && version == nil:
		return http.StatusOK
	}
	w.checkRemoval(p, r)
	for _, v := range p.volumes {
		if v.broken() && v.blamed.IsZero() && slices.Contains(r.needsTaint, v) {
			v.blamed = time.Now()
		}
	}
	w.terminate(p)
	w.deletions = append(w.deletions, time.Now())
	return http.StatusOK
}
