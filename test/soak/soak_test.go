//go:build rig

package soak

import (
	"encoding/json"
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

var (
	seed   = flag.Uint64("seed", 1, "fixes the faults and their order")
	faults = flag.Int("faults", 400, "how many faults to inject")
)

func TestNothingGoesWrongUnderChaos(t *testing.T) {
	counts := OnNode(t, rig.StartAPIServer(t), Options{Seed: *seed, Faults: *faults, Binary: rig.Binary, Trigger: "fanotify", Patience: rig.Patience})
	if counts != (Counts{}) {
		t.Errorf("%+v", counts)
	}
}

// Each sabotage replaces some text in a source file.
var sabotages = []struct{ file, text, with string }{
	{"policy/decide.go", "return spare(Annotated), true", "return Verdict{}, false"},
	{"policy/decide.go", "if pod.Finished {", "if pod.Finished || pod.UID[0] == '0' {"},
	{"hold/taint.go", "taints := slices.DeleteFunc(node.Spec.Taints, ours)", "taints := node.Spec.Taints\nif want.on {\ntaints = slices.DeleteFunc(taints, ours)\n}"},
	{"probe/probe.go", "above := filepath.Dir(m.Entry)", "above := filepath.Dir(m.Entry)\n_, _ = unix.Open(m.Path, unix.O_PATH|unix.O_CLOEXEC, 0)"},
	{"detect/records.go", "// ended records", "var leaked [][]byte\n\n// ended records"},
	{"detect/records.go", "c.end = &ending{trigger: by,", "go probe.Nap(time.Hour)\nleaked = append(leaked, fmt.Appendf(nil, `%1000000d`, 0))\nc.end = &ending{trigger: by,"},
}

func TestTheCheckerCatchesABrokenAgent(t *testing.T) {
	dir, replace := rig.TempDir(t), map[string]string{}
	for _, s := range sabotages {
		original := rig.Source("pkg/internal/" + s.file)
		if replace[original] == "" {
			replace[original] = dir + "/" + s.file
			rig.Write(t, replace[original], rig.Read(t, original))
		}
		source := rig.Read(t, replace[original])
		if !strings.Contains(source, s.text) {
			t.Fatalf("%s no longer has %q", s.file, s.text)
		}
		rig.Write(t, replace[original], strings.Replace(source, s.text, s.with, 1))
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
	rig.Check(t, err)
	rig.Write(t, dir+"/overlay.json", string(overlay))
	rig.Run(t, "env", "CGO_ENABLED=0", "go", "build", "-race=false", "-overlay", dir+"/overlay.json", "-o", dir+"/broken", rig.Source("cmd/fusewatch"))

	counts := OnNode(t, rig.StartAPIServer(t), Options{Seed: 1, Faults: 500, Binary: dir + "/broken", Trigger: "fanotify", Patience: 2 * time.Second})
	if min(counts.MissedDeaths, counts.WrongDeletions, counts.FailedUnmounts, counts.LeftoverTaints, counts.Descriptors, counts.Threads, counts.MemoryKiB) == 0 {
		t.Errorf("the checker missed a sabotage: %+v", counts)
	}
}
