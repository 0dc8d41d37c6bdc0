//go:build rig

package soak

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

// sabotage is one defect of an agent, and the faults that bring it out.
type sabotage struct {
	// The defect is code that is put before some text in a file under pkg/internal.
	file, before, code string
	faults             func(*nodeRun, *rand.Rand)
	// Each of these counts must rise with a finding that says so, and no other count may.
	rises map[count]string
	// sticks is for a defect that keeps its pod from ever ending. The pod is not removed, and the run is not finished.
	sticks bool
}

func (r *nodeRun) switchTo(mode repairMode) {
	if r.setMode(mode); mode != never {
		r.agent.Await("configuration reloaded")
	}
}

func playing(mode repairMode, d driver, h harm, shapes ...shape) func(*nodeRun, *rand.Rand) {
	return func(r *nodeRun, random *rand.Rand) {
		r.switchTo(mode)
		r.play(random, plot{d, shapes, h})
	}
}

func repairing(d driver, s shape) func(*nodeRun, *rand.Rand) {
	return func(r *nodeRun, random *rand.Rand) {
		r.switchTo(first)
		r.begin(random, plot{d, []shape{s}, killAll}).awaitRemedy()
	}
}

// writing does the harm, and waits until the checker has found something.
func writing(d driver, s shape) func(*nodeRun, *rand.Rand) {
	return func(r *nodeRun, random *rand.Rand) {
		r.begin(random, plot{d, []shape{s}, killAll})
		waitFor(rig.Patience, func() bool { return len(r.allFindings()) > 0 })
	}
}

// writingDuringARemount keeps the target bare until the checker has found something.
func writingDuringARemount(r *nodeRun, random *rand.Rand) {
	r.switchTo(first)
	s := r.begin(random, plot{plainDirect, []shape{{role: repairOnly, crashes: true}}, noHarm})
	stop := r.Data + "/" + s.volume + ".before-NodePublishVolume"
	rig.Write(r.T, stop, "")
	s.killDaemons()
	waitFor(rig.Patience, func() bool { return len(r.allFindings()) > 0 })
	rig.Check(r.T, os.Remove(stop))
}

// These are in every remount.
const (
	remountFile = "hostmount/remount.go"
	remountsEnd = "return r.published, "
)

