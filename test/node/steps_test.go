//go:build rig

package node

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

func TestEachNextStepCanBePastedAndWorks(t *testing.T) {
	t.Parallel()
	scenarios := map[string]func(*operator){
		"a Secret is granted before any pod is deleted": grantSecret,
		"repair is switched on before that":             switchRepairOn,
		"local data is saved first":                     saveLocalData,
		"a bare pod's manifest is saved":                saveManifest,
		"an annotation is changed":                      changeAnnotations,
		"what is on the node's disk is saved":           savePlainDirectory,
		"exclusions and a dry run are lifted":           liftExclusions,
		"restaging is allowed":                          allowRestaging,
		"an owner's kind and a host's path are listed":  listOwnerAndPath,
		"a budget is found, and then ignored":           ignoreBudget,
		"a daemon is unblocked":                         unblockDaemon,
		"a driver's pod is found and replaced":          replaceDriversPod,
		"a stuck pod is freed":                          freeStuckPod,
		"a slow pod is hurried":                         hurrySlowPod,
		"a shared dead mount is removed":                unmountOrigin,
		"the history explains a back-off":               readHistory,
	}
	var pasted rig.Log[string]
	var ran atomic.Int32
	t.Cleanup(func() {
		if int(ran.Load()) == len(scenarios) && !t.Failed() {
			wantEachCommandPasted(t, pasted.All())
		}
	})
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			scenario(&operator{member: &member{scene: newScene(t)}, pasted: &pasted})
			ran.Add(1)
		})
	}
}

func grantSecret(o *operator) {
	v, _ := o.withSecret()
	user := o.withFile(v.User(scratch))
	o.install("")
	v.Kill()
	o.takeFirst(user.Pod, "LocalData")
	o.awaitRepaired(user)
}

func switchRepairOn(o *operator) {
	v := o.StartVolume(false)
	user := v.User(rig.Unowned)
	o.install("repair: never")
	v.Kill()
	o.takeFirst(user.Pod, "NoOwner")
	o.awaitRepaired(user)
}

// unrepairable keeps the fixture's usual driver from being asked for a remount.
const unrepairable = "driverSettings: {" + rig.Direct + ": {remount: false}}"

func saveLocalData(o *operator) {
	pod := o.Pod(scratch)
	rig.Write(o.t, o.Dir+rig.EmptyDirPath(pod)+"/precious", "")
	daemon := o.Serve(pod)
	o.install(unrepairable)
	daemon.Kill()
	step := o.steps(pod, "LocalData")[0]
	o.paste(step)
	o.AwaitDeleted(pod)
	rig.Check(o.t, os.RemoveAll(o.Dir+rig.EmptyDirPath(pod)))
	api.Paste(o.t, o.folder, "! "+step.OnNode) // a second paste must leave the archive alone
	o.wantPacked(pod, "precious")
}

func saveManifest(o *operator) {
	pod := o.Pod(rig.Unowned, scratch)
	rig.Write(o.t, o.Dir+rig.EmptyDirPath(pod)+"/precious", "")
	daemon := o.Serve(pod)
	o.install(unrepairable)
	daemon.Kill()
	o.takeFirst(pod, "NoOwner")
	o.AwaitDeleted(pod)
	o.finish(pod, daemon.Path)
	o.wantPacked(pod, "precious")
	api.Paste(o.t, o.folder, "kubectl create -f "+pod.Name+"-*.yaml")
	if again := rig.Get[corev1.Pod](o.t, api, rig.PathOf(pod)); again.Annotations["fusewatch.io/action"] != "" {
		o.t.Error("the new pod would be deleted at its first fault")
	}
}

func changeAnnotations(o *operator) {
	v := o.StartVolume(false)
	reported, protected := v.User(rig.Annotated("report")), o.Pod(rig.Annotated("repair"))
	daemon := o.Serve(protected)
	o.install(unrepairable)
	v.Kill()
	o.takeFirst(reported.Pod, "Annotated")
	o.awaitRepaired(reported)
	daemon.Kill()
	o.takeFirst(protected, "RepairOnly")
	o.AwaitDeleted(protected)
}

func savePlainDirectory(o *operator) {
	pod := o.Pod()
	daemon := o.Serve(pod)
	o.install("clearDeadMounts: false")
	o.agent.AwaitConnections(1, "healthy")
	rig.Check(o.t, unix.Unmount(daemon.Path, 0))
	rig.Write(o.t, daemon.Path+"/precious", "")
	o.StartContainer(pod, daemon.Path, "/data")
	o.takeFirst(pod, "PlainDirectory")
	o.AwaitDeleted(pod)
	o.wantPacked(pod, "precious")
}

func liftExclusions(o *operator) {
	pod := o.Pod()
	daemon := o.Serve(pod)
	o.install("dryRun: true, drivers: {exclude: [" + rig.Direct + "]}, namespaces: {include: [other]}, podSelector: tier=web")
	daemon.Kill()
	for lifted := map[string]bool{}; len(lifted) < 4; {
		var reason string
		rig.Eventually(o.t, "the next reason", func() bool {
			reason = o.status().Pod(pod.Name).Reason
			return reason != "" && reason != "LookingUp" && !lifted[reason]
		})
		o.take(pod, reason, "helm")
		lifted[reason] = true
	}
	o.AwaitDeleted(pod)
}

func allowRestaging(o *operator) {
	v := o.stage(0)
	pod := v.user(rig.Grace(300))
	o.install("restage: false, driverSettings: {" + rig.Staged + ": {remount: false}}")
	v.daemon.Kill()
	o.takeFirst(pod, "RestagingOff")
	o.takeFirst(pod, "LongGrace")
	v.awaitHold()
}

