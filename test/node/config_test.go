//go:build rig

package node

import (
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Whoever reaches for the pause switch is in a hurry, and may get another line wrong.
func TestARefusedConfigurationThatSaysDryRunPausesTheAgent(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ text, key string }{
		"an unknown key after it": {"dryRun: true\nrestaeg: false\n", "restaeg"},
		"a bad value before it":   {"maxGracePeriod: soon\ndryRun: true\n", "maxGracePeriod"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			agent := s.start(neverScan, s.configFlag(""))
			agent.AwaitMetric(0, "fusewatch_dry_run")
			flag := s.configFlag(c.text)
			agent.AwaitMetric(0, "fusewatch_config_valid")
			pod := s.Pod()
			daemon := s.Serve(pod)
			daemon.Kill()
			s.catchUp()
			s.untouched(pod)
			agent.AwaitMetric(1, "fusewatch_dry_run")
			s.AwaitEvent(t, s.Namespace, pod.UID, "FuseDryRun")

			newcomer := s.LaunchAgent(s.proxy.Kubeconfig, flag)
			rig.Eventually(t, "a new agent to refuse to run", newcomer.Exited)
			if newcomer.Wait() == 0 {
				t.Error("a new agent exited with 0")
			}

			s.configFlag("")
			s.AwaitDeleted(pod)
			agent.AwaitMetric(0, "fusewatch_dry_run")
		})
	}
}

func TestAnyOtherRefusedConfigurationLeavesTheAgentHealing(t *testing.T) {
	s := newScene(t)
	agent := s.start(neverScan, s.configFlag(""))
	s.configFlag("# dryRun: true\nrestaeg: false\n")
	agent.AwaitMetric(0, "fusewatch_config_valid")
	pod := s.Pod()
	s.Serve(pod).Kill()
	s.AwaitDeleted(pod)
}

func TestCheckShowsTheMountsBeforeItRefusesAConfiguration(t *testing.T) {
	s := newScene(t)
	pod := s.Pod()
	s.Serve(pod).Kill()
	check := rig.Start(t, rig.Binary, "check", "--kubelet-dir", s.Dir, s.configFlag("dryRun: true\nrestaeg: false\n"))
	if status := check.Wait(); status != 2 {
		t.Errorf("check exited with %d", status)
	}
	_, after, found := strings.Cut(check.Output(), string(pod.UID))
	if !found || !strings.Contains(after, "restaeg") {
		t.Errorf("want the pod's mount and then the error, got:\n%s", check.Output())
	}
}
