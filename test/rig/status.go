package rig

import (
	"errors"
	"os/exec"
	"slices"
	"time"
)

// Status is what "fusewatch status -o json" prints.
type Status struct {
	Pods                []StatusPod
	TaintedNodes        []struct{ Name string }
	SilentNodes         []struct{ Name, Reason string }
	StrandedDirectories []struct{ Node, Path, Fetch string }
	Workloads           []Outlook
	Drivers             []struct {
		Name                    string
		Pods, Incidents, Healed int
		TriedByMakers           bool
	}
	Incidents []Incident
	Answered  int
	ExitCode  int `json:"-"`
}

// StatusPod is one of its rows.
type StatusPod struct {
	Namespace, Name, Node, Claim, Reason, Explanation, NextStep, Cause, Daemon string
	NextSteps                                                                  []Step
	NeedsPerson                                                                bool
	Blocks                                                                     []string
}

// Step is a next step.
type Step struct{ Do, Node, OnNode, Command string }

// Outlook is a row of --what-if.
type Outlook struct {
	Kind, Name, Remedy, Loses, IfRepairFails, Reason, Explanation string
	AlreadyBroken, NeedsAttention                                 bool
	NextSteps                                                     []Step
	Pods                                                          []struct{ Name, Daemon string }
}

// Incident is a row of --history.
type Incident struct {
	Began                            time.Time
	Node, Driver, Volume, Cause, Why string
	Seconds                          float64
	Open, Healed                     bool
	Pods                             []struct{ Namespace, Name, Remedy, Lost, Outcome, Reason string }
}

// Pod returns the row of a pod, which is zero if there is none.
func (s *Status) Pod(name string) StatusPod {
	if i := slices.IndexFunc(s.Pods, func(p StatusPod) bool { return p.Name == name }); i >= 0 {
		return s.Pods[i]
	}
	return StatusPod{}
}

// Outlook returns the first row of --what-if that has a pod, which is zero if there is none.
func (s *Status) Outlook(name string) Outlook {
	for _, w := range s.Workloads {
		for _, pod := range w.Pods {
			if pod.Name == name {
				return w
			}
		}
	}
	return Outlook{}
}

// StatusText runs "fusewatch status" as an operator would, and returns its output, its errors and its exit code.
func StatusText(t T, kubeconfig string, flags ...string) (stdout, stderr string, exitCode int) {
	t.Helper()
	return runToExit(t, append([]string{"fusewatch", "status", "--kubeconfig", kubeconfig}, flags...)...)
}

func runToExit(t T, args ...string) (stdout, stderr string, exitCode int) {
	t.Helper()
	stdout, stderr, err := Try("", args...)
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		return stdout, stderr, exit.ExitCode()
	}
	Check(t, err)
	return stdout, stderr, 0
}

// Status is StatusText for the administrator, in JSON.
func (a *API) Status(t T, flags ...string) *Status {
	t.Helper()
	stdout, stderr, exitCode := StatusText(t, a.Kubeconfig, append(flags, "-o", "json")...)
	if stdout == "" {
		t.Fatalf("status exited with %d: %s", exitCode, stderr)
	}
	status := Decode[Status](t, []byte(stdout))
	status.ExitCode = exitCode
	return status
}

// Drill is what "fusewatch drill -o json" prints.
type Drill struct {
	Passed              bool
	Driver, Node, Error string
	Rounds              []struct {
		Kind, Remedy, Problem string
		Healed                bool
		Seconds               float64
		NextSteps             []Step
	}
	Advice   []Step
	Left     []string
	Progress string `json:"-"`
	ExitCode int    `json:"-"`
}

// Drill runs one as the administrator.
func (a *API) Drill(t T, flags ...string) *Drill {
	t.Helper()
	stdout, stderr, exitCode := runToExit(t, append([]string{"fusewatch", "drill", "--kubeconfig", a.Kubeconfig, "-o", "json"}, flags...)...)
	if t.Logf("the drill exits with %d:\n%s", exitCode, stderr); stdout == "" {
		t.Fatalf("the drill has printed no result")
	}
	drill := Decode[Drill](t, []byte(stdout))
	drill.Progress, drill.ExitCode = stderr, exitCode
	return drill
}

// Paste runs a suggested command in an operator's shell, and returns its output. The folder may be a new one: it gets the checkout's chart.
func (a *API) Paste(t T, folder, command string) string {
	t.Helper()
	stdout, stderr, exitCode := runToExit(t, "env", "HOME="+folder, "KUBECONFIG="+a.Kubeconfig, "bash", "-c", `cd && ln -sfn "$0" deploy && `+command, Source("deploy"))
	if command == "" || exitCode != 0 {
		t.Fatalf("%q exited with %d: %s%s", command, exitCode, stdout, stderr)
	}
	return stdout
}
