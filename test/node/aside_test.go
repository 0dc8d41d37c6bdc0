//go:build rig

package node

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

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

// writeBeneath puts a file that says "precious" on the node's disk, under the mount at a path.
func writeBeneath(t *testing.T, path, name string) {
	t.Helper()
	rig.Run(t, "unshare", "--mount", "sh", "-ec", `umount -l "$1"; mkdir -p "$(dirname "$1/$2")"; printf precious >"$1/$2"`, "sh", path, name)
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
			listing := rig.Run(t, "sh", "-ec", `cd "$1"; `+status.StrandedDirectories[0].Fetch+"; tar -tf stranded-*.tar", "sh", rig.TempDir(t))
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
				writeBeneath(t, v.Staging, "stray")
			} else {
				writeBeneath(t, user.Target, "stray")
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

// forbidSettingAside puts the agent's folder on another file system than the pods'.
func (s *scene) forbidSettingAside() {
	s.t.Helper()
	rig.Mountpoint(s.t, s.Dir+"/fusewatch/stranded")
	rig.Check(s.t, unix.Mount("tmpfs", s.Dir+"/fusewatch/stranded", "tmpfs", 0, ""))
}

func TestFilesThatCannotBeSetAsideAreSealedInAndNamed(t *testing.T) {
	s := newScene(t)
	s.forbidSettingAside()
	v := s.StartVolume(false)
	v.Publish(rig.Unowned)
	user := v.Publish()
	rig.Check(t, unix.Unmount(user.Target, 0))
	rig.Write(t, user.Target+"/file", "precious")
	container := s.StartContainer(user.Pod, user.Target, "/data")
	s.start(neverScan)
	s.awaitProtected(user.Target)
	s.warned(user.UID, "FuseMountMissing", user.Target)
	s.settle()
	s.untouched(user.Pod)
	container.Kill()
	rig.Eventually(t, "the seal to go", func() bool { return !immutable(t, user.Target) })
	if rig.Read(t, user.Target+"/file") != "precious" {
		t.Error("the file has changed")
	}
}

func TestADeadMountStaysOnFilesThatCannotBeSetAside(t *testing.T) {
	s := newScene(t)
	s.forbidSettingAside()
	v := s.StartVolume(false)
	user := v.User(rig.Unowned)
	writeBeneath(t, user.Target, "stray")
	s.startRepairing().AwaitConnections(1, "healthy")
	dead := rig.TypeAt(t, user.Target)
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed", "aside")
	s.wantMount(user.Target, dead)
}
