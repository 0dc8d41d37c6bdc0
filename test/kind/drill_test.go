//go:build rig

package kind

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestDrills(t *testing.T) {
	t.Cleanup(func() { reinstall(t) })
	cluster.Install(t, "config.dryRun=true")
	awaitOnlyNewAgents(t)
	t.Run("a dry run is refused, with the way to switch on for drills alone", switchOnForDrills)
	together(t, scenarios{
		"of a class whose volumes are staged":            drillOfAClass,
		"that fails for a Secret says what would help":   drillWithNoSecret,
		"of a driver that cannot mount again":            drillOfAHopelessDriver,
		"is refused if another pod has the connection":   drillOnASharedConnection,
		"is refused if another pod has the claim":        drillOnAUsedClaim,
		"cleans up after Ctrl-C, and no label starts it": interruptedDrill,
	})
}

func drill(s *rig.Scene, flags ...string) *rig.Drill {
	s.T.Helper()
	return s.Drill(s.T, append([]string{"-n", s.Namespace, "--node", s.Node}, flags...)...)
}

func wantNoDrillLeft(s *rig.Scene, volume string) {
	s.T.Helper()
	if left := s.Kubectl(s.T, "-n", s.Namespace, "get", "pods,replicasets,pvc", "-l", "fusewatch.io/drill", "-o", "name"); left != "" {
		s.T.Errorf("the drill has left %s", left)
	}
	files, _ := os.ReadDir(s.Shared + "/" + volume)
	if text := fmt.Sprint(files); strings.Contains(text, "fusewatch-drill") {
		s.T.Errorf("the volume has %s", text)
	}
}

func switchOnForDrills(t *testing.T) {
	s := cluster.NewScene(t, cluster.Nodes[0])
	result := drill(s, "--claim", s.Volume(rig.Direct))
	_, command, _ := strings.Cut(result.Error, "run: ")
	if result.ExitCode != 2 {
		t.Errorf("the drill gave %+v", result)
	}
	s.Paste(t, rig.TempDir(t), command)
	awaitDryRun(t, false)
}

func drillOfAClass(t *testing.T, s *rig.Scene) {
	// The fixture has no provisioner, so the class has one volume that was made beforehand.
	class := rig.Unique("class")
	s.Do(t, http.MethodPost, "/apis/storage.k8s.io/v1/storageclasses", fmt.Sprintf(`{"metadata":{"name":%q},"provisioner":"kubernetes.io/no-provisioner"}`, class))
	s.Do(t, http.MethodPost, "/api/v1/persistentvolumes", fmt.Sprintf(`{"metadata":{"name":%q},"spec":{"storageClassName":%[1]q,`+
		`"capacity":{"storage":"1Gi"},"accessModes":["ReadWriteOnce"],"csi":{"driver":%q,"volumeHandle":%[1]q}}}`, class, rig.Staged))
	result := drill(s, "--storage-class", class)
	if !result.Passed || result.ExitCode != 0 || result.Driver != rig.Staged || len(result.Rounds) != 2 || len(result.Advice) != 1 {
		t.Fatalf("the drill gave %+v", result)
	}
	for i, remedy := range []string{"restage", "repair"} {
		if round := result.Rounds[i]; round.Remedy != remedy || !round.Healed || round.Seconds <= 0 {
			t.Errorf("round %d is %+v", i, round)
		}
	}
	contains(t, result.Progress, "finds the connection dead", "has removed the pod", "its replacement writes", "the same pod writes", "config.repair=first", "reclaim policy is Retain")
	wantNoDrillLeft(s, class)
	for _, incident := range s.Status(t, "--history", "-n", s.Namespace).Incidents {
		if incident.Cause != "drill" || !incident.Healed {
			t.Errorf("the history has %+v", incident)
		}
	}
}

