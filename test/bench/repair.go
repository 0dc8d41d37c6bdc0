package main

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/test/rig"
)

const besideTheScript = "the same CSI calls and swaps, scripted at the kill"

// witness is a file that each repaired volume has.
const witness = "witness"

// timeToReads returns how long after begin was called the last container could read its volume again.
// A reader tries only when its container's mounts have changed, so waiting takes no processor from the repair.
func timeToReads(t rig.T, begin func(), containers ...container) time.Duration {
	var readers sync.WaitGroup
	read := make([]time.Time, len(containers))
	for i, c := range containers {
		table, err := unix.Open(c.proc+"/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		rig.Check(t, err)
		readers.Go(func() {
			defer unix.Close(table)
			for deadline := time.Now().Add(rig.Patience); time.Now().Before(deadline); {
				if changed, _ := unix.Poll([]unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}}, 1000); changed <= 0 {
					continue
				}
				if text, _ := os.ReadFile(c.proc + "/root" + c.path + "/" + witness); string(text) == witness {
					read[i] = time.Now()
					return
				}
			}
		})
	}
	rig.Rest()
	began := time.Now()
	begin()
	if readers.Wait(); slices.Contains(read, time.Time{}) {
		t.Fatalf("a container was not repaired")
	}
	return slices.MaxFunc(read, time.Time.Compare).Sub(began)
}

func containerOf(u *rig.User) container {
	return container{proc: fmt.Sprint("/proc/", u.Container.PID), target: u.Target, path: "/data"}
}

// newRepairBed has an agent that repairs, and one volume.
func newRepairBed(t rig.T, api *rig.API, staged bool, settings string) (*bed, *rig.Volume) {
	b := &bed{Node: rig.NewNode(t, api)}
	v := b.StartVolume(staged)
	rig.Write(t, b.Data+"/"+v.Name+"/"+witness, witness)
	rig.Write(t, b.Dir+"/config.yaml", fmt.Sprintf("{version: 1, repair: first, driverSettings: {%s: {%s}}}", v.Driver, settings))
	b.agent = b.StartAgent(api.Kubeconfig, "--config", b.Dir+"/config.yaml")
	return b, v
}

// reattach times a repair whose first half is a driver's or a supervisor's.
func reattach(t rig.T) {
	const rounds = 31
	api := rig.StartAPIServer(t)
	var c rig.Comparison
	for round := range 2 * rounds {
		rig.Scope(t, func(t rig.T) {
			b, v := newRepairBed(t, api, false, "remount: false")
			user := v.User(rig.Unowned)
			b.agent.AwaitConnections(1, "healthy")
			v.Kill()
			b.AwaitEvent(t, b.Namespace, user.UID, "FusePodSpared")
			// The new daemon is up already, so that its start is in neither time.
			spare := rig.Serve(t, []string{"-source", b.Data + "/" + v.Name}, b.Dir+"/plugins/spare")
			rig.Check(t, unix.Unmount(user.Target, unix.MNT_DETACH))
			mend := func() { rig.Check(t, unix.Mount(spare.Path, user.Target, "", unix.MS_BIND, "")) }
			if round%2 == 0 {
				c.Agent = append(c.Agent, timeToReads(t, mend, containerOf(user)))
				return
			}
			b.agent.Kill()
			script := repairScript{t: t, host: "/proc/self"}
			c.Floor = append(c.Floor, timeToReads(t, func() { mend(); script.swap(containerOf(user)) }, containerOf(user)))
		})
	}
	row("The host's path is live again, to a read in the container", "the swap alone", c, "p50 within 10 ms", lag(c) <= 10*time.Millisecond)
}

// crowd times the repair of one staged volume with a container in each of many pods.
func crowd(t rig.T) {
	api := rig.StartAPIServer(t)
	few, many := repairCrowd(t, api, 25), repairCrowd(t, api, 100)
	row("25 containers on one staged volume, to the last read", besideTheScript, few, "at least a quarter of the next row's time", 4*few.Agent.Percentile(50) >= many.Agent.Percentile(50))
	row("100 containers on one staged volume, to the last read", besideTheScript, many, "p50 within 1.25x", ratio(many, 50) <= 1.25)
}

func repairCrowd(t rig.T, api *rig.API, count int) (c rig.Comparison) {
	const rounds = 9
	for round := range 2 * rounds {
		rig.Scope(t, func(t rig.T) {
			b, v := newRepairBed(t, api, true, "")
			containers := make([]container, count)
			rig.InParallel(count, 4, func(i int) { containers[i] = containerOf(v.User()) })
			b.agent.AwaitConnections(1, "healthy")
			time.Sleep(2 * time.Second)
			if round%2 == 0 {
				c.Agent = append(c.Agent, timeToReads(t, v.Kill, containers...))
				b.agent.AwaitMetric(float64(count), "fusewatch_incident_duration_seconds_count", "repaired_in_place")
				return
			}
			b.agent.Kill()
			script := repairScript{t, "/proc/self", rig.ConnectPlugin(t, b.Dir, v.Driver), v.Name, v.Staging}
			c.Floor = append(c.Floor, timeToReads(t, func() { v.Kill(); script.repair(containers...) }, containers...))
		})
	}
	return c
}

// repairInKind times one container's repair, with kubelet, containerd and the chart.
func repairInKind(t rig.T) {
	const rounds = 15
	kind := rig.StartKind(t, 1)
	kind.Install(t, "config.repair=first")
	agent := rig.FindProcess(t, "/usr/local/bin/fusewatch run")
	// The agent's root is a window on the node's processes and on kubelet's directory.
	node := fmt.Sprintf("/proc/%d/root", agent)
	for _, driver := range []string{rig.Direct, rig.Staged} {
		var c rig.Comparison
		for round := range 2 * rounds {
			rig.Scope(t, func(t rig.T) {
				s := kind.NewScene(t, kind.Nodes[0])
				volume := s.Volume(driver)
				pod := s.Deployment(1, rig.UsingClaim(volume)).AwaitWorking(nil, volume)[0]
				rig.Write(t, kind.Shared+"/"+volume+"/"+witness, witness)
				app := container{
					proc:   fmt.Sprint("/proc/", rig.FindProcess(t, "/usr/local/bin/fixture app")),
					target: fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~csi/%s/mount", pod.UID, volume), path: "/data0",
				}
				daemon := rig.FindProcess(t, "fixture fs -source /fixture/"+volume+" ")
				kill := func() { rig.Check(t, syscall.Kill(daemon, syscall.SIGKILL)) }
				time.Sleep(time.Second)
				if round%2 == 0 {
					c.Agent = append(c.Agent, timeToReads(t, kill, app))
					s.AwaitEvent(t, s.Namespace, pod.UID, "FuseRepairedInPlace")
					return
				}
				rig.Check(t, syscall.Kill(agent, syscall.SIGSTOP))
				defer func() { rig.Check(t, syscall.Kill(agent, syscall.SIGCONT)) }()
				script := repairScript{t: t, host: node + "/proc/1", plugin: rig.ConnectPlugin(t, node+"/var/lib/kubelet", driver), handle: volume}
				if driver == rig.Staged {
					script.staging = s.Staging(volume) + "/globalmount"
				}
				c.Floor = append(c.Floor, timeToReads(t, func() { kill(); script.repair(app) }, app))
			})
		}
		met := ratio(c, 50) <= 1.25 || lag(c) <= 30*time.Millisecond
		row("kind: kill to a read in the same container, "+volumeKinds[driver], besideTheScript, c, "p50 within 1.25x or 30 ms", met)
	}
}
