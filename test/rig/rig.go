// Package rig is the test harness: real FUSE daemons, a real API server, and kind.
// It shares no code with the agent. Its users run under hack/sandbox.sh.
package rig

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// T is the part of testing.T that the rig needs, so that programs can use it too.
type T interface {
	Helper()
	Name() string
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// program is a T outside of any test.
type program struct {
	failed   atomic.Bool
	cleanups Log[func()]
}

type fatal struct{}

func (*program) Helper()                         {}
func (*program) Name() string                    { return filepath.Base(os.Args[0]) }
func (*program) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "==> "+format+"\n", args...) }
func (p *program) Failed() bool                  { return p.failed.Load() }
func (p *program) Cleanup(f func())              { p.cleanups.Add(f) }

func (p *program) Errorf(format string, args ...any) {
	p.failed.Store(true)
	fmt.Fprintf(os.Stderr, "error: "+format+"\n", args...)
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	panic(fatal{})
}

func (p *program) run(f func()) {
	defer func() {
		if r := recover(); r != nil && r != (fatal{}) {
			panic(r)
		}
	}()
	f()
}

func (p *program) runWhole(body func(T)) {
	p.run(func() { body(p) })
	for _, cleanup := range slices.Backward(p.cleanups.All()) {
		p.run(cleanup)
	}
}

// Main runs body, then its clean-ups, and exits. It suits main and TestMain.
func Main(body func(T)) {
	p := &program{}
	if p.runWhole(body); p.Failed() {
		os.Exit(1)
	}
	os.Exit(0)
}

// Scope runs a part of a program, and then that part's clean-ups.
func Scope(t T, body func(T)) {
	p := &program{}
	if p.runWhole(body); p.Failed() {
		t.Fatalf("stopping")
	}
}

// Check ends the test on an error.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Patience is how long Eventually waits. It is generous: no test is timed by it.
const Patience = 2 * time.Minute

// Eventually waits for a condition.
func Eventually(t T, what string, condition func() bool) {
	t.Helper()
	Within(t, Patience, what, condition)
}

// Within waits for a condition that is promised within a time.
func Within(t T, limit time.Duration, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		// A look that began in time and returned late says nothing about the deadline.
		if late := time.Now().After(deadline); condition() {
			return
		} else if late {
			t.Fatalf("waited %v for %s", limit, what)
		}
		time.Sleep(pause)
	}
}

// Throughout checks that a condition keeps holding.
func Throughout(t T, period time.Duration, what string, condition func() bool) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		if !condition() {
			t.Fatalf("it did not hold that %s", what)
		}
	}
}

// Try runs a command, and returns its output and its errors' output apart.
func Try(stdin string, args ...string) (stdout, stderr string, err error) {
	// The longest is a build from an empty cache, which has only the processor time that other tiers leave.
	ctx, cancel := context.WithTimeout(context.Background(), 55*time.Minute)
	defer cancel()
	var out, errs bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &errs
	err = cmd.Run()
	return out.String(), errs.String(), err
}

// Run runs a command that must succeed, and returns its output.
func Run(t T, args ...string) string {
	t.Helper()
	stdout, stderr, err := Try("", args...)
	if err != nil {
		t.Fatalf("%q: %v\n%s%s", args, err, stdout, stderr)
	}
	return strings.TrimSpace(stdout)
}

// Cache returns a path in the folder of built and installed things.
func Cache(name ...string) string {
	return filepath.Join(append([]string{os.Getenv("FUSEWATCH_CACHE")}, name...)...)
}

// Source returns a path in the checkout.
func Source(name string) string {
	dir, _ := os.Getwd()
	for ; dir != "/" && !Exists(filepath.Join(dir, "go.mod")); dir = filepath.Dir(dir) {
	}
	return filepath.Join(dir, name)
}

// Exists reports whether a file does.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Write writes a file whole, and the folders above it.
func Write(t T, path, text string) {
	t.Helper()
	Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Check(t, os.WriteFile(path+".part", []byte(text), 0o644))
	Check(t, os.Rename(path+".part", path))
}

// Read returns a file's text.
func Read(t T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	Check(t, err)
	return string(text)
}

// TempDir makes a folder. The sandbox's end removes it, and whatever is still mounted in it.
func TempDir(t T) string {
	t.Helper()
	if os.Getenv("SANDBOX_SCRATCH") == "" && os.Getenv("FUSEWATCH_NODE_IMAGE") == "" {
		t.Fatalf("this must run in hack/sandbox.sh: use make")
	}
	dir, err := os.MkdirTemp("", "")
	Check(t, err)
	Check(t, os.Chmod(dir, 0o755))
	return dir
}

var serial atomic.Int64

// Prefix keeps the names of several processes apart, if they share an API server.
var Prefix string

// Unique returns a name that this process has not used.
func Unique(word string) string { return fmt.Sprintf("%s%s-%d", Prefix, word, serial.Add(1)) }

// Log collects entries from several goroutines.
type Log[E any] struct {
	mu      sync.Mutex
	entries []E
}

// Add appends an entry.
func (l *Log[E]) Add(e E) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, e)
}

// All returns the entries so far.
func (l *Log[E]) All() []E {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.entries)
}

// Where returns the entries so far that match.
func (l *Log[E]) Where(match func(E) bool) (found []E) {
	for _, e := range l.All() {
		if match(e) {
			found = append(found, e)
		}
	}
	return found
}

// Flood calls f over and over, until the result is called or the test ends.
func Flood(t T, f func()) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			f()
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}
