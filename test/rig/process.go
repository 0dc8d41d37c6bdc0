package rig

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Process is a program that the test owns, with its output.
type Process struct {
	PID    int
	Lines  Log[string]
	t      T
	cmd    *exec.Cmd
	exited chan struct{}
}

// Start starts a program, which is killed at the test's end.
func Start(t T, args ...string) *Process {
	t.Helper()
	return StartCmd(t, exec.Command(args[0], args[1:]...))
}

// StartCmd is Start for a prepared command.
func StartCmd(t T, cmd *exec.Cmd) *Process {
	t.Helper()
	out, in, err := os.Pipe()
	Check(t, err)
	defer in.Close()
	if cmd.Stderr = in; cmd.Stdout == nil {
		cmd.Stdout = in
	}
	Check(t, cmd.Start())
	p := &Process{PID: cmd.Process.Pid, t: t, cmd: cmd, exited: make(chan struct{})}
	read := make(chan struct{})
	go func() {
		defer close(read)
		defer out.Close()
		lines := bufio.NewScanner(out)
		for lines.Buffer(nil, 1<<20); lines.Scan(); {
			p.Lines.Add(lines.Text())
		}
	}()
	go func() {
		defer close(p.exited)
		_ = cmd.Wait()
		select {
		case <-read:
		case <-time.After(time.Second): // a child of its still has the pipe
		}
	}()
	t.Cleanup(func() { p.Signal(syscall.SIGKILL) })
	return p
}

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Pause stops the process, and waits until each of its threads has stopped.
func (p *Process) Pause() {
	p.t.Helper()
	p.Signal(syscall.SIGSTOP)
	Eventually(p.t, "the process to stop", func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", p.PID))
		return !slices.ContainsFunc(threads, func(path string) bool {
			stat, err := os.ReadFile(path)
			return err == nil && !strings.Contains(string(stat), ") T ")
		})
	})
}

// Exited reports whether the process has.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait returns the exit status.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(10 * time.Minute):
		p.t.Fatalf("%q did not exit", p.cmd.Args)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Kill ends the process and waits for that.
func (p *Process) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	p.Wait()
}

// Output returns all that the process has printed.
func (p *Process) Output() string { return strings.Join(p.Lines.All(), "\n") }

// Await waits for a line that contains text.
func (p *Process) Await(text string) {
	p.t.Helper()
	Eventually(p.t, fmt.Sprintf("%q from %q", text, p.cmd.Args), func() bool {
		p.t.Helper()
		exited, found := p.Exited(), strings.Contains(p.Output(), text)
		if exited && !found {
			p.t.Fatalf("%q exited without printing %q:\n%s", p.cmd.Args, text, p.Output())
		}
		return found
	})
}

// SaveOnFailure keeps the output in the cache's logs folder if the test fails.
func (p *Process) SaveOnFailure(name string) {
	p.t.Cleanup(func() {
		if lines := p.Lines.All(); p.t.Failed() {
			path := LogPath(p.t, Unique(name)+".log")
			Write(p.t, path, p.Output()+"\n")
			p.t.Logf("%s ends:\n%s", path, strings.Join(lines[max(0, len(lines)-15):], "\n"))
		}
	})
}

// LogPath returns where a failed test keeps a file.
func LogPath(t T, name string) string { return Cache("logs", t.Name(), name) }

// FindProcess returns the ID of the one process whose command line starts with prefix. In the sandbox, all are the caller's own.
func FindProcess(t T, prefix string) int {
	t.Helper()
	var found []int
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if line, _ := os.ReadFile(path); strings.HasPrefix(strings.ReplaceAll(string(line), "\x00", " "), prefix) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			found = append(found, pid)
		}
	}
	if len(found) != 1 {
		t.Fatalf("the processes %v run %q, want one", found, prefix)
	}
	return found[0]
}

// Usage is what a process and its children use.
type Usage struct {
	CPU                  time.Duration
	PSSKiB, AnonKiB      int
	Threads, Descriptors int
}

// Family returns the IDs of a process and its children.
func Family(pid int) []int {
	family := []int{pid}
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		text, _ := os.ReadFile(path)
		_, rest, _ := strings.Cut(string(text), ") ")
		if fields := strings.Fields(rest); len(fields) > 1 && fields[1] == strconv.Itoa(pid) {
			child, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			family = append(family, child)
		}
	}
	return family
}

// UsageOf measures a process and its children. CPU leaves out threads that have ended.
func UsageOf(pid int) Usage { return usageOfAll(Family(pid)) }

// LastingUsageOf leaves out an agent's mount helpers, each of which lasts for one job. The agent is at rest if it has just the spare one.
func LastingUsageOf(agent int) (u Usage, atRest bool) {
	helpers := MountHelpersOf(agent)
	u = usageOfAll(slices.DeleteFunc(Family(agent), func(pid int) bool { return slices.Contains(helpers, pid) }))
	return u, len(helpers) == 1 && slices.Equal(helpers, MountHelpersOf(agent))
}

// MountHelpersOf lists the processes that change mounts for an agent, or wait to.
func MountHelpersOf(agent int) []int {
	return slices.DeleteFunc(Family(agent), func(pid int) bool {
		command, _ := os.ReadFile(fmt.Sprint("/proc/", pid, "/cmdline"))
		return !strings.Contains(string(command), "mount-helper")
	})
}

func usageOfAll(processes []int) (u Usage) {
	for _, id := range processes {
		dir := fmt.Sprint("/proc/", id)
		threads, _ := filepath.Glob(dir + "/task/*/schedstat")
		for _, thread := range threads {
			u.CPU += time.Duration(number(thread, ``))
		}
		u.Threads += number(dir+"/status", `Threads:`)
		u.Descriptors += descriptorsOf(dir)
		u.PSSKiB += number(dir+"/smaps_rollup", `Pss:`)
		u.AnonKiB += number(dir+"/status", `RssAnon:`)
	}
	return u
}

// descriptorsOf leaves out the fusectl file that the agent keeps open for each of the machine's connections,
// which others make too. Once that connection has gone, its link ends in " (deleted)", and counts.
func descriptorsOf(proc string) (count int) {
	descriptors, _ := filepath.Glob(proc + "/fd/*")
	kept := map[string]bool{}
	for _, descriptor := range descriptors {
		file, _ := os.Readlink(descriptor)
		if !strings.HasSuffix(file, "/max_background") || kept[file] {
			count++
		}
		kept[file] = true
	}
	return count
}

func number(path, after string) int {
	text, _ := os.ReadFile(path)
	match := regexp.MustCompile(`(?m)^` + after + `\s*(\d+)`).FindSubmatch(text)
	if match == nil {
		return 0
	}
	n, _ := strconv.Atoi(string(match[1]))
	return n
}
