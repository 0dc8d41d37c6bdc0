//go:build rig

package kind

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

const stranded = "/var/lib/kubelet/fusewatch/stranded"

// The files are in the targets of a pod that runs, one that has finished and one that is deleted, and in a staging directory.
func filesFromBefore(t *testing.T, s *rig.Scene) {
	direct, staged := s.Volume(rig.Direct), s.Volume(rig.Staged)
	use, once := rig.UsingClaim(direct), func(p *corev1.Pod) { p.Spec.RestartPolicy = corev1.RestartPolicyNever }
	onDirect, onStaged := s.Deployment(1, use), s.Deployment(1, rig.UsingClaim(staged))
	finishing, leaving := s.BarePod(use, untilTold(direct), once), s.BarePod(use)
	running, finished, deleted := onDirect.AwaitWorking(nil, direct)[0], finishing.AwaitWorking(nil, direct)[0], leaving.AwaitWorking(nil, direct)[0]
	old := onStaged.AwaitWorking(nil, staged)

	agent := agentProcess(s)
	s.Signal(t, s.Node, syscall.SIGSTOP, agent)
	defer restartAgent(s)
	defer s.Exec(t, s.Node, "rm -rf "+stranded)
	folders := []string{hostPath(running, direct), hostPath(finished, direct), hostPath(deleted, direct), s.Staging(staged) + "/globalmount"}
	s.Exec(t, s.Node, "for folder in "+strings.Join(folders, " ")+"; do umount -l $folder; echo $folder >$folder/precious; done")
	s.Signal(t, s.Node, syscall.SIGKILL, s.Daemons(t, s.Node, direct)+" "+s.Daemons(t, s.Node, staged))
	deletePod(s, deleted.Pod)
	s.Touch(direct+".exit", "0")
	rig.Eventually(t, "a pod to finish", func() bool { return s.Pods.Get(finished.UID).Status.Phase == corev1.PodSucceeded })
	endAgent(s, syscall.SIGKILL, agent)

	onDirect.AwaitWorking([]rig.PodHistory{running}, direct)
	onStaged.AwaitWorking(old, staged)
	deletePod(s, finished.Pod)
	rig.Eventually(t, "the old pods' targets to go", func() bool { return !s.Succeeds("ls -d " + strings.Join(folders[:3], " ") + " | grep .") })
	kept := strings.Fields(s.Exec(t, s.Node, "find "+stranded+" -name precious -exec cat {} +"))
	if slices.Sort(kept); !slices.Equal(kept, slices.Sorted(slices.Values(folders))) {
		t.Errorf("the files of these were set aside: %v", kept)
	}
	rig.Eventually(t, "status to name each", func() bool { return len(cluster.Status(t).StrandedDirectories) == len(folders) })
}
