package fault

import "fmt"

// Daemon is the process that serves a connection.
type Daemon struct {
	Name    string // chosen by the process
	PID     string // on the node
	Pod     PodUID // empty if it runs on the host
	Cgroups string // as /proc has them
}

func (d *Daemon) String() string { return fmt.Sprintf("%q (PID %s on the node)", d.Name, d.PID) }

// Users are those who have one connection.
type Users struct {
	Pods    []PodUID
	Volumes []Volume
}