var sabotages = map[string]sabotage{
	"deletes nothing": {
		file: "policy/decide.go", before: "if pod.Finished {", code: "pod.Finished = true",
		faults: (*nodeRun).kill, rises: map[count]string{missedDeaths: "was not deleted"},
	},
	"repairs nothing": {
		file: "hostmount/repair.go", before: "if err := CanSwap()", code: "return result, context.Canceled",
		faults: playing(fallback, plainDirect, killAll, shape{role: repairOnly}), rises: map[count]string{missedDeaths: "is broken under repair: fallback"},
	},
	"deletes an excluded pod": {
		file: "policy/eligible.go", before: "return spare(Annotated), true", code: "return Verdict{}, false",
		faults: playing(never, plainDirect, killAll, shape{role: excluded}), rises: map[count]string{wrongDeletions: "action:report"},
	},
	"finds no local file": {
		file: "kubelet/contents.go", before: "left := maxEntries", code: `return ""`,
		faults: playing(fallback, plainDirect, killAll, shape{role: holdsFiles}), rises: map[count]string{lostFiles: "emptyDir's file", wrongDeletions: "pod"},
	},
	"restarts nothing": {
		file: "hostmount/stop.go", before: "if what.Force {", code: "return nil, nil",
		faults: playing(fallback, plainDirect, killAll, shape{role: holdsFiles, keeps: true}), rises: map[count]string{missedDeaths: "is broken under repair: fallback"},
	},
	"keeps a mount open": {
		file: "probe/probe.go", before: "above := filepath.Dir(m.Entry)", code: "_, _ = unix.Open(m.Path, unix.O_PATH|unix.O_CLOEXEC, 0)",
		faults: (*nodeRun).kill, rises: map[count]string{failedUnmounts: "busy"},
	},
	"leaves its taint": {
		file: "hold/taint.go", before: "taints := slices.DeleteFunc(", code: "want.on = true",
		faults: (*nodeRun).killStaged, rises: map[count]string{leftoverTaints: "still tainted"},
	},
	"leaves a bare directory writable": {
		file: "bare/disk.go", before: "err := unix.IoctlSetPointerInt(", code: "return nil",
		faults: writingDuringARemount,
		rises:  map[count]string{diskWrites: "/mount"}, sticks: true,
	},
	"guards no target": {
		file: "guard/pass.go", before: `return p.evidence.of(t.volume).ID != ""`, code: "return false",
		faults: writing(driver{name: rig.Direct, quirks: "unit-unmounts"}, shape{role: repairOnly, crashes: true}),
		rises:  map[count]string{diskWrites: "/mount"}, sticks: true,
	},
	"leaves a bind of the bare staging directory": {
		file: "guard/pass.go", before: "if !p.worked(t.Path, bare.Unbind(bind))", code: "return false",
		faults: writing(driver{name: rig.Staged, sharing: staged, stagesNothingAtFirst: true}, shape{}),
		rises:  map[count]string{diskWrites: "/globalmount"}, sticks: true,
	},
	"calls a spared pod repaired": {
		file: "incident/incident.go", before: "t.reporter.Spared(", code: `t.end(in, report.RepairedInPlace, s.Now, "done")`,
		faults: playing(never, plainDirect, killAll, shape{role: excluded}), rises: map[count]string{falseOutcomes: "FuseRepairedInPlace"},
	},
	"calls a pod healed with no replacement": {
		file: "incident/replacement.go", before: "next.unmounted, next.overdue = false", code: `t.end(in, report.Healed, s.Now, "done")`,
		faults: func(r *nodeRun, _ *rand.Rand) {
			pod := r.Pod()
			daemon := r.serve(pod)
			r.expectDeletion(daemon.Kill, pod.UID)
			r.wait(func() bool { return has(&r.events.claimed, pod.OwnerReferences[0].UID) })
			r.end(pod, daemon.Path)
		},
		rises: map[count]string{falseOutcomes: "FuseHealed"},
	},
	"spares in silence": {
		file: "incident/incident.go", before: "t.reporter.Spared(", code: "return",
		faults: playing(never, plainDirect, killAll, shape{role: excluded}), rises: map[count]string{untoldPods: "is broken"},
	},
	"detaches a neighbour's mount": {
		file: remountFile, before: remountsEnd, code: "for _, u := range dir.CSIUses() { if u.Volume == r.Volume && u.Pod != r.Targets[0].Pod { switchboard.Detach(u.Path) } }",
		faults: playing(first, plainDirect, killFirst, shape{}, shape{role: excluded}), rises: map[count]string{detachedMounts: "has lost"},
	},
	"drops restrictions": {
		file: "hostmount/swap.go", before: "attributes := unix.MountAttr{", code: "like = nil",
		faults: playing(first, plainDirect, killAll, shape{readOnly: true}), rises: map[count]string{gainedRights: "no longer ro"},
	},
	"widens a subPath": {
		file: "hostmount/swap.go", before: "folder := root", code: `s.below = "."`,
		faults: playing(first, plainDirect, killAll, shape{subPath: true}), rises: map[count]string{gainedRights: "has the volume's /, and had /sub"},
	},
	"leaves a mount": {
		file: remountFile, before: remountsEnd, code: `switchboard.Mount("none", dir.TargetPath(r.Targets[0].Pod, r.Targets[0].Name)+"2", "tmpfs")`,
		faults: playing(first, plainDirect, killAll, shape{}), rises: map[count]string{leakedMounts: "tmpfs is left"},
	},
	"keeps a daemon alive": {
		file: remountFile, before: remountsEnd, code: `switchboard.Mount(dir.TargetPath(r.Targets[0].Pod, r.Targets[0].Name), string(dir)+"/kept", "")`,
		faults: playing(first, plainDirect, killAll, shape{}), rises: map[count]string{leakedDaemons: "still serves"},
	},
	"lifts no seal": {
		file: "bare/disk.go", before: "if directory, err := d.Inspect(path); !directory.Sealed", code: "return nil",
		faults: repairing(plainDirect, shape{}), rises: map[count]string{immutableDirectories: "/mount"}, sticks: true,
	},
	"leaks at each death": {
		file: "detect/records.go", before: "c.end = &ending{trigger: by,", code: "fault.Leak()",
		faults: func(r *nodeRun, random *rand.Rand) {
			before := r.atRest()
			r.inject(random, 40, 4, nil, fault{"kill", 1, r.kill})
			r.expectNoGrowth(before, r.atRest())
		},
		rises: map[count]string{descriptors: "grown", threads: "grown", memoryKiB: "grown"},
	},
}

