//go:build rig

package kind

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// Half of the pods are deleted, and half finish. The staged volume is staged and unstaged as they come and go.
func ordinaryLives(t *testing.T, s *rig.Scene) {
	const rounds, atOnce = 20, 5
	direct, staged := s.Volume(rig.Direct), s.Volume(rig.Staged)
	options := []rig.PodOption{rig.UsingClaim(direct), rig.UsingClaim(staged), witnessed(s), rig.On(s.Node), rig.Grace(1)}
	s.Touch(direct+".exit", "0")
	template := rig.Template("finishing", append(options, rig.Flags("-exit-file", "/fixture/"+direct+".exit"))...)
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := rig.Create(t, s.API, "/apis/batch/v1/namespaces/"+s.Namespace+"/jobs", &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "finishing"},
		Spec:       batchv1.JobSpec{Completions: new(int32(rounds * atOnce)), Parallelism: new(int32(atOnce)), BackoffLimit: new(int32(0)), Template: template},
	})
	w := s.Deployment(atOnce, options...)
	var old []rig.PodHistory
	for range rounds - 1 {
		working := w.AwaitWorking(old, direct, staged)
		for _, pod := range working {
			deletePod(s, pod.Pod)
		}
		old = append(old, working...)
	}
	w.AwaitWorking(old, direct, staged)
	jobPath := "/apis/batch/v1/namespaces/" + s.Namespace + "/jobs/" + job.Name
	for round := range int32(rounds) {
		rig.Eventually(t, "the Job to get on", func() bool {
			return rig.Get[batchv1.Job](t, s.API, jobPath).Status.Succeeded >= (round+1)*atOnce
		})
	}
	awaitJob(t, &rig.Workload{Scene: s, Path: jobPath}, batchv1.JobComplete)
	clearAndWantNothingLeft(s, staged)
	wantNoWriteToDisk(s)
	wantDeletes(t, s, 0)
	if told := slices.Concat(agentLog(s, direct), agentLog(s, staged), agentLog(s, s.Namespace+"/")); len(told) > 0 {
		t.Errorf("the agent has logged:\n%s", strings.Join(told, ""))
	}
}

// The driver serves FUSE too. While it formats the other volume, that one's staging directory is bare.
func formattedUnderATaint(t *testing.T, s *rig.Scene) {
	fuse, disk := s.Volume(rig.Staged), s.Volume(rig.Staged)
	s.Deployment(1, rig.UsingClaim(fuse)).AwaitWorking(nil, fuse)
	formatting := disk + ".before-NodeStageVolume"
	s.Touch(formatting, "yes")
	defer s.Touch(formatting, "")
	w := s.Deployment(1, rig.With(rig.Claim(disk), rig.At("/disk")))
	rig.Eventually(t, "kubelet's call", func() bool { return rig.Exists(s.Shared + "/" + disk + ".stopped") })
	s.Kubectl(t, "taint", "node", s.Node, fmt.Sprintf("%s=%d:NoSchedule", rig.Taint, time.Now().Add(15*time.Second).Unix()))
	rig.Eventually(t, "the taint to run out", func() bool {
		if !bare(s, disk) || s.Deletes() > 0 {
			t.Fatal("the agent has taken the volume for a broken one")
		}
		return !s.Tainted(t, s.Node)
	})
	s.Exec(t, s.Node, "mount -t tmpfs disk "+s.Staging(disk)+"/globalmount")
	s.Touch(formatting, "")
	w.AwaitWorking(nil)
	wantDeletes(t, s, 0)
}
