//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func propagates(p *corev1.Pod) {
	p.Spec.Containers[0].VolumeMounts[0].MountPropagation = new(corev1.MountPropagationHostToContainer)
}

// runningUser is user with a container. The options come after the claim.
func (v *staged) runningUser(options ...rig.PodOption) *corev1.Pod {
	pod := v.publish(v.Pod(append([]rig.PodOption{v.claim()}, options...)...))
	v.StartContainer(pod, v.target(pod), "/"+v.name)
	return pod
}

func TestAPodIsNotDeletedAtTheCostOfASparedPeersRepair(t *testing.T) {
	s := newScene(t)
	v := s.share(rig.LikeJuiceFS, 0)
	orphan, cutOff := v.runningUser(propagates, rig.Unowned), v.runningUser()
	agent := s.start(neverScan, s.noRepair())
	agent.AwaitConnections(1, "healthy")
	v.daemon.Kill()
	agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverRepair")
	rig.Serve(t, nil, v.target(orphan)) // it propagates to the peers

	s.spared(cutOff, "SharedRepair", orphan.Name)
	s.untouched(cutOff, orphan)
	s.Remove(orphan)
	s.AwaitDeleted(cutOff)
}

// SeaweedFS's repair binds every target again, and leaves a container alone whose mount is not FUSE.
func TestAContainerOnTheBareDirectoryIsNotRepairedByABindOnTheHost(t *testing.T) {
	s := newScene(t)
	v := s.stage(0)
	agent := s.start(neverScan, s.configFlag("clearDeadMounts: false"))
	agent.AwaitConnections(1, "healthy")
	v.leaveBare()
	pod := v.runningUser()
	s.warned(pod.UID, "FuseMountMissing")

	rig.Check(t, unix.Unmount(v.target(pod), 0))
	rig.Check(t, os.Remove(v.daemon.Path))
	v.mount()
	rig.Bind(t, v.daemon.Path, v.target(pod))
	s.settle()
	s.wantEvents(pod, 1)
	agent.AwaitMetric(1, "fusewatch_pods_affected", "PlainDirectory")
}

func TestAUnitThatIsSetToUnmountIsWaitedFor(t *testing.T) {
	s := newScene(t)
	v, wantHolds := s.stageAs(rig.LikeS3, 1), s.countHolds()
	rig.Write(t, "/run/systemd/system/"+v.name+".service.d/50-StopProps.conf", "[Service]\nExecStopPost=/bin/umount -f -l "+v.daemon.Path+"\n")
	agent := s.start(neverScan)
	agent.AwaitConnections(1, "healthy")
	v.daemon.Kill()
	agent.AwaitConnections(1, "dead")
	rig.Check(t, unix.Unmount(v.daemon.Path, unix.MNT_DETACH))
	v.wantHealed(false, wantHolds)
}

func TestADriverThatHasForgottenTheVolumeIsNotWaitedFor(t *testing.T) {
	s := newScene(t)
	first := s.StartPlugin(rig.LikeSeaweedFS, "-stage")
	v := s.stageWith(rig.LikeSeaweedFS, 1)
	first.Kill()
	s.StartPlugin(rig.LikeSeaweedFS, "-stage")
	s.start(neverScan, s.noRepair()).AwaitConnections(1, "healthy")
	v.daemon.Kill()
	rig.Within(t, 30*time.Second, "the restage", s.held)
}

func TestADriverIsWaitedForOnlyIfItCannotBeAsked(t *testing.T) {
	s := newScene(t)
	asked, notAsked := s.StartVolume(true), s.StartVolume(true)
	repaired, waiting := asked.User(), notAsked.User()
	agent := s.start(neverScan, s.configFlag(fmt.Sprintf("driverSettings: {%s: {wait: 10m}, %s: {wait: 10m, remount: false}}", asked.Driver, notAsked.Driver)))
	agent.AwaitConnections(2, "healthy")
	asked.Kill()
	notAsked.Kill()
	s.awaitRepaired(repaired)
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverRepair")
	s.untouched(waiting.Pod)
}

// SeaweedFS forgets a volume's targets when that is unstaged.
func TestARemountLeavesTheDriverTimeForAPodThatOnlyItCanHeal(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(true)
	v.User(rig.Unowned)
	v.User(rig.Annotated("report"))
	agent := s.start(neverScan, s.configFlag("driverSettings: {"+v.Driver+": {wait: 10m}}"))
	agent.AwaitConnections(1, "healthy")
	v.Kill()
	agent.AwaitMetric(2, "fusewatch_pods_affected", "DriverRepair")
	if s.settle(); v.Calls() != "" {
		t.Errorf("the driver has had:\n%s", v.Calls())
	}
}

func TestARemountThatFailsLeavesTheDriverItsTime(t *testing.T) {
	s := newScene(t)
	v := s.StartVolume(false)
	user := v.User()
	s.start(neverScan, s.configFlag("driverSettings: {"+v.Driver+": {wait: 10m}}")).AwaitConnections(1, "healthy")
	rig.Write(t, s.Data+"/"+v.Name+"/.refuse-publish", "")
	v.Kill()
	s.warned(user.UID, "FuseRepairFailed")
	s.settle()
	s.untouched(user.Pod)
}

func TestASecretThatIsNotGrantedIsNoWarningIfTheDriverRepairs(t *testing.T) {
	s := newScene(t)
	v, secret := s.withSecret()
	user := v.User()
	s.proxy.Fail(func(r rig.Request) bool { return r.Names(secret) }, rig.Refusal(http.StatusForbidden))
	agent := s.start(neverScan, s.configFlag("driverSettings: {"+v.Driver+": {wait: 10m}}"))
	agent.AwaitConnections(1, "healthy")
	v.Kill()
	agent.AwaitMetric(1, "fusewatch_pods_affected", "DriverRepair")
	user.MendOnHost()
	s.awaitRepaired(user)
	s.wantEvents(user.Pod, 1)
}
