//go:build rig

package kind

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func wantCovered(s *rig.Scene, paths ...string) {
	s.T.Helper()
	for _, path := range paths {
		if !s.Succeeds("grep ' " + path + " fuse' /proc/mounts") {
			s.T.Errorf("%s is bare", path)
		}
	}
}

// failingDriver is given one of the fixture's switches.
func failingDriver(driver, failure, says string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(driver)
		w := s.Deployment(1, rig.UsingClaim(volume), witnessed(s), rig.Flags("-linger-while", "/fixture/"+volume+"/"+failure))
		old := w.AwaitWorking(nil, volume)
		s.Touch(volume+"/"+failure, "yes")
		defer s.Touch(volume+"/"+failure, "")
		// A replacement would suffer from the driver's fault, whatever the agent does.
		s.Kubectl(t, "-n", s.Namespace, "create", "quota", "one", "--hard=pods=1")
		s.Kill(t, s.Node, volume)
		s.AwaitEvent(t, s.Namespace, old[0].UID, "FuseRepairFailed", says)
		rig.Eventually(t, "a dead mount on the target", func() bool { return s.Succeeds("grep ' " + hostPath(old[0], volume) + " fuse' /proc/mounts") })
		awaitNoSeal(s, volume)
		s.AwaitEvent(t, s.Namespace, old[0].UID, "FusePodDeleted")
		s.Touch(volume+"/"+failure, "")
		s.Kubectl(t, "-n", s.Namespace, "delete", "quota", "one")
		awaitHealed(w, old, volume)
	}
}

// killAndAwaitStoppedCall waits until the agent's call has come to a point at which the fixture was told to stop it.
func killAndAwaitStoppedCall(s *rig.Scene, volume string) {
	s.T.Helper()
	s.Kill(s.T, s.Node, volume)
	rig.Eventually(s.T, "the call", func() bool { return rig.Exists(s.Shared + "/" + volume + ".stopped") })
}

// killedAt is given a point at which the fixture stops a call.
func killedAt(point string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		volume := s.Volume(rig.Staged)
		pod := s.BarePod(rig.UsingClaim(volume), witnessed(s)).AwaitWorking(nil, volume)[0]
		s.Touch(volume+"."+point, "yes")
		defer s.Touch(volume+"."+point, "")
		killAndAwaitStoppedCall(s, volume)
		endAgent(s, syscall.SIGKILL, s.Exec(t, s.Node, "echo $(pgrep -f '^(/usr/local/bin/fusewatch run|fusewatch mount-helper)')"))
		s.Touch(volume+"."+point, "")
		awaitRepaired(s, pod, volume)
		wantCovered(s, hostPath(pod, volume), s.Staging(volume)+"/globalmount")
		awaitNoSeal(s, volume)
		wantNoWriteToDisk(s)
		clearAndWantNothingLeft(s, volume)
		restartAgent(s)
	}
}

func pausedInAnUnstage(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged)
	pod := s.BarePod(rig.UsingClaim(volume), witnessed(s)).AwaitWorking(nil, volume)[0]
	stop := volume + ".before-NodeUnstageVolume"
	s.Touch(stop, "yes")
	defer s.Touch(stop, "")
	killAndAwaitStoppedCall(s, volume)
	setDryRun(t, true)
	s.Touch(stop, "")
	awaitRepaired(s, pod, volume)
	awaitNoSeal(s, volume)
	wantNoWriteToDisk(s)
	clearAndWantNothingLeft(s, volume)
}

func leftDeadByUnstage(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Staged, "quirks", "unstage-leaves-dead")
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	holds := rig.WatchHolds(t, s.API, s.Node)
	s.Kill(t, s.Node, volume)
	awaitRepaired(s, pod, volume)
	if len(holds.All()) > 0 {
		t.Error("the node was tainted for a remount")
	}
	s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)
	clearAndWantNothingLeft(s, volume)
}

