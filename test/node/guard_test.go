//go:build rig

package node

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// guardTime is generous. What the guard takes is measured by the benchmarks.
const guardTime = 5 * time.Second

// sandbox gives a pod a process, as it has from before its first container until after its last.
func (s *scene) sandbox(pod *corev1.Pod) *rig.Process {
	s.t.Helper()
	return s.StartContainer(pod, rig.TempDir(s.t), "/sandbox")
}

// awaitProtected waits until a container that started on a target could not write.
func (s *scene) awaitProtected(target string) {
	s.t.Helper()
	rig.Within(s.t, guardTime, "the guard", func() bool {
		return rig.TypeAt(s.t, target) == rig.PlugType || rig.TypeAt(s.t, target) == "" && immutable(s.t, target)
	})
}

func TestATargetWhoseMountVanishesIsSealedAndThenPlugged(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	s.start(neverScan).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
	v.Kill()
	s.awaitProtected(user.Target)
	s.warned(user.UID, "FuseMountPlugged", user.Target)
	s.wantMount(user.Target, rig.PlugType)
	s.spared(user.Pod, "NoOwner")

	user.Container.Kill()
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
	s.finish(user.Pod, user.Target)
}

func TestADriverMayMountOnASealedTarget(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.Unowned)
	first := s.Serve(pod)
	s.sandbox(pod)
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	second := rig.Serve(t, nil, rig.TempDir(t))
	rig.Check(t, unix.Unmount(first.Path, 0))
	s.awaitProtected(first.Path)
	rig.Bind(t, second.Path, first.Path)
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, first.Path) })
	if s.settle(); !rig.IsFUSE(first.Path) {
		t.Error("the driver's mount does not work")
	}
	s.untouched(pod)
}

func TestABindOfABareStagingDirectoryIsPlugged(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*staged){
		"while a user is in the way": func(v *staged) {
			v.user(rig.Unowned)
			v.start(neverScan).AwaitConnections(1, "healthy")
		},
		"while the node awaits its turn": func(v *staged) {
			other, fleet := alone(v.t), rig.NewFleet(v.t, api, 2)
			other.taintUntil(time.Now().Add(2 * time.Minute))
			giveTurn(v.t, fleet, other.Name, time.Now())
			v.start(neverScan, fleet.Flag()).AwaitConnections(1, "healthy")
		},
		"while the driver's own repair is pending": func(v *staged) {
			v.start(neverScan, v.configFlag("driverSettings: {"+rig.Staged+": {wait: 10m}}")).AwaitConnections(1, "healthy")
		},
		"while the API server is away": func(v *staged) {
			v.start(neverScan).AwaitConnections(1, "healthy")
			v.proxy.Down()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.stage(1)
			start(v)
			v.leaveBare()
			target := v.target(v.publish(s.PendingPod(v.claim())))
			s.awaitProtected(target)
			rig.Eventually(t, "the plug", func() bool { return rig.TypeAt(t, target) == rig.PlugType })

			// The driver can still restore its own mount.
			s.wantMount(v.daemon.Path, "")
			rig.Serve(t, nil, v.daemon.Path)
			if rig.Check(t, unix.Unmount(target, 0)); !rig.IsFUSE(v.daemon.Path) || rig.TypeAt(t, target) != "" {
				t.Error("the plug had a peer, or hid a mount")
			}
		})
	}
}

func TestATargetThatIsBareBeforeItsPodStartsIsSealedOnceThePodHasAProcess(t *testing.T) {
	s := newScene(t)
	pod := s.PendingPod(rig.Unowned)
	daemon := s.Serve(pod)
	s.start(neverScan).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	rig.Throughout(t, 3*time.Second, "it could be an ordinary end", func() bool { return !immutable(t, daemon.Path) })
	s.sandbox(pod)
	s.awaitProtected(daemon.Path)
}

func TestTheGuardLeavesAlone(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config string
		option rig.PodOption
	}{
		"a dry run":          {"dryRun: true", rig.Unowned},
		"with clearing off":  {"clearDeadMounts: false", rig.Unowned},
		"an excluded driver": {"drivers: {exclude: [" + rig.Direct + "]}", rig.Unowned},
		"an excluded pod":    {"", rig.Annotated("report")},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			pod := s.Pod(c.option)
			daemon := s.Serve(pod)
			s.sandbox(pod)
			s.start(neverScan, s.configFlag(c.config)).AwaitConnections(1, "healthy")
			s.catchUp()
			rig.Check(t, unix.Unmount(daemon.Path, 0))
			rig.Throughout(t, guardTime, "the target is as it was", func() bool { return rig.TypeAt(t, daemon.Path) == "" && !immutable(t, daemon.Path) })
		})
	}
}