// switchboard is added to the one package that all others import. A defect is on in the binary that has its name, and so in the helpers too.
const switchboard = `package fault

import ("fmt"; "os"; "path/filepath"; "runtime"; "syscall"; "time")

var self, _ = os.Executable()

func Broken(name string) bool { return filepath.Base(self) == name }

func Detach(path string) { _ = syscall.Unmount(path, syscall.MNT_DETACH) }

func Mount(from, to, kind string) {
	_, _ = syscall.Mkdir(to, 0), syscall.Mount(from, to, kind, map[string]uintptr{"": syscall.MS_BIND}[kind], "")
}

func Leak() {
	_, _ = syscall.Dup(2)
	go func(kept []byte) { runtime.LockOSThread(); time.Sleep(time.Hour); runtime.KeepAlive(kept) }(fmt.Appendf(nil, "%1000000d", 0))
}
`

// buildBroken returns a folder that has an agent by the name of each sabotage.
func buildBroken(t *testing.T) string {
	const internal = "github.com/fusewatch/fusewatch/pkg/internal"
	dir, sources := rig.TempDir(t), map[string]string{"fault/switchboard.go": switchboard}
	// In a fixed order, so that the build cache has the result.
	for _, name := range slices.Sorted(maps.Keys(sabotages)) {
		s := sabotages[name]
		if sources[s.file] == "" {
			sources[s.file] = strings.Replace(rig.Read(t, rig.Source("pkg/internal/"+s.file)), "import (", `import (switchboard "`+internal+`/fault";`, 1)
		}
		if !strings.Contains(sources[s.file], s.before) {
			t.Fatalf("%s no longer has %q", s.file, s.before)
		}
		sources[s.file] = strings.Replace(sources[s.file], s.before, fmt.Sprintf("if switchboard.Broken(%q) { %s }; %s", name, s.code, s.before), 1)
	}
	replace := map[string]string{}
	for file, source := range sources {
		replace[rig.Source("pkg/internal/"+file)] = dir + "/" + file
		rig.Write(t, dir+"/"+file, source)
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
	rig.Check(t, err)
	rig.Write(t, dir+"/overlay.json", string(overlay))
	rig.Run(t, "env", "CGO_ENABLED=0", "go", "build", "-race=false", "-ldflags=-s", "-overlay", dir+"/overlay.json", "-o", dir+"/agent", rig.Source("cmd/fusewatch"))
	for name := range sabotages {
		rig.Check(t, os.Link(dir+"/agent", dir+"/"+name))
	}
	return dir
}

func TestTheCheckerCatchesABrokenAgent(t *testing.T) {
	dir := buildBroken(t)
	var shown Counts
	for name, s := range sabotages {
		for c := range s.rises {
			shown[c]++
		}
		t.Run("that "+name, func(t *testing.T) {
			t.Parallel()
			r := startNodeRun(t, api, Options{Binary: dir + "/" + name, Trigger: "fanotify"}, 1)
			r.expected = slices.Collect(maps.Keys(s.rises))
			r.agent.AwaitReady()
			s.faults(r, rand.New(rand.NewPCG(1, 0)))
			verdict := r.finish
			if s.sticks {
				verdict = r.counts
			}
			for c, n := range verdict() {
				text, rises := s.rises[count(c)]
				says := func(f finding) bool { return f.count == count(c) && strings.Contains(f.what, text) }
				if rises && !slices.ContainsFunc(r.allFindings(), says) || !rises && n > 0 {
					t.Errorf("%d %v; want findings with these texts, and no others: %q", n, count(c), s.rises)
				}
			}
		})
	}
	if i := slices.Index(shown[:], 0); i >= 0 {
		t.Errorf("no sabotage raises the count of %v", count(i))
	}
}

func (c *checker) allFindings() []finding {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.findings))
}
