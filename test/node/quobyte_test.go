//go:build rig

package node

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func (s *scene) startCache() (url string) {
	address := rig.FreeAddress()
	rig.LaunchAgent(s.t, address, rig.Binary, "-role", "CACHE", "-driver_name", rig.Direct, "-kubeconfig", s.proxy.Kubeconfig, "-listen_address", address, "-v=3").Await("starting")
	return "http://" + address + "/any/path"
}

func (s *scene) startMonitor(url string) *rig.Agent {
	address := rig.FreeAddress()
	monitor := rig.LaunchAgent(s.t, address, "env", "FUSEWATCH_KUBELET_DIR="+s.Dir, rig.Binary, "--role=monitor", "--driver_name="+rig.Direct,
		"--node_name="+s.Name, "--service_url="+url, "--kubeconfig="+s.proxy.Kubeconfig, "--monitoring_interval=1h",
		"--pod_lookup_batch_size=2", "--parallel_kills=3", "--logtostderr", "--listen_address="+address)
	monitor.AwaitReady()
	return monitor
}

func send(t *testing.T, method, url, contentType, body string) (int, string) {
	t.Helper()
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	rig.Check(t, err)
	request.Header.Set("Content-Type", contentType)
	response, err := http.DefaultClient.Do(request)
	rig.Check(t, err)
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(answer)
}

type namedPod struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	UID       string `json:"uid"`
}

type cacheAnswer struct {
	Pods []namedPod `json:"pods"`
}

// These are the requests of the pod killer's own monitor.
func TestTheCacheSpeaksThePodKillersProtocol(t *testing.T) {
	s := newScene(t)
	ours, theirs := s.NewVolume(t, s.Namespace, rig.Direct, nil), s.NewVolume(t, s.Namespace, rig.Staged, nil)
	pod, other := s.Pod(), s.Pod()
	question := fmt.Sprintf(`{"staleMounts":[{"podUid":%q,"pvNames":["unknown",%q]},{"podUid":%[1]q,"pvNames":[%[2]q]},{"podUid":%q,"pvNames":[%q]},`+
		`{"podUid":"unknown","pvNames":[%[2]q]}],"nodeName":"n","csiDriverName":%[5]q}`, pod.UID, ours, other.UID, theirs, rig.Direct)
	const plain = "application/json"

	s.proxy.Down()
	url := s.startCache()
	if status, _ := send(t, http.MethodPost, url, plain, question); status != http.StatusServiceUnavailable {
		t.Errorf("before the sync the cache answered %d", status)
	}
	s.proxy.Up()
	var body string
	rig.Eventually(t, "the sync", func() (ok bool) {
		status, answer := send(t, http.MethodPost, url, plain+"; charset=utf-8", question)
		body = answer
		return status == http.StatusOK
	})
	if got := rig.Decode[cacheAnswer](t, []byte(body)).Pods; len(got) != 1 || got[0] != (namedPod{pod.Name, pod.Namespace, string(pod.UID)}) {
		t.Errorf("the cache answered %s", body)
	}
	for _, c := range []struct {
		method, contentType, body string
		want                      int
	}{
		{http.MethodGet, plain, "", http.StatusMethodNotAllowed},
		{http.MethodPost, "text/plain", question, http.StatusBadRequest},
		{http.MethodPost, plain, "{", http.StatusBadRequest},
		{http.MethodPost, plain, `{"csiDriverName":"another"}`, http.StatusBadRequest},
		{http.MethodPost, plain, strings.Repeat(" ", 1<<20) + question, http.StatusRequestEntityTooLarge},
	} {
		if status, answer := send(t, c.method, url, c.contentType, c.body); status != c.want {
			t.Errorf("%s %s %.30q: %d %s", c.method, c.contentType, c.body, status, answer)
		}
	}
}

