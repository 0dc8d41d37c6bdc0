//go:build rig

package node

import (
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

// The released_*_test.go files hold today's binary to what the first release did in the same scene.
// Each file in testdata/released is that release's own output, one fact a line, and never changes.

var record = flag.String("record", "", "write the facts of the TestReleased tests to this folder, for a release named by FUSEWATCH_BINARY")

// facts are lines that a user's program could rely on. A later version may add more.
type facts []string

func (f *facts) add(format string, args ...any) { *f = append(*f, fmt.Sprintf(format, args...)) }

// lacking returns the recorded facts that are no longer true.
func (f facts) lacking(t *testing.T, file string) []string {
	t.Helper()
	recorded := strings.Split(strings.TrimSpace(rig.Read(t, "testdata/released/"+file)), "\n")
	return slices.DeleteFunc(recorded, func(fact string) bool { return slices.Contains(f, fact) })
}

func wantAsReleased(t *testing.T, file string, today facts) {
	t.Helper()
	today = slices.Compact(slices.Sorted(slices.Values(today)))
	text := strings.Join(today, "\n") + "\n"
	if *record != "" {
		rig.Write(t, *record+"/"+file, text)
		return
	}
	if lacking := today.lacking(t, file); len(lacking) > 0 {
		rig.Write(t, rig.LogPath(t, file), text)
		t.Errorf("the first release gave these, and today's %s does not:\n%s", rig.LogPath(t, file), strings.Join(lacking, "\n"))
	}
}

// awaitAsReleased is for a running agent, whose metrics and Events follow its actions in no fixed order.
func awaitAsReleased(t *testing.T, file string, observe func() facts) {
	t.Helper()
	const patience, pause = 30 * time.Second, 100 * time.Millisecond
	today := observe()
	for end := time.Now().Add(patience); *record == "" && len(today.lacking(t, file)) > 0 && time.Now().Before(end); today = observe() {
		time.Sleep(pause)
	}
	wantAsReleased(t, file, today)
}

// runToEnd runs a command line that may begin with variables, and returns its standard output and exit code.
func runToEnd(t *testing.T, words ...string) (stdout string, code int) {
	t.Helper()
	// Otherwise the race detector sleeps for a second at exit.
	stdout, stderr, err := rig.Try("", append([]string{"env", "GORACE=atexit_sleep_ms=0"}, words...)...)
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		t.Logf("%q: %v %s", words, err, stderr)
		return stdout, exit.ExitCode()
	}
	rig.Check(t, err)
	return stdout, 0
}
