//go:build rig

package node

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// secondRoundPause outlasts the 10 s that the agent waits before a second round.
const secondRoundPause = 12 * time.Second

// wantGivenUp checks that the agent says that deleting does not help, and leaves a pod alone.
func (s *scene) wantGivenUp(agent *rig.Agent, pod *corev1.Pod) {
	s.t.Helper()
	s.warned(pod.UID, "FuseBackingOff", "[NotHelping]")
	agent.AwaitMetric(1, "fusewatch_pods_needing_person")
	rig.Throughout(s.t, secondRoundPause, "there is no third round", func() bool { return !s.Deleted(pod) })
	s.wantNotHealed(agent, pod)
}

// retryRepairDuringNextTaint is for a pod whose round is backing off. That pod gets a repair, which fails for lack of a
// VolumeAttachment. Both then pause for as long, so the repair's next try falls due while the taint is being written.
func (s *scene) retryRepairDuringNextTaint() {
	s.proxy.Disturb(func(r rig.Request) rig.Fault {
		switch {
		case strings.Contains(r.Path, "/volumeattachments/"):
			return rig.Latency(time.Second)
		case s.writesNode(r):
			return rig.Latency(2 * time.Second)
		default:
			return nil
		}
	})
}

func TestARestageThatFailsIsTriedOnceMore(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stage(0), s.countHolds()
	s.forbidRemovalsWithoutTaint()
	pod := v.user(rig.Grace(1))
	agent := s.start(s.configFlag("clearDeadMounts: false"))
	v.daemon.Kill()
	v.failToUnstage()
	for round := 1; round <= 2; round++ {
		v.awaitHold()
		v.unpublish()
		agent.AwaitMetric(float64(round), "fusewatch_restage_failures_total")
		rig.Eventually(t, "the taint to go", s.released)
		s.warned(ownerOf(pod), "FuseRestageFailed", "kubectl cordon "+s.Name, umountCommand(v.daemon.Path))
		s.retryRepairDuringNextTaint()
		pod = v.user(rig.Grace(1), siblingOf(pod))
	}
	s.wantGivenUp(agent, pod)
	s.wantMount(v.daemon.Path, rig.FixtureType)
	wantHolds(2)

	v.plugin.Kill()
	s.StartPlugin(rig.Staged, "-stage")
	v.awaitHold()
}

func TestReplacementsBornOnTheSameDeadConnectionGetOneMoreRound(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(s *scene, plugin *rig.Process, shared *rig.Daemon){
		"until the driver restarts": func(s *scene, plugin *rig.Process, _ *rig.Daemon) {
			plugin.Kill()
			s.StartPlugin(rig.Direct)
		},
		"until the configuration changes": func(s *scene, _ *rig.Process, _ *rig.Daemon) { s.configFlag("maxGracePeriod: 1m") },
		"until the shared mount is unmounted": func(s *scene, _ *rig.Process, shared *rig.Daemon) {
			rig.Check(s.t, unix.Unmount(shared.Path, unix.MNT_DETACH))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			plugin, shared := s.StartPlugin(rig.Direct), rig.Serve(t, nil, s.Dir+"/plugins/"+rig.Direct+"/shared")
			start := func() (*corev1.Pod, string) {
				pod := s.Pod(rig.OwnedBy("apps/v1", "ReplicaSet", "web"))
				target := s.VolumePath(pod, rig.Direct, "data")
				rig.Bind(t, shared.Path, target)
				return pod, target
			}
			pod, target := start()
			agent := s.start(s.configFlag(""))
			shared.Kill()
			for range 2 {
				s.AwaitDeleted(pod)
				s.finish(pod, target)
				pod, target = start()
			}
			s.wantGivenUp(agent, pod)

			change(s, plugin, shared)
			s.AwaitDeleted(pod)
		})
	}
}
