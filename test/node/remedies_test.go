//go:build rig

package node

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	scratch     = rig.With(rig.EmptyDir(), rig.At("/scratch"))
	statefulSet = rig.OwnedBy("apps/v1", "StatefulSet", "set")
)

const safeToEvict = "cluster-autoscaler.kubernetes.io/safe-to-evict"

// withFile gives a pod's emptyDir a file.
func (s *scene) withFile(u *rig.User) *rig.User {
	s.t.Helper()
	rig.Write(s.t, s.Dir+rig.EmptyDirPath(u.Pod)+"/work/notes", "text")
	return u
}

// usersWithNothingToLose starts one of each kind whose pod is replaced at once.
func (s *scene) usersWithNothingToLose(v *rig.Volume) []*rig.User {
	s.t.Helper()
	unused := v.User(scratch)
	folder := s.Dir + rig.EmptyDirPath(unused.Pod)
	rig.Check(s.t, os.MkdirAll(folder+"/empty/folders", 0o755))
	rig.Check(s.t, unix.Mknod(folder+"/socket", unix.S_IFSOCK, 0))
	rig.Check(s.t, os.Mkdir(folder+"/mount", 0o755))
	rig.Bind(s.t, s.Data, folder+"/mount")
	inMemory := rig.With(corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}}, rig.At("/dev/shm"))
	return []*rig.User{
		v.User(), unused, s.withFile(v.User(inMemory)),
		s.withFile(v.User(scratch, rig.Annotated("delete"), rig.Annotation("karpenter.sh/do-not-disrupt", "true"))),
		s.withFile(v.User(scratch, rig.Annotation(safeToEvict, "true"))),
		s.withFile(v.User(scratch, rig.Annotation(safeToEvict+"-local-volumes", "cache, v0"))),
	}
}

// usersWithSomethingToLose starts one of each kind whose pod is never deleted, and gives the reason.
func (s *scene) usersWithSomethingToLose(v *rig.Volume) map[*rig.User]string {
	s.t.Helper()
	crowded, linking := v.User(scratch), v.User(scratch)
	for i := range 1001 {
		rig.Check(s.t, os.MkdirAll(fmt.Sprint(s.Dir, rig.EmptyDirPath(crowded.Pod), "/", i), 0o755))
	}
	rig.Check(s.t, os.MkdirAll(s.Dir+rig.EmptyDirPath(linking.Pod), 0o755))
	rig.Check(s.t, os.Symlink(rig.TempDir(s.t), s.Dir+rig.EmptyDirPath(linking.Pod)+"/link"))
	size := corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}}
	claim := corev1.PersistentVolumeClaimSpec{AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, Resources: size}
	ephemeral := corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: claim}}}
	return map[*rig.User]string{
		s.withFile(v.User(scratch)):              "LocalData",
		s.withFile(v.User(scratch, statefulSet)): "LocalData",
		crowded:                                  "LocalData",
		linking:                                  "LocalData",
		v.User(rig.With(ephemeral, rig.At("/cache"))):                                      "LocalData",
		s.withFile(v.User(scratch, rig.Annotation(safeToEvict+"-local-volumes", "other"))): "LocalData",
		v.User(rig.Annotation(safeToEvict, "false")):                                       "Protected",
		v.User(rig.Annotation("karpenter.sh/do-not-disrupt", "true")):                      "Protected",
		v.User(rig.Annotation("karpenter.sh/do-not-disrupt", "30m")):                       "Protected",
		v.User(rig.Unowned, rig.Annotation(safeToEvict, "true")):                           "NoOwner",
		v.User(rig.OwnedBy("batch/v1", "Job", "job")):                                      "JobWouldFail",
		v.User(rig.OwnedBy("example.com/v1", "Notebook", "notebook")):                      "OwnerKind",
	}
}

func TestByDefaultOnlyAPodWithNothingToLoseIsReplaced(t *testing.T) {
	t.Parallel()
	for name, staged := range map[string]bool{"on a direct volume": false, "on a staged volume": true} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(staged)
			replaced, repaired := s.usersWithNothingToLose(v), s.usersWithSomethingToLose(v)
			repaired[v.User(statefulSet)] = ""
			holds := rig.WatchHolds(t, api, s.Name)
			s.start(neverScan)
			v.Kill()
			for user := range repaired {
				s.awaitRepaired(user)
			}
			for _, user := range replaced {
				if s.AwaitDeleted(user.Pod); strings.Contains(v.Calls(), string(user.UID)) {
					t.Errorf("pod %s was remounted first", user.Name)
				}
			}
			if len(holds.All()) > 0 {
				t.Error("the node was tainted")
			}
		})
	}
}

func TestWithNoRepairOnlyAStatefulSetsPodIsReplacedAsWell(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{"it is declined": "driverSettings: {DRIVER: {remount: false}}", "it is off": "repair: never"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			replaced, spared := v.User(statefulSet), s.usersWithSomethingToLose(v)
			s.start(neverScan, s.configFlag(strings.ReplaceAll(config, "DRIVER", v.Driver)))
			v.Kill()
			s.AwaitDeleted(replaced.Pod)
			for user, reason := range spared {
				s.spared(user.Pod, reason)
				s.untouched(user.Pod)
			}
		})
	}
}