func drillWithNoSecret(t *testing.T, s *rig.Scene) {
	secret := createSecret(s, "own")
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil, rig.PublishedWith(secret.Namespace, secret.Name))
	result := drill(s, "--claim", volume)
	if result.Passed || result.ExitCode != 1 || len(result.Rounds) != 2 || !result.Rounds[0].Healed || result.Rounds[1].Healed || len(result.Rounds[1].NextSteps) == 0 {
		t.Fatalf("the drill gave %+v", result)
	}
	contains(t, result.Rounds[1].Problem, "Secret")
	s.Paste(t, rig.TempDir(t), result.Rounds[1].NextSteps[0].Command)
	if again := drill(s, "--claim", volume, "--only", "repair"); !again.Passed {
		t.Errorf("with the Secret, the drill gave %+v", again)
	}
}

func drillOfAHopelessDriver(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "quirks", "removes-target")
	result := drill(s, "--claim", volume, "--only", "repair")
	if result.Passed || result.ExitCode != 1 || len(result.Rounds) != 1 || result.Rounds[0].Healed {
		t.Fatalf("the drill gave %+v", result)
	}
	contains(t, result.Progress, "FAILED: it is not repaired in place", "The drill has failed")
	wantNoDrillLeft(s, "none")
}

func drillOnASharedConnection(t *testing.T, s *rig.Scene) {
	folder := rig.Unique("own")
	_, driver := s.StartOwnDriver(folder)
	other := s.BarePod(rig.UsingClaim(s.Volume(driver)))
	pod := other.AwaitWorking(nil, folder+"/sub")[0]
	result := drill(s, "--claim", s.Volume(driver))
	if contains(t, result.Error, pod.Name, "the same connection"); result.ExitCode != 2 || len(result.Rounds) > 0 {
		t.Errorf("the drill gave %+v", result)
	}
	wantUndisturbed(s, pod, folder+"/sub")
	wantNoDrillLeft(s, folder+"/sub")

	t.Log("nor may it break the driver for the pods that come next")
	remove(other)
	contains(t, drill(s, "--claim", s.Volume(driver)).Error, "a mount of the driver's own")
}

func wantUndisturbed(s *rig.Scene, pod rig.PodHistory, volume string) {
	s.T.Helper()
	s.AwaitStillWorking(pod, volume)
	if events := s.Events(s.T, s.Namespace, pod.UID); len(events) > 0 {
		s.T.Errorf("pod %s has been told: %s", pod.Name, events[0].Message)
	}
}

func drillOnAUsedClaim(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	contains(t, drill(s, "--claim", volume).Error, pod.Name, "uses claim")
	contains(t, drill(s, "--storage-class", "absent").Error, `"absent" not found`)
	wantUndisturbed(s, pod, volume)
	wantNoDrillLeft(s, volume)
}

func interruptedDrill(t *testing.T, s *rig.Scene) {
	tenants, volume := s.Volume(rig.Direct), s.Volume(rig.Direct)
	tenant := s.BarePod(rig.UsingClaim(tenants), func(p *corev1.Pod) { p.Labels["fusewatch.io/drill"] = "mine" })
	pod := tenant.AwaitWorking(nil, tenants)[0]
	rig.Throughout(t, 3*time.Second, "the label does nothing", func() bool { return len(s.Events(t, s.Namespace, pod.UID)) == 0 })
	agent := s.Agent(t, s.Node).Status.PodIP
	for _, port := range []string{"9867", "9868"} {
		s.Succeeds(fmt.Sprintf("bash -c 'printf \"POST /drill?pod=%s HTTP/1.0\\r\\n\\r\\n\" >/dev/tcp/%s/%s'", pod.UID, agent, port))
	}
	wantUndisturbed(s, pod, tenants)
	remove(tenant)

	process := rig.Start(t, "fusewatch", "drill", "--kubeconfig", s.Kubeconfig, "-n", s.Namespace, "--claim", volume)
	process.Await("Starting a pod that may not be replaced")
	rig.Eventually(t, "the second round's pod", func() bool { return strings.Contains(s.Kubectl(t, "-n", s.Namespace, "get", "pods"), "-repair-") })
	if process.Signal(syscall.SIGINT); process.Wait() != 2 {
		t.Errorf("the drill printed:\n%s", process.Output())
	}
	contains(t, process.Output(), "interrupted")
	wantNoDrillLeft(s, "none")
}