// The fixture's calls are stopped, so that each thing happens while a path is bare, however slow the machine is.
func podsComeAndGo(quirks string) func(*testing.T, *rig.Scene) {
	return func(t *testing.T, s *rig.Scene) {
		staged, direct := s.Volume(rig.Staged, "quirks", quirks), s.Volume(rig.Direct)
		start := func(volume string) *rig.Workload {
			return s.BarePod(rig.UsingClaim(volume), witnessed(s), rig.Grace(1))
		}
		staying, stopping, restarting := start(staged).AwaitWorking(nil, staged)[0], start(staged).AwaitWorking(nil, staged)[0], start(direct).AwaitWorking(nil, direct)[0]
		stops := []string{staged + ".before-NodeStageVolume", direct + ".before-NodePublishVolume"}
		for i, volume := range []string{staged, direct} {
			s.Touch(stops[i], "yes")
			defer s.Touch(stops[i], "")
			s.Touch(volume+"/.slow-start", "yes")
			killAndAwaitStoppedCall(s, volume)
		}
		late := start(staged)
		deletePod(s, stopping.Pod)
		restartContainer(s, restarting)
		rig.Eventually(t, "the late pod to start", func() bool { return len(late.History()) > 0 && triedToStart(late.History()[0]) })
		for _, stop := range stops {
			s.Touch(stop, "")
		}
		awaitRepaired(s, staying, staged)
		s.AwaitStillWorking(restarting, direct)
		awaitHealed(late, nil, staged)
		rig.Eventually(t, "the stopping pod to go", func() bool { return s.Pods.Get(stopping.UID).Gone })
		awaitNoSeal(s, staged)
		// Unpublishing a bind of the bare directory would take the staging mount along.
		deletePod(s, late.History()[0].Pod)
		rig.Eventually(t, "the late pod to go", func() bool { return late.History()[0].Gone })
		wantCovered(s, s.Staging(staged)+"/globalmount")
		wantNoWriteToDisk(s)
		clearAndWantNothingLeft(s, staged)
		clearAndWantNothingLeft(s, direct)
	}
}

func remountsBackOff(t *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct)
	pod := s.BarePod(rig.Using(rig.Claim(volume), corev1.VolumeMount{SubPath: "sub"})).AwaitWorking(nil, volume+"/sub")[0]
	wantSameMounts := recordMounts(s, pod)
	backsOff := func(e corev1.Event) bool { return e.Reason == "FuseBackingOff" }
	for deaths := 0; !slices.ContainsFunc(s.Events(t, s.Namespace, pod.UID), backsOff); deaths++ {
		if deaths == 12 {
			t.Fatal("the agent does not back off")
		}
		s.Kill(t, s.Node, volume)
		s.AwaitStillWorking(pod, volume+"/sub")
	}
	wantSameMounts()
	restartContainer(s, pod)
	s.AwaitStillWorking(pod, volume+"/sub")
	clearAndWantNothingLeft(s, volume)
}

const grantedSecret, secretValue = "granted", "hunter-2-of-3"

func createSecret(s *rig.Scene, name string) *corev1.SecretReference {
	s.T.Helper()
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: map[string]string{"key": secretValue, "id": "someone"}}
	rig.Create(s.T, s.API, rig.In(s.Namespace, "secrets"), secret)
	return &corev1.SecretReference{Namespace: s.Namespace, Name: name}
}