func TestAPodIsReplacedOnceItsFilesHaveGone(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := s.withFile(v.User(scratch))
	s.start(neverScan, s.noRepair())
	v.Kill()
	s.spared(user.Pod, "LocalData", `emptyDir "v0" has the file "work/notes"`)
	rig.Check(t, os.Remove(s.Dir+rig.EmptyDirPath(user.Pod)+"/work/notes"))
	s.AwaitDeleted(user.Pod)
}

func TestAFileThatIsWrittenWhileAPodWaitsIsNotLost(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(scratch)
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	v.Plugin.Kill()
	v.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverDown")
	s.withFile(user)
	s.StartPlugin(v.Driver)
	s.awaitRepaired(user)
}

func TestOneFailedCallIsNoVerdict(t *testing.T) {
	t.Parallel()
	for _, failure := range []string{".refuse-publish", ".mount-nothing"} {
		t.Run(failure, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			user, failing := v.User(statefulSet), s.Data+"/"+v.Name+"/"+failure
			s.start(neverScan).AwaitConnections(1, "healthy")
			rig.Write(t, failing, "")
			v.Kill()
			rig.Eventually(t, "more calls", func() bool { return strings.Count(v.Calls(), "NodePublishVolume") >= 7 || s.Deleted(user.Pod) })
			rig.Check(t, os.Remove(failing))
			if s.awaitRepaired(user); len(s.events(user.UID, "FuseRepairFailed")) > 0 || len(s.events(user.UID, "FuseMountPlugged")) > 1 {
				t.Errorf("the pod's Events are %v", s.Events(t, s.Namespace, user.UID))
			}
		})
	}
}

func TestADriverThatKeepsFailingIsGivenTwentySeconds(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user, bare := v.User(statefulSet), v.User(rig.Unowned)
	agent := s.start(neverScan)
	agent.AwaitConnections(2, "healthy")
	rig.Write(t, s.Data+"/"+v.Name+"/.refuse-publish", "")
	killed := time.Now()
	v.Kill()
	if s.AwaitDeleted(user.Pod); time.Since(killed) < 20*time.Second {
		t.Errorf("the pod was deleted after %v", time.Since(killed))
	}
	s.warned(user.UID, "FuseRepairFailed", "told not to publish")

	s.spared(bare.Pod, "NoOwner")
	agent.AwaitMetric(1, "fusewatch_pods_affected", "NoOwner")
	if agent.AwaitMetric(1, "fusewatch_pods_affected", "Repairing"); agent.Metric("fusewatch_pods_needing_person") == 0 {
		t.Error("the next attempt has ended the alert")
	}
}

func TestADriverThatRemovesTheTargetIsDeclinedWithTheReason(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false, "removes-target")
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	v.Kill()
	s.spared(user.Pod, "NoOwner", "the driver removes or changes the target")
	s.awaitProtected(user.Target)
}

func TestAStatefulSetsPodThatItsDriverHasRepairedIsNotDeletedWithAPeer(t *testing.T) {
	s := newScene(t)
	v := s.share(rig.LikeJuiceFS, 0)
	notebook, cutOff := v.runningUser(propagates, statefulSet), v.runningUser()
	agent := s.start(neverScan, s.configFlag("driverSettings: {"+rig.LikeJuiceFS+": {remount: false}}"))
	agent.AwaitConnections(1, "healthy")
	v.daemon.Kill()
	agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverRepair")
	s.settle()
	rig.Serve(t, nil, v.target(notebook)) // it propagates to the peers
	s.AwaitEvent(t, s.Namespace, cutOff.UID, "FuseRepairedInPlace")
	s.untouched(notebook)
}

func TestNoEventAdvisesDeletingAPodThatHasFiles(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	holder, owned, bare := s.withFile(v.User(scratch)), v.User(), v.User(rig.Unowned)
	s.start(neverScan, s.noRepair()).AwaitConnections(1, "healthy")
	v.Kill()
	for _, user := range []*rig.User{holder, owned, bare} {
		told := s.AwaitEvent(t, s.Namespace, user.UID, "FusePodSpared", "Next step").Message
		if user != bare {
			contains(t, told, "save its emptyDirs", holder.Name+"-")
		}
		if strings.Contains(told, "delete every pod") {
			t.Errorf("pod %s is told: %s", user.Name, told)
		}
	}
}

func TestTheAgentsRemountIsNotTakenForTheDriversRepair(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	// A swap would hide the second mount, so this pod can only be replaced.
	owned, bare := v.User(rig.With(rig.HostPath("/unused"), rig.At("/data/inside"))), v.User(rig.Unowned)
	s.start(neverScan, s.configFlag("driverSettings: {"+v.Driver+": {wait: 10m}}")).AwaitConnections(1, "healthy")
	v.Kill()
	s.awaitRepaired(bare)
	rig.Within(t, 10*time.Second, "the other pod's deletion", func() bool { return s.Deleted(owned.Pod) })
}
