package rig

import (
	"strings"
	"sync"
	"syscall"
)

// Processes returns the IDs, on the scene's node, of the processes whose command lines begin with a pattern.
func (s *Scene) Processes(pattern string) string {
	s.T.Helper()
	return strings.Join(strings.Fields(s.Exec(s.T, s.Node, "pgrep -f '^[^ ]*"+pattern+"' || true")), " ")
}

// untilCalled returns a function that undoes an outage once. The test's end calls it too.
func (s *Scene) untilCalled(undo func()) func() {
	once := sync.OnceFunc(undo)
	s.T.Cleanup(once)
	return once
}

// SilenceAPI drops what the node's pods send to the API server. kubelet and the other node still reach it.
func (s *Scene) SilenceAPI() (restore func()) {
	s.T.Helper()
	const rule = " PREROUTING --destination 10.96.0.1 --jump DROP"
	s.Exec(s.T, s.Node, "iptables --wait --table raw --insert"+rule)
	return s.untilCalled(func() { s.Exec(s.T, s.Node, "iptables --wait --table raw --delete"+rule) })
}

// StopRuntime freezes the node's container runtime. Running containers go on, and none starts or stops.
func (s *Scene) StopRuntime() (resume func()) {
	s.T.Helper()
	runtime := s.Exec(s.T, s.Node, "pgrep -x containerd")
	s.Signal(s.T, s.Node, syscall.SIGSTOP, runtime)
	return s.untilCalled(func() { s.Signal(s.T, s.Node, syscall.SIGCONT, runtime) })
}

// Reboot cuts the node's power and boots it again. kubelet does not run until the result is called.
func (s *Scene) Reboot() (startKubelet func()) {
	s.T.Helper()
	s.Exec(s.T, s.Node, "systemctl disable kubelet")
	Run(s.T, "docker", "restart", "-t", "0", s.Node)
	Eventually(s.T, "the node to boot", func() bool {
		_, _, err := Try("", "docker", "exec", s.Node, "systemctl", "is-active", "containerd")
		return err == nil
	})
	return s.untilCalled(func() { s.Exec(s.T, s.Node, "systemctl enable --now kubelet") })
}

// CrashPlugins kills the drivers' plugins, and so their daemons, and keeps them down. Their registrars go on listening.
func (s *Scene) CrashPlugins(drivers ...string) (restore func()) {
	s.T.Helper()
	var switches, plugins string
	for _, driver := range drivers {
		switches += " /var/lib/kubelet/plugins/" + driver + "/down"
		plugins += " " + s.Processes("fixture csi -name "+driver+" ")
	}
	s.Exec(s.T, s.Node, "touch"+switches)
	restore = s.untilCalled(func() { s.Exec(s.T, s.Node, "rm"+switches) })
	s.Signal(s.T, s.Node, syscall.SIGKILL, plugins)
	return restore
}
