package rig

import (
	"errors"
	"os/exec"
	"slices"
)

// Status is what "fusewatch status -o json" prints.
type Status struct {
	Pods                []StatusPod
	TaintedNodes        []struct{ Name string }
	SilentNodes         []struct{ Name, Reason string }
	StrandedDirectories []struct{ Node, Path, Fetch string }
	Answered            int
	ExitCode            int `json:"-"`
}

// StatusPod is one of its rows.
type StatusPod struct {
	Namespace, Name, Node, Claim, Reason, Explanation, NextStep string
	NeedsPerson                                                 bool
	Blocks                                                      []string
}

// Pod returns the row of a pod, which is zero if there is none.
func (s *Status) Pod(name string) StatusPod {
	if i := slices.IndexFunc(s.Pods, func(p StatusPod) bool { return p.Name == name }); i >= 0 {
		return s.Pods[i]
	}
	return StatusPod{}
}

// StatusText runs "fusewatch status" as an operator would, and returns its output, its errors and its exit code.
func StatusText(t T, kubeconfig string, flags ...string) (stdout, stderr string, exitCode int) {
	t.Helper()
	stdout, stderr, err := Try("", append([]string{"fusewatch", "status", "--kubeconfig", kubeconfig}, flags...)...)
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