// While a block volume is formatted, its staging path and its target are bare.
func TestAVolumeThatHasNeverBeenFUSEIsLeftAloneUnderATaint(t *testing.T) {
	s := newScene(t)
	fuse := s.stage(1)
	disk := s.NewVolume(t, s.Namespace, fuse.driver, nil)
	pod := s.PendingPod(rig.With(rig.Claim(disk), rig.At("/disk")))
	staging, target := s.StagingPath(fuse.driver, disk), s.VolumePath(pod, fuse.driver, disk)
	rig.Mountpoint(t, staging)
	rig.Mountpoint(t, target)
	s.sandbox(pod)
	s.taint(deadlineIn(time.Minute))
	s.start(neverScan)
	s.settle()
	s.ignored(pod, fuse.pods[0])
	for _, path := range []string{staging, target} {
		if s.wantMount(path, ""); immutable(t, path) {
			t.Errorf("%s is sealed", path)
		}
	}
}

// stranded returns what has been set aside of the files with one name.
func (s *scene) stranded(name string) (texts []string) {
	s.t.Helper()
	for _, folder := range []string{"pods/*/volumes/*/*/mount", "plugins/kubernetes.io/csi/*/*/globalmount"} {
		files, err := filepath.Glob(s.Dir + "/fusewatch/stranded/*/" + folder + "/" + name)
		rig.Check(s.t, err)
		for _, file := range files {
			texts = append(texts, rig.Read(s.t, file))
		}
	}
	return texts
}

func (s *scene) awaitStranded(name, text string) {
	s.t.Helper()
	rig.Eventually(s.t, name+" to be set aside", func() bool { return fmt.Sprint(s.stranded(name)) == "["+text+"]" })
}

// writeBeneath puts a file on the node's disk, under the mount at a path.
func writeBeneath(t *testing.T, path, name, text string) {
	t.Helper()
	rig.Run(t, "unshare", "--mount", "sh", "-ec", `umount -l "$1"; mkdir -p "$(dirname "$1/$2")"; printf %s "$3" >"$1/$2"`, "sh", path, name, text)
}

func TestFilesFromBeforeTheAgentAreSetAsideAndThePodCanEnd(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*scene, *rig.User){
		"it runs":         func(s *scene, u *rig.User) { s.sandbox(u.Pod) },
		"it has finished": func(s *scene, u *rig.User) { s.MarkStopped(u.Pod) },
		"it is deleted": func(s *scene, u *rig.User) {
			s.overdue(u.Pod)
			s.MarkStopped(u.Pod)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(false)
			v.Publish(rig.Unowned)
			user := v.Publish(rig.Unowned)
			rig.Check(t, unix.Unmount(user.Target, 0))
			rig.Write(t, user.Target+"/deep/down", "precious")
			end(s, user)
			m := s.startIn(rig.NewFleet(t, api, 1))
			s.awaitStranded("deep/down", "precious")
			s.warned(user.UID, "FuseFilesSetAside", s.Dir+"/fusewatch/stranded/", "tar -C")
			m.agent.AwaitMetric(1, "fusewatch_stranded_directories")
			status := m.status()
			if len(status.StrandedDirectories) != 1 || status.ExitCode != 1 {
				t.Fatalf("status gave %+v", status)
			}
			listing := rig.Run(t, "sh", "-ec", `cd "$1"; `+status.StrandedDirectories[0].Fetch+"; tar -tzf stranded.tar.gz", "sh", rig.TempDir(t))
			contains(t, listing, "deep/down")
			if folder, err := os.Stat(s.Dir + "/fusewatch"); err != nil || folder.Mode().Perm() != 0o700 {
				t.Errorf("the folder is %v: %v", folder.Mode(), err)
			}

			rig.Check(t, os.RemoveAll(s.Dir+"/fusewatch/stranded"))
			m.agent.AwaitMetric(0, "fusewatch_stranded_directories")
		})
	}
}

