package rig

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

// Volume is one of a driver of its own, on a Node. The test has mounted it, and the driver's plugin can mount it again.
type Volume struct {
	Driver, Name string
	Staging      string // empty if it is not staged
	node         *Node
	daemons      []*Daemon
	Plugin       *Process
}

// StartVolume starts the driver, and stages the volume if it is to be staged. See test/fixture for the quirks.
func (n *Node) StartVolume(staged bool, quirks ...string) *Volume {
	n.T.Helper()
	v := &Volume{Driver: Unique("driver") + ".fixture.test", node: n}
	n.DeclareDriver(n.T, v.Driver, `"attachRequired":false`)
	v.Name = n.NewVolume(n.T, n.Namespace, v.Driver, map[string]string{"quirks": strings.Join(quirks, ",")})
	Check(n.T, os.MkdirAll(n.Data+"/"+v.Name+"/sub", 0o755))
	v.Plugin = n.StartPlugin(v.Driver, fmt.Sprint("-stage=", staged))
	if staged {
		v.Staging = n.StagingPath(v.Driver, v.Name)
		v.serve(v.Staging)
	}
	return v
}

func (v *Volume) serve(path string) {
	v.node.T.Helper()
	v.daemons = append(v.daemons, Serve(v.node.T, []string{"-source", v.node.Data + "/" + v.Name}, path))
}

// Kill kills the daemons that the test has started.
func (v *Volume) Kill() {
	for _, daemon := range v.daemons {
		daemon.Kill()
	}
	v.daemons = nil
}

// StopAt makes calls to the plugin stop at a point; see test/fixture.
func (v *Volume) StopAt(point string) (resume func()) {
	t, file := v.node.T, v.node.Data+"/"+v.Name+"."+point
	t.Helper()
	Write(t, file, "")
	return func() { Check(t, os.Remove(file)) }
}

// KillAndStopAt also waits until a call has come to that point.
func (v *Volume) KillAndStopAt(point string) (resume func()) {
	v.node.T.Helper()
	resume = v.StopAt(point)
	v.Kill()
	Eventually(v.node.T, "the call", func() bool { return Exists(v.node.Data + "/" + v.Name + ".stopped") })
	return resume
}

// Calls returns the calls that the plugin has had about the volume.
func (v *Volume) Calls() string {
	calls, _ := os.ReadFile(v.node.Data + "/" + v.Name + ".calls")
	return string(calls)
}

// User is a running pod that has a Volume at /data.
type User struct {
	*corev1.Pod
	Target    string
	Container *Process
	volume    *Volume
}

// Publish makes a User that has no container yet.
func (v *Volume) Publish(options ...PodOption) *User {
	n := v.node
	n.T.Helper()
	u := &User{Pod: n.Pod(append(options, With(Claim(v.Name), At("/data")))...), volume: v}
	if u.Target = n.VolumePath(u.Pod, v.Driver, v.Name); v.Staging == "" {
		v.serve(u.Target)
	} else {
		Bind(n.T, v.Staging, u.Target)
	}
	return u
}

// User starts one.
func (v *Volume) User(options ...PodOption) *User {
	v.node.T.Helper()
	u := v.Publish(options...)
	u.Container = v.node.StartContainer(u.Pod, u.Target, "/data")
	return u
}

// MendOnHost does what a driver does that repairs only the host's path.
func (u *User) MendOnHost() {
	t := u.volume.node.T
	t.Helper()
	Check(t, unix.Unmount(u.Target, unix.MNT_DETACH))
	u.volume.serve(u.Target)
}

// Works reports whether a daemon answers in the container.
func (u *User) Works() bool { return IsFUSE(fmt.Sprint("/proc/", u.Container.PID, "/root/data")) }
