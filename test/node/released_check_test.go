//go:build rig

package node

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// aliases give the values that differ from run to run a name that does not.
type aliases map[string]string

func (a aliases) of(text string) string {
	if alias, known := a[text]; known {
		return alias
	}
	if _, err := time.Parse(time.RFC3339Nano, text); err == nil {
		return "TIME"
	}
	return text
}

// proseFields are for people, so their words may change.
var proseFields = []string{"explanation", "detail", "advice", "error"}

// addJSON adds a fact for each value in a decoded document, and for the length of each list.
func (f *facts) addJSON(path string, value any, names aliases) {
	switch value := value.(type) {
	case map[string]any:
		for field, inner := range value {
			isProse := slices.Contains(proseFields, field) || field == "reason" && strings.Contains(path, ".triggers[")
			if text, isText := inner.(string); isText && isProse && text != "" {
				inner = "PROSE"
			}
			f.addJSON(path+"."+field, inner, names)
		}
	case []any:
		f.add("%s is a list of %d", path, len(value))
		for _, item := range value {
			if text, isText := item.(string); isText && strings.HasSuffix(path, ".notes") && text != "" {
				item = "PROSE"
			}
			f.addJSON(path+"["+names.of(identityOf(item))+"]", item, names)
		}
	case string:
		f.add("%s = %q", path, names.of(value))
	default:
		f.add("%s = %v", path, value)
	}
}

// identityOf stands in for an index, since the order of a list is no promise.
func identityOf(item any) string {
	object, _ := item.(map[string]any)
	for _, field := range []string{"device", "uid", "name"} {
		if identity, has := object[field].(string); has {
			return identity
		}
	}
	return ""
}

// It runs alone, since check shows every FUSE mount of the machine.
func TestReleasedCheck(t *testing.T) {
	s := alone(t)
	var today facts
	names := aliases{s.Namespace: "NAMESPACE"}
	// The chart sets these two variables.
	command := []string{"NODE_NAME=" + s.Name, "FUSEWATCH_KUBELET_DIR=" + s.Dir, rig.Binary, "check", "-o", "json", "--triggers=fanotify"}
	check := func(scene string, words ...string) {
		t.Helper()
		out, code := runToEnd(t, words...)
		today.add("%s: exits with %d", scene, code)
		today.addJSON(scene+": ", *rig.Decode[any](t, []byte(out)), names)
	}
	pod := func(name string, options ...rig.PodOption) *corev1.Pod {
		pod := s.Pod(append(options, named(name))...)
		names[string(pod.UID)] = "UID of " + name
		names[s.VolumePath(pod, rig.Direct, "data")] = "PATH of " + name
		return pod
	}
	serve := func(pod *corev1.Pod) *rig.Daemon {
		daemon := rig.Serve(t, nil, s.VolumePath(pod, rig.Direct, "data"))
		names[daemon.Device] = "DEVICE of " + pod.Name
		return daemon
	}
	withCluster := append(slices.Clip(command), "--kubeconfig", s.proxy.Kubeconfig)

	check("no mounts", command...)
	check("no self-test", append([]string{"setpriv", "--bounding-set", "-mknod", "env"}, command...)...)

	shared := serve(pod("owned"))
	orphansPath := s.VolumePath(pod("orphan", rig.Unowned), rig.Direct, "data")
	rig.Bind(t, shared.Path, orphansPath)
	check("healthy", withCluster...)

	watcher := rig.StartWatcher(t, "--kubelet-dir", s.Dir, "--triggers=fanotify", neverScan)
	watcher.AwaitState(shared.Device, "healthy")
	shared.Kill()
	watcher.AwaitState(shared.Device, "dead")
	check("dead", withCluster...)
	check("no cluster", command...)

	rig.TearDown(t, shared.Path)
	rig.TearDown(t, orphansPath)
	watcher.AwaitState(shared.Device, "gone")
	watcher.Stop()
	for _, line := range watcher.Lines.Where(func(line string) bool { return strings.HasPrefix(line, "{") }) {
		change := *rig.Decode[map[string]any](t, []byte(line))
		// A change of mounts starts a scan, which can be the first to see the death.
		if change["trigger"] == "fanotify" {
			change["trigger"] = "scan"
		}
		today.addJSON(fmt.Sprintf("watch %s: ", change["state"]), change, names)
	}

	unwell := serve(pod("unwell"))
	unwell.Fault("enotconn")
	check("failing", withCluster...)
	unwell.Fault("hang")
	check("hung", append(withCluster, "--probe-timeout=500ms")...)
	unwell.Fault("")

	// kubelet has bound a staging directory that had nothing mounted on it.
	plain := pod("plain")
	rig.Bind(t, s.StagingPath(rig.Direct, "data"), s.VolumePath(plain, rig.Direct, "data"))
	check("plain", withCluster...)

	wantAsReleased(t, "check.txt", today)
}