func listOwnerAndPath(o *operator) {
	daemon := rig.Serve(o.t, nil, rig.TempDir(o.t))
	pod := o.hostUser(daemon.Path, rig.OwnedBy("example.com/v1", "Widget", "w"))
	o.install("repair: never")
	o.agent.AwaitConnections(1, "healthy")
	daemon.Kill()
	o.restart(daemon)
	for _, reason := range []string{"OwnerKind", "HostPathNotListed"} {
		o.take(pod, reason, "--set-json")
	}
	o.AwaitDeleted(pod)
}

func ignoreBudget(o *operator) {
	o.budget()
	pod := o.Pod()
	daemon := o.Serve(pod)
	o.install("method: evict, " + unrepairable)
	daemon.Kill()
	contains(o.t, o.takeFirst(pod, "EvictionRefused"), "all ")
	o.take(pod, "EvictionRefused", "helm")
	o.AwaitDeleted(pod)
}

func unblockDaemon(o *operator) {
	first, firstDaemon := o.blockedDaemon()
	second, secondDaemon := o.blockedDaemon()
	o.install("clearDeadMounts: false")
	for pod, daemon := range map[*corev1.Pod]*rig.Daemon{first: firstDaemon, second: secondDaemon} {
		daemon.Kill()
		o.MarkContainer(pod, rig.Waiting)
	}
	o.take(first, "ClearingOff", "umount")
	o.wantMount(firstDaemon.Path, "")
	o.takeFirst(second, "ClearingOff")
	o.AwaitEvent(o.t, o.Namespace, second.UID, "FuseMountCleared")
}

func replaceDriversPod(o *operator) {
	m := o.startOwnMount(rig.Annotated("report"))
	down := o.StartVolume(true)
	waiting := down.User()
	o.install(unrepairable)
	o.agent.AwaitConnections(2, "healthy")
	down.Plugin.Kill()
	down.Kill()
	m.daemon.Kill()
	o.takeFirst(m.users[0], "DriverMountDead")
	m.container.Kill()
	o.AwaitDeleted(m.pod)
	contains(o.t, o.takeFirst(waiting.Pod, "DriverDown"), m.pod.Name)
	o.Remove(m.pod)
	o.AwaitDeleted(m.users...)
}

func freeStuckPod(o *operator) {
	pod := o.Pod(rig.Grace(1))
	daemon := o.Serve(pod)
	o.install("clearDeadMounts: false")
	o.agent.AwaitConnections(1, "healthy")
	daemon.Fault("hang")
	o.overdue(pod)
	o.MarkStopped(pod)
	o.agent.AwaitConnections(1, "hung")
	o.take(pod, "StuckTerminating", "kill -KILL")
	o.agent.AwaitConnections(1, "dead")
	o.takeFirst(pod, "StuckTerminating")
	o.wantMount(daemon.Path, "")
	rig.Eventually(o.t, "the empty target to be seen", func() bool { return strings.Contains(o.status().Pod(pod.Name).NextStep, "tmpfs") })
	o.takeFirst(pod, "StuckTerminating")
	o.wantMount(daemon.Path, "tmpfs")
	if os.WriteFile(daemon.Path+"/file", nil, 0o644) == nil {
		o.t.Error("the stand-in can be written to")
	}
	contains(o.t, o.take(pod, "StuckTerminating", "describe"), "FusePodStuck")
}

func hurrySlowPod(o *operator) {
	v := o.stage(1)
	slow := v.user(rig.Grace(3600))
	o.StartContainer(slow, v.target(slow), "/data")
	o.Do(o.t, http.MethodDelete, rig.PathOf(slow), nil)
	o.install("driverSettings: {" + rig.Staged + ": {remount: false}}")
	v.daemon.Kill()
	o.takeFirst(v.pods[0], "UserInTheWay")
	v.awaitHold()
}

func unmountOrigin(o *operator) {
	o.StartPlugin(rig.Direct)
	shared := rig.Serve(o.t, nil, o.Dir+"/plugins/"+rig.Direct+"/shared")
	start := func() (*corev1.Pod, string) {
		pod := o.Pod(rig.OwnedBy("apps/v1", "ReplicaSet", "web"))
		target := o.VolumePath(pod, rig.Direct, "data")
		rig.Bind(o.t, shared.Path, target)
		return pod, target
	}
	pod, target := start()
	o.install(unrepairable)
	shared.Kill()
	for range 2 {
		o.AwaitDeleted(pod)
		o.finish(pod, target)
		pod, target = start()
	}
	steps := o.steps(pod, "NotHelping")
	if slices.ContainsFunc(steps, func(step rig.Step) bool { return strings.Contains(step.OnNode, shared.Path) }) {
		o.t.Error("a command alone would leave the bare directory to the next pod")
	}
	unmount := regexp.MustCompile(`kubectl cordon \S+; run on the node: (umount -l \S+) ;`).FindStringSubmatch(fmt.Sprint(steps))
	if unmount == nil {
		o.t.Fatal("no step cordons the node and then unmounts")
	}
	o.paste(rig.Step{OnNode: unmount[1]})
	o.AwaitDeleted(pod)
}

func readHistory(o *operator) {
	o.install(unrepairable)
	var pod *corev1.Pod
	for round := range 4 {
		pod = o.Pod(rig.OwnedBy("apps/v1", "ReplicaSet", "web"))
		daemon := o.serveData(pod)
		if daemon.Kill(); round < 3 {
			o.AwaitDeleted(pod)
			o.finish(pod, daemon.Path)
		}
	}
	contains(o.t, o.takeFirst(pod, "BackingOff"), "3: replaced", "1: still broken (BackingOff)")
}
