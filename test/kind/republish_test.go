//go:build rig

package kind

import (
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

var mountpointVolume = []string{"daemon", "shared", "quirks", "needs-token,publish-replaces-dead,ends-with-last-user"}

func publishedByKubelet(driver string, attributes ...string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(driver, attributes...)
		pods := awaitEach(volume, s.StatefulSet(rig.UsingClaim(volume), witnessed(s)), s.BarePod(rig.UsingClaim(volume), witnessed(s)))
		awaitLastSync(s, volume)
		s.Kill(t, s.Node, volume)
		for _, pod := range pods {
			awaitRepaired(s, pod, volume)
			if s.Pods.Get(pod.UID).Annotations["fusewatch.io/republish"] == "" {
				t.Errorf("kubelet was not prompted for pod %s", pod.Name)
			}
		}
		for _, call := range callsFor(s, volume, "NodePublishVolume") {
			contains(t, call, "serviceAccount.tokens")
		}
		wantDeletes(t, s, 0)
		wantNoWriteToDisk(s)
		awaitNoSeal(s, volume)
		clearAndWantNothingLeft(s, volume)
	}
}

// awaitLastSync waits out the syncs that follow a pod's start. Each of them publishes, and would need no prompt.
func awaitLastSync(s *rig.Scene, volume string) {
	s.T.Helper()
	rig.Within(s.T, 2*time.Minute, "a pause in kubelet's calls", func() bool {
		before := len(callsFor(s, volume, "NodePublishVolume"))
		time.Sleep(5 * time.Second)
		return len(callsFor(s, volume, "NodePublishVolume")) == before
	})
}

// After a publish that fails, both the driver and kubelet try to remove a bare target. kubelet would remove its record too.
func kubeletsPublishFailsAtFirst(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.LikeMountpoint, mountpointVolume...)
	pod := s.BarePod(rig.UsingClaim(volume), witnessed(s)).AwaitWorking(nil, volume)[0]
	s.Touch(volume+"/.refuse-publish", "yes")
	before := len(callsFor(s, volume, "NodePublishVolume"))
	s.Kill(t, s.Node, volume)
	rig.Within(t, 30*time.Second, "two of kubelet's calls", func() bool { return len(callsFor(s, volume, "NodePublishVolume")) >= before+2 })
	s.Exec(t, s.Node, "test -d "+hostPath(pod, volume)+" -a -f "+strings.TrimSuffix(hostPath(pod, volume), "mount")+"vol_data.json")
	s.Touch(volume+"/.refuse-publish", "")
	awaitRepaired(s, pod, volume)
	wantNoWriteToDisk(s)
	clearAndWantNothingLeft(s, volume)
}