func sameRequests(t *testing.T, shared *rig.Scene) {
	s := &rig.Scene{Kind: shared.Kind, T: t, Namespace: shared.Namespace, Node: shared.Node, Pods: shared.Pods}
	s.StartAttacher(t)
	secret := createSecret(s, grantedSecret)
	volume := s.NewVolume(t, s.Namespace, rig.Informed, map[string]string{"colour": "blue"}, func(spec *corev1.PersistentVolumeSpec) {
		spec.CSI.NodeStageSecretRef, spec.CSI.NodePublishSecretRef, spec.CSI.FSType = secret, secret, "fixturefs"
		spec.MountOptions, spec.AccessModes = []string{"noatime", "cache=none"}, []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadOnlyMany}
	})
	inGroup := func(p *corev1.Pod) { p.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(2000))} }
	writer := s.BarePod(rig.UsingClaim(volume), inGroup).AwaitWorking(nil, volume)[0]
	readOnly := rig.Claim(volume)
	readOnly.PersistentVolumeClaim.ReadOnly = true
	inline := corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: rig.Informed, ReadOnly: new(true), FSType: new("other"), VolumeAttributes: map[string]string{"name": volume},
		NodePublishSecretRef: &corev1.LocalObjectReference{Name: grantedSecret},
	}}
	reader := s.BarePod(rig.With(readOnly, rig.At("/claim")), rig.With(inline, rig.At("/inline"))).AwaitWorking(nil)[0]
	inlineHandle := fmt.Sprintf("csi-%x", sha256.Sum256([]byte(reader.UID+"v1")))
	calls := func() []string {
		return slices.Concat(callsFor(s, volume, "NodeStageVolume"), callsFor(s, volume, "NodePublishVolume"), callsFor(s, inlineHandle, "NodePublishVolume"))
	}
	kubelets := calls()
	contains(t, strings.Join(kubelets, ""), secretValue, "blue", "cache=none", `"2000"`, "attachment", "pod.name", "readonly:true", "fixturefs", "SINGLE_NODE_MULTI_WRITER")

	s.Kill(t, s.Node, volume)
	awaitRepaired(s, writer, volume)
	s.AwaitEvent(t, s.Namespace, reader.UID, "FuseRepairedInPlace")
	all := calls()
	if distinct := slices.Compact(slices.Sorted(slices.Values(all))); len(all) != 2*len(kubelets) || len(distinct) != len(kubelets) {
		t.Errorf("kubelet's requests were\n%s\nand with the agent's they are\n%s", strings.Join(kubelets, ""), strings.Join(all, ""))
	}
}

func secretStaysSecret(t *testing.T, s *rig.Scene, secretsNamespace string) {
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil, func(spec *corev1.PersistentVolumeSpec) {
		spec.CSI.NodePublishSecretRef = &corev1.SecretReference{Namespace: secretsNamespace, Name: grantedSecret}
	})
	s.Touch(volume+"/file", "text")
	pod := s.BarePod(rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
	s.Touch(volume+".before-NodePublishVolume", "yes")
	s.Touch(volume+"/.refuse-publish", "yes")
	killAndAwaitStoppedCall(s, volume)
	processes := s.Exec(t, s.Node, "for pid in $(pgrep -f fusewatch); do cat /proc/$pid/{cmdline,environ} 2>/dev/null || true; done")
	contains(t, processes, "mount-helper")
	s.Touch(volume+".before-NodePublishVolume", "")
	s.AwaitEvent(t, s.Namespace, pod.UID, "FusePodSpared", "FailedPrecondition", "may quote a Secret")
	for where, text := range map[string]string{
		"a command line": processes, "an Event": fmt.Sprint(s.Events(t, s.Namespace, pod.UID)), "the log": strings.Join(agentLog(s, ""), ""), "the metrics": s.Metrics(t, s.Node),
	} {
		if strings.Contains(text, secretValue) {
			t.Errorf("%s has the Secret", where)
		}
	}
	// A pod that cannot be replaced gets another attempt.
	s.Touch(volume+"/.refuse-publish", "")
	awaitRepaired(s, pod, volume)
}

// wantNoRemount kills a bare pod's daemon.
func wantNoRemount(s *rig.Scene, volume string, pod *rig.Workload, because ...string) {
	s.T.Helper()
	uid := pod.AwaitWorking(nil, volume)[0].UID
	s.Kill(s.T, s.Node, volume)
	s.AwaitEvent(s.T, s.Namespace, uid, "FusePodSpared", because...)
	wantOnlyKubeletsCall(s, volume)
}

func secretNotGranted(t *testing.T, s *rig.Scene) {
	secret := createSecret(s, "other")
	volume := s.NewVolume(t, s.Namespace, rig.Direct, nil, func(spec *corev1.PersistentVolumeSpec) { spec.CSI.NodePublishSecretRef = secret })
	wantNoRemount(s, volume, s.BarePod(rig.UsingClaim(volume)), "kubectl -n "+s.Namespace+" create role fusewatch:other ")
}

func driverWantsTokens(_ *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Tokens)
	wantNoRemount(s, volume, s.BarePod(rig.UsingClaim(volume)), "service account tokens", "remount: false")
}

func sidecarDaemon(_ *testing.T, s *rig.Scene) {
	volume := s.Volume(rig.Direct, "daemon", "sidecar")
	wantNoRemount(s, volume, s.BarePod(rig.UsingClaim(volume), untilTold(volume), servedBySidecar(volume)), "sidecar", "only a new pod")
}
