//go:build rig

package node

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// wantWritesToFail publishes the volume as a driver would, and writes to it as a container would.
func (v *staged) wantWritesToFail() {
	v.t.Helper()
	target := rig.TempDir(v.t)
	rig.Bind(v.t, v.daemon.Path, target)
	if err := os.WriteFile(target+"/file", nil, 0o644); !errors.Is(err, syscall.ENOTCONN) && !errors.Is(err, syscall.ECONNREFUSED) {
		v.t.Errorf("a write to volume %s gave %v, want the error of a dead mount", v.name, err)
	}
}

func TestABareStagingPathIsPluggedBeforeTheTaintGoes(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(v *staged, pod *corev1.Pod, agent *rig.Agent){
		"the hold runs out":        func(*staged, *corev1.Pod, *rig.Agent) {},
		"the driver goes down":     func(v *staged, _ *corev1.Pod, _ *rig.Agent) { v.plugin.Kill() },
		"the agent is uninstalled": (*staged).terminate,
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v, pod := s.stage(0), s.agentPod()
			// With the runtime down, the container outlives its grace period.
			user := v.user(rig.Grace(1))
			rig.StartContainer(t, user, v.target(user), "/"+v.name)
			agent := s.StartAgentAs(pod, s.proxy.Kubeconfig, neverScan)
			v.leaveBare()
			v.awaitHold()
			// Some drivers restore a missing staging mount, which a plug would prevent.
			s.wantMount(v.daemon.Path, "")

			var atWrites rig.Log[string]
			s.proxy.Observe(func(r rig.Request) {
				if s.writesNode(r) {
					atWrites.Add(rig.TypeAt(t, v.daemon.Path))
				}
			})
			end(v, pod, agent)
			rig.Eventually(t, "the taint to go", s.released)
			if mounts := atWrites.All(); len(mounts) == 0 || mounts[len(mounts)-1] != rig.PlugType {
				t.Errorf("when the node was written, the staging path had the mounts %q", mounts)
			}
			v.wantWritesToFail()
			s.AwaitEvent(t, s.Namespace, ownerOf(user), "FuseMountPlugged")
		})
	}
}

func TestAPodThatLandsOnTwoBareVolumesFindsBothPlugged(t *testing.T) {
	s := newScene(t)
	first, second := s.stage(1), s.stageAnother(1)
	s.forbidRemovalsWithoutTaint()
	agent := s.start(neverScan)
	first.leaveBare()
	second.leaveBare()
	first.awaitHold()
	second.awaitHold()

	lander := s.PendingPod(first.claim(), second.claim())
	s.AwaitDeleted(lander)
	agent.AwaitMetric(2, "fusewatch_mount_actions_total", "plugged")
	for _, v := range []*staged{first, second} {
		s.wantMount(v.daemon.Path, rig.PlugType)
		v.wantWritesToFail()
	}

	s.Remove(lander)
	first.unstage()
	second.unstage()
	s.awaitRelease()
}

// With two agents on a node, one can end the hold while the other's plug is on its way.
func TestALatePlugSparesTheVolumesNextStaging(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	agent := s.start(neverScan)
	v.leaveBare()
	v.awaitHold()

	// The helper waits for this lock, as it does for another agent's helper.
	folder, err := os.Open(filepath.Dir(v.daemon.Path))
	rig.Check(t, err)
	defer folder.Close()
	rig.Check(t, syscall.Flock(int(folder.Fd()), syscall.LOCK_EX))
	s.AwaitDeleted(s.PendingPod(v.claim()))
	rig.Eventually(t, "a helper to be started for the plug", func() bool { return len(helpersOf(agent)) > 0 })

	signalHelpers(agent, syscall.SIGSTOP)
	v.unstage()
	next := s.StagingPath(v.driver, v.name)
	signalHelpers(agent, syscall.SIGCONT)
	rig.Eventually(t, "the helper to end", func() bool { return len(helpersOf(agent)) == 0 })
	s.wantMount(next, "")
	s.awaitRelease()
}

func TestWithClearingOffABareVolumeIsNotRestaged(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stage(1), s.countHolds()
	agent := s.start(neverScan, s.configFlag("clearDeadMounts: false"))
	v.leaveBare()
	s.spared(v.pods[0], "ClearingOff", "kubectl cordon "+s.Name)
	agent.AwaitMetric(1, "fusewatch_pods_needing_person")
	s.settle()
	s.untouched(v.pods...)
	s.wantMount(v.daemon.Path, "")
	wantHolds(0)
}