// The race detector multiplies memory, so this cache is the release's binary.
func TestLargeRequestsDoNotSwellTheCache(t *testing.T) {
	s := newScene(t)
	address := rig.FreeAddress()
	cache := rig.LaunchAgent(t, address, "fusewatch", "--role=cache", "--driver_name=d", "--kubeconfig", s.proxy.Kubeconfig, "--listen_address", address)
	cache.Await("starting")
	ask := func(mounts string) int {
		status, _ := send(t, http.MethodPost, "http://"+address, "application/json", `{"csiDriverName":"d","staleMounts":[`+mounts+`{}]}`)
		return status
	}
	rig.Eventually(t, "the sync", func() bool { return ask("") == http.StatusOK })
	peakKiB := func() (peak int) {
		_, line, _ := strings.Cut(rig.Read(t, fmt.Sprintf("/proc/%d/status", cache.PID)), "VmHWM:")
		_, err := fmt.Sscan(line, &peak)
		rig.Check(t, err)
		return peak
	}
	before := peakKiB()
	for mounts, want := range map[string]int{
		strings.Repeat(`{},`, 340_000):                                      http.StatusRequestEntityTooLarge,
		strings.Repeat(`{"podUid":"`+strings.Repeat("u", 18)+`"},`, 32_000): http.StatusOK,
	} {
		rig.InParallel(20, 20, func(int) {
			if status := ask(mounts); status != want && status != http.StatusServiceUnavailable {
				t.Errorf("a large request got %d, want %d", status, want)
			}
		})
	}
	grown := (peakKiB() - before) >> 10
	if t.Logf("the cache's peak memory grew by %d MiB", grown); grown > 48 || ask("") != http.StatusOK {
		t.Error("want at most 48 MiB, and an answer afterwards")
	}
}

func TestTheMonitorAppliesThePolicyThroughOurCache(t *testing.T) {
	s := newScene(t)
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil)
	owned, orphan, noMount := s.Pod(rig.Grace(0)), s.Pod(rig.Unowned), s.Pod()
	daemon := rig.Serve(t, nil, s.VolumePath(owned, rig.Direct, volume))
	rig.Bind(t, daemon.Path, s.VolumePath(orphan, rig.Direct, volume))
	s.VolumePath(noMount, rig.Direct, volume)
	s.startMonitor(s.startCache()).AwaitConnections(1, "healthy")

	daemon.Kill()
	s.spared(orphan, "NoOwner")
	s.AwaitEvent(t, s.Namespace, owned.UID, "FusePodDeleted")
	if grace := *rig.Get[corev1.Pod](t, api, rig.PathOf(owned)).DeletionGracePeriodSeconds; grace != 1 {
		t.Errorf("the pod got a grace period of %d s", grace)
	}
	s.ignored(noMount)
}

// The pod killer's own cache cannot be installed by the tests, so this one follows its protocol.
func TestTheMonitorWorksWithThePodKillersCache(t *testing.T) {
	s := newScene(t)
	daemon, known := rig.Serve(t, nil, rig.TempDir(t)), map[string]*corev1.Pod{}
	for range 5 {
		pod := s.Pod(rig.Unowned)
		known[string(pod.UID)] = pod
		rig.Bind(t, daemon.Path, s.VolumePath(pod, rig.Direct, "data"))
	}
	var batches rig.Log[int]
	cache := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var question struct {
			StaleMounts []struct {
				PodUID  string   `json:"podUid"`
				PVNames []string `json:"pvNames"`
			} `json:"staleMounts"`
			Driver string `json:"csiDriverName"`
		}
		if r.Header.Get("Content-Type") != "application/json" || json.NewDecoder(r.Body).Decode(&question) != nil || question.Driver != rig.Direct {
			t.Error("the monitor sent a bad request")
		}
		if batches.Add(len(question.StaleMounts)); len(batches.All()) == 1 {
			http.Error(w, "restarting", http.StatusBadGateway)
			return
		}
		var answer cacheAnswer
		for _, mount := range question.StaleMounts {
			if pod := known[mount.PodUID]; mount.PVNames[0] == "data" {
				named := namedPod{pod.Name, pod.Namespace, mount.PodUID}
				answer.Pods = append(answer.Pods, named, named)
			}
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	defer cache.Close()
	monitor := s.startMonitor(cache.URL)
	defer monitor.Stop()
	monitor.AwaitConnections(1, "healthy")

	daemon.Kill()
	monitor.Await("protection is reduced")
	rig.Eventually(t, "a second round of look-ups", func() bool { return len(batches.All()) >= 7 })
	for _, pod := range known {
		s.AwaitDeleted(pod)
		s.wantDeletes(pod, 1)
		if grace := *rig.Get[corev1.Pod](t, api, rig.PathOf(pod)).DeletionGracePeriodSeconds; grace != 30 {
			t.Errorf("the pod got a grace period of %d s", grace)
		}
	}
	if large := batches.Where(func(size int) bool { return size > 2 }); len(large) > 0 || len(batches.Where(func(size int) bool { return size == 2 })) == 0 {
		t.Errorf("the batches had sizes %v, want up to 2", batches.All())
	}
}