func TestFilesBeneathADeadMountAreSetAsideByARemount(t *testing.T) {
	t.Parallel()
	for name, staged := range map[string]bool{"a target": false, "a staging directory": true} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			v := s.StartVolume(staged)
			user := v.User(rig.Unowned)
			if staged {
				writeBeneath(t, v.Staging, "stray", "precious")
			} else {
				writeBeneath(t, user.Target, "stray", "precious")
			}
			s.startRepairing().AwaitConnections(1, "healthy")
			v.Kill()
			s.awaitRepaired(user)
			s.awaitStranded("stray", "precious")
		})
	}
}

// The pod has started on the bare staging directory before there was an agent, and goes on writing.
func TestWhatARunningPodHasWrittenToTheDiskSurvivesARestage(t *testing.T) {
	s := newScene(t)
	v := s.stage(1)
	v.leaveBare()
	writer := v.publish(s.Pod(v.claim()))
	container := s.StartContainer(writer, v.target(writer), "/data")
	inside := fmt.Sprint("/proc/", container.PID, "/root/data/")
	rig.Write(t, inside+"early", "precious")
	s.start(neverScan)
	v.awaitHold()
	rig.Write(t, inside+"late", "too")
	container.Kill()
	v.unstage() // which removes whatever is in the staging folder, as some drivers do
	s.awaitRelease()
	s.awaitStranded("early", "precious")
	s.awaitStranded("late", "too")
}

func TestAPodThatHasWrittenToTheDiskKeepsItsFilesWhenItsRemountIsRefused(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	other, user := v.User(rig.Unowned), v.Publish(rig.Unowned)
	rig.Check(t, unix.Unmount(user.Target, 0))
	inside := fmt.Sprint("/proc/", s.StartContainer(user.Pod, user.Target, "/data").PID, "/root/data/file")
	rig.Write(t, inside, "precious")
	rig.Write(t, s.Data+"/"+v.Name+"/.refuse-publish", "")
	s.startRepairing()
	s.awaitStranded("file", "precious")
	v.Kill()
	s.warned(other.UID, "FuseRepairFailed")
	s.warned(user.UID, "FuseMountMissing", s.Dir+"/fusewatch/stranded/")
	if s.settle(); rig.Read(t, inside) != "precious" {
		t.Error("the pod has lost its file")
	}
}

func TestTheAgentsOwnPlugKeepsNoSparedPodFromEnding(t *testing.T) {
	s := newScene(t)
	pod := s.Pod(rig.With(corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}, rig.At("/scratch")))
	daemon, sandbox := s.Serve(pod), s.sandbox(pod)
	s.start(neverScan, s.configFlag("spareLocalData: true")).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(daemon.Path, 0))
	s.spared(pod, "LocalData")
	s.wantMount(daemon.Path, rig.PlugType)
	s.overdue(pod)
	sandbox.Kill()
	s.awaitNoMount(daemon.Path)
}

func TestWhatAnExcludedPodHasOfABareStagingDirectoryStaysWhereItIs(t *testing.T) {
	s := newScene(t)
	v := s.stage(0)
	pod := s.Pod(v.claim(), rig.Annotated("report"))
	s.start(neverScan).AwaitConnections(1, "healthy")
	rig.Check(t, unix.Unmount(v.daemon.Path, 0))
	rig.Write(t, v.target(v.publish(pod))+"/file", "text")
	s.warned(pod.UID, "FuseMountMissing", v.daemon.Path)
	if s.settle(); rig.Read(t, v.daemon.Path+"/file") != "text" {
		t.Error("the file has changed")
	}
}

func TestARemountWhoseDriverBindsTheBareStagingDirectoryLeavesTheTargetSealed(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	user := v.User(rig.Unowned)
	s.startRepairing().AwaitConnections(1, "healthy")
	publish, answer := v.KillAndStopAt("before-NodePublishVolume"), v.StopAt("after-NodePublishVolume")
	rig.Check(t, unix.Unmount(v.Staging, unix.MNT_DETACH))
	publish()
	// The second removal outlasts a last write from the first stop.
	for range 2 {
		stopped := s.Data + "/" + v.Name + ".stopped"
		rig.Check(t, os.Remove(stopped))
		rig.Eventually(t, "the driver to have bound", func() bool { return rig.Exists(stopped) })
	}
	s.awaitProtected(user.Target)
	answer()
}
