package rig

import (
	"encoding/json"
	"errors"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Samples are measured times.
type Samples []time.Duration

// Percentile returns the sample below which p percent of them lie.
func (s Samples) Percentile(p int) time.Duration {
	return slices.Sorted(slices.Values(s))[max(0, (len(s)*p+99)/100-1)]
}

// Comparison is the agent's times beside their floor.
type Comparison struct{ Agent, Floor Samples }

func (c Comparison) String() string {
	text, _ := json.Marshal(c)
	return string(text)
}

// Spin calls statfs on a path without pause. Once that has worked it calls
// begin, and it returns when the mount has failed.
func Spin(t T, path string, begin func()) {
	t.Helper()
	var stat unix.Statfs_t
	Check(t, unix.Statfs(path, &stat))
	begin()
	for {
		if err := unix.Statfs(path, &stat); errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED) {
			return
		}
	}
}

// Rest lets the work that setting a measurement up has caused die down.
func Rest() { time.Sleep(150 * time.Millisecond) }

// KillToVerdict times a trigger and a spinning caller in turn. The watcher is stopped while the caller spins.
func KillToVerdict(t T, trigger string, kills int) (c Comparison) {
	t.Helper()
	dir := KubeletDir(t)
	watcher := StartWatcher(t, "--kubelet-dir", dir, "--triggers", trigger, "--scan-interval=1h")
	defer watcher.Stop()
	for i := range 2 * kills {
		daemon := Serve(t, nil, dir+"/mount")
		watcher.AwaitState(daemon.Device, "healthy")
		Rest()
		var killed time.Time
		kill := func() { killed = time.Now(); daemon.Signal(syscall.SIGKILL) }
		if i%2 == 0 {
			kill()
			time.Sleep(30 * time.Millisecond) // polling would compete with the watcher
			death := watcher.AwaitState(daemon.Device, "dead")
			if c.Agent = append(c.Agent, death.Time.Sub(killed)); death.Trigger != trigger {
				t.Errorf("a death was found by %s", death.Trigger)
			}
		} else {
			watcher.Pause()
			Spin(t, daemon.Path, kill)
			c.Floor = append(c.Floor, time.Since(killed))
			watcher.Signal(syscall.SIGCONT)
		}
		daemon.Wait()
		Check(t, unix.Unmount(daemon.Path, 0))
		watcher.AwaitState(daemon.Device, "gone")
	}
	return c
}
