//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// serveData gives a pod the volume "data", which is not staged, with a daemon of its own.
func (s *scene) serveData(pod *corev1.Pod) *rig.Daemon {
	s.t.Helper()
	return rig.Serve(s.t, nil, s.VolumePath(pod, rig.Direct, "data"))
}

// staged is a staged volume, whose driver is up.
type staged struct {
	*scene
	driver, name string
	plugin       *rig.Process
	daemon       *rig.Daemon
	pods         []*corev1.Pod
}

// stage starts the driver, and stages a volume for that many pods.
func (s *scene) stage(pods int, pluginFlags ...string) *staged {
	s.t.Helper()
	plugin := s.StartPlugin(rig.Staged, append(pluginFlags, "-stage")...)
	v := s.stageAnother(pods)
	v.plugin = plugin
	return v
}

// share is stageAs for a driver that keeps one mount in its own folder, and binds that into each pod.
func (s *scene) share(driver string, pods int) *staged {
	s.t.Helper()
	s.StartPlugin(driver)
	v := &staged{scene: s, driver: driver, name: s.NewVolume(s.t, s.Namespace, driver, nil)}
	v.daemon = rig.Serve(s.t, nil, s.Dir+"/plugins/"+driver+"/"+v.name)
	for range pods {
		v.user()
	}
	return v
}

// stageAnother is stage for a driver that has been started.
func (s *scene) stageAnother(pods int) *staged {
	s.t.Helper()
	return s.stageWith(rig.Staged, pods)
}

// stageAs is stage for a driver of any name.
func (s *scene) stageAs(driver string, pods int) *staged {
	s.t.Helper()
	s.StartPlugin(driver, "-stage")
	return s.stageWith(driver, pods)
}

func (s *scene) stageWith(driver string, pods int) *staged {
	s.t.Helper()
	v := &staged{scene: s, driver: driver, name: s.NewVolume(s.t, s.Namespace, driver, nil)}
	v.mount()
	for range pods {
		v.user()
	}
	return v
}

// mount does what kubelet and the driver do for a volume's first pod.
func (v *staged) mount() { v.daemon = rig.Serve(v.t, nil, v.StagingPath(v.driver, v.name)) }

func (v *staged) claim() rig.PodOption { return rig.With(rig.Claim(v.name), rig.At("/"+v.name)) }

// user starts a pod on whatever is at the staging path.
func (v *staged) user(options ...rig.PodOption) *corev1.Pod {
	pod := v.publish(v.PendingPod(append(options, v.claim())...))
	v.MarkRunning(pod)
	return pod
}

func (v *staged) target(pod *corev1.Pod) string { return v.VolumePath(pod, v.driver, v.name) }

func (v *staged) publish(pod *corev1.Pod) *corev1.Pod {
	rig.Bind(v.t, v.daemon.Path, v.target(pod))
	v.pods = append(v.pods, pod)
	return pod
}

// unpublish does what kubelet does once every user has been deleted, short of unstaging.
func (v *staged) unpublish() {
	for _, pod := range v.pods {
		v.finish(pod, v.target(pod))
	}
}

// unstage does what kubelet does once every user has been deleted.
func (v *staged) unstage() {
	v.unpublish()
	rig.TearDown(v.t, v.daemon.Path)
}

func (v *staged) record() string { return filepath.Dir(v.daemon.Path) + "/vol_data.json" }

// failToUnstage is kubelet trying in vain, until the result is called. Each try begins by reading the staging's record.
func (v *staged) failToUnstage() (stop func()) {
	record := v.record()
	return rig.Flood(v.t, func() {
		_, _ = os.ReadFile(record)
		time.Sleep(200 * time.Millisecond)
	})
}

// leaveBare ends the daemon as SIGTERM ends one of libfuse's, which unmounts its own mount point.
func (v *staged) leaveBare() {
	rig.Check(v.t, unix.Unmount(v.daemon.Path, 0))
	v.daemon.Kill()
}

// beginHold kills the daemon, and waits until the users have been deleted under the taint.
func (v *staged) beginHold() {
	v.t.Helper()
	v.daemon.Kill()
	v.awaitHold()
}

func (v *staged) awaitHold() {
	v.t.Helper()
	v.AwaitDeleted(v.pods...)
	if !v.held() {
		v.t.Fatal("the users were deleted, but the node is not held")
	}
}

// umountCommand is how an Event tells a person to detach a mount.
func umountCommand(path string) string { return "umount -l '" + path + "'" }

func (s *scene) nodePath() string { return "/api/v1/nodes/" + s.Name }
func (s *scene) held() bool       { return s.Tainted(s.t, s.Name) }
func (s *scene) released() bool   { return !s.held() }

func (s *scene) wantHeld() {
	s.t.Helper()
	if !s.held() {
		s.t.Fatal("the node is not held")
	}
}

func (s *scene) awaitRelease() {
	s.t.Helper()
	rig.Within(s.t, 2*time.Second, "the taint to go", s.released)
}

func (s *scene) writesNode(r rig.Request) bool {
	return r.Method == http.MethodPatch && r.Path == s.nodePath()
}

// taint puts the agent's taint on the node, as an earlier agent has left it.
func (s *scene) taint(value string) {
	s.t.Helper()
	s.Do(s.t, http.MethodPatch, s.nodePath(), fmt.Sprintf(`{"spec":{"taints":[{"key":%q,"value":%q,"effect":"NoSchedule"}]}}`, rig.Taint, value))
}

// untaint takes every taint off the node, as a person might.
func (s *scene) untaint() {
	s.t.Helper()
	s.Do(s.t, http.MethodPatch, s.nodePath(), `{"spec":{"taints":null}}`)
}

// countHolds returns a check of how many times the taint has gone on since.
func (s *scene) countHolds() (wantHolds func(int)) {
	holds := rig.WatchHolds(s.t, api, s.Name)
	return func(want int) {
		s.t.Helper()
		if got := len(holds.All()); got != want {
			s.t.Errorf("the taint went on %d times, want %d", got, want)
		}
	}
}

// forbidRemovalsWithoutTaint fails the test if the agent removes a pod, canaries aside, while the real Node lacks the taint.
func (s *scene) forbidRemovalsWithoutTaint() {
	var unguarded rig.Log[string]
	s.proxy.Observe(func(r rig.Request) {
		if !r.Removes() || r.Trial || strings.Contains(r.Path, canary) {
			return
		}
		_, node, _ := api.Request(http.MethodGet, s.nodePath(), nil)
		if !strings.Contains(string(node), `"key":"`+rig.Taint+`"`) {
			unguarded.Add(r.Path)
		}
	})
	s.t.Cleanup(func() {
		if paths := unguarded.All(); len(paths) > 0 {
			s.t.Errorf("the agent removed %v while the node had no taint", paths)
		}
	})
}

func (s *scene) awaitNoMount(path string) {
	s.t.Helper()
	rig.Eventually(s.t, "the mount at "+path+" to go", func() bool { return rig.TypeAt(s.t, path) == "" })
}

// wantMount checks the type of the mount at a path, or with "" that there is none.
func (s *scene) wantMount(path, kind string) {
	s.t.Helper()
	if got := rig.TypeAt(s.t, path); got != kind {
		s.t.Errorf("the mount at %s is %q, want %q", path, got, kind)
	}
}
