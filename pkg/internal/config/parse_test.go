package config

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

const full = `version: 1
dryRun: true
method: evict
maxGracePeriod: 1m30s
restage: false
clearDeadMounts: false
spareLocalData: yes
drivers: {include: [a.example, vendor/flex]}
namespaces:
  exclude:
    - kube-system
podSelector: tier!=database
ownerKinds: [StatefulSet, CloneSet.apps.kruise.io]
driverSettings:
  csi.juicefs.com: {hold: false}
  a.example: {wait: 5s, reach: propagated, restores: missing, holdUntil: detach, remount: false}
repair: fallback
abortHungAfter: 10m
maxHeldNodes: 3
hostPaths: [/var/lib/lxcfs/]
`

func TestEveryKeyTakesEffect(t *testing.T) {
	want := Default()
	want.DryRun, want.Method, want.MaxGracePeriod, want.Restage, want.SpareLocalData = true, Evict, 90*time.Second, false, true
	want.ClearDeadMounts = false
	want.Drivers.Include, want.Namespaces.Exclude = []string{"a.example", "vendor/flex"}, []string{"kube-system"}
	want.PodSelector, _ = labels.Parse("tier!=database")
	want.OwnerKinds = []schema.GroupKind{{Group: "apps", Kind: "StatefulSet"}, {Group: "apps.kruise.io", Kind: "CloneSet"}}
	want.DriverSettings["csi.juicefs.com"] = profile.Profile{
		Wait: 30 * time.Second, Reach: profile.Propagated, Restores: profile.RestoresNothing, HoldUntil: profile.Nothing, NoHold: true,
	}
	want.DriverSettings["a.example"] = profile.Profile{Wait: 5 * time.Second, Reach: profile.Propagated, Restores: profile.RestoresMissing, HoldUntil: profile.Detach, NoRemount: true}
	want.Repair, want.MaxHeldNodes = RepairFallback, NodeLimit{Count: 3}
	want.AbortHungAfter, want.HostPaths = 10*time.Minute, []string{"/var/lib/lxcfs"}
	for _, text := range []string{full, "\ufeff" + strings.ReplaceAll(full, "\n", "\r\n"), "---\n" + full + "---\n"} {
		if got, err := Parse([]byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
}

func TestAShareOfTheNodesIsRoundedUp(t *testing.T) {
	for _, c := range []struct {
		setting     string
		nodes, want int
	}{{"25%", 0, 1}, {"25%", 4, 1}, {"25%", 5, 2}, {"1%", 5000, 50}, {"100%", 7, 7}, {"3", 5000, 3}, {`"3"`, 1, 3}} {
		cfg, err := Parse([]byte("maxHeldNodes: " + c.setting))
		if err != nil || cfg.MaxHeldNodes.Of(c.nodes) != c.want {
			t.Errorf("%s of %d nodes gave %+v, %v; want %d", c.setting, c.nodes, cfg, err, c.want)
		}
	}
}

func TestWhichProfileADriverGets(t *testing.T) {
	const ceph, rook = "cephfs.csi.ceph.com", "rook-ceph.cephfs.csi.ceph.com"
	restoring := func(wait time.Duration) profile.Profile {
		return profile.Profile{Wait: wait, Reach: profile.All, Restores: profile.RestoresDead, HoldUntil: profile.Unstage}
	}
	for _, c := range []struct {
		settings, driver string
		want             profile.Profile
	}{
		{"", rook, restoring(0)},
		{"", "not" + ceph, profile.Unknown},
		{ceph + ": {wait: 1s}", rook, restoring(time.Second)},
		{rook + ": {wait: 1s}", ceph, restoring(0)},
		{rook + ": {reach: all}, " + ceph + ": {wait: 1s}", rook, restoring(time.Second)},
		{"csi.example.com: {restores: dead}", "other.csi.example.com", profile.Unknown},
		// In a file of the first release, this key asks for a hold.
		{ceph + ": {hold: true}", rook, profile.Unknown},
		{"csi.quobyte.com: {hold: true}", "csi.quobyte.com", profile.Unknown},
	} {
		cfg, err := Parse([]byte("driverSettings: {" + c.settings + "}"))
		if err != nil {
			t.Fatal(err)
		}
		if got := cfg.DriverSettings.Of(c.driver); got != c.want {
			t.Errorf("with %q, %s has %+v", c.settings, c.driver, got)
		}
	}
}

func TestAnEmptyFileIsTheDefault(t *testing.T) {
	for _, text := range []string{"", "\ufeff", "\r\n", "# nothing\n", "---\n", "{}"} {
		if got, err := Parse([]byte(text)); err != nil || !reflect.DeepEqual(got, Default()) {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
}

func TestErrorsNameTheLineAndTheKey(t *testing.T) {
	for text, want := range map[string]string{
		"\n\ndry_run: true":                        `line 3: key "dry_run": unknown key`,
		"dryRun: maybe":                            `line 1: key "dryRun": want true or false, got "maybe"`,
		"dryRun:":                                  `line 1: key "dryRun": want true or false`,
		"dryRun: true\ndryRun: false":              `line 2: key "dryRun": given twice`,
		"dryRun: true\n---\ndryRun: false":         `line 3: a second YAML document`,
		"version: 2":                               `line 1: key "version": want 1`,
		"repair: true":                             `line 1: key "repair": want never or fallback or first`,
		"method: kill":                             `line 1: key "method": want delete or evict`,
		"maxGracePeriod: 30":                       `line 1: key "maxGracePeriod": want a duration`,
		"maxGracePeriod: 10ms":                     `line 1: key "maxGracePeriod": want 0, or at least 1s`,
		"namespaces: [a]":                          `line 1: key "namespaces": want a mapping, got a list`,
		"namespaces:\n  exclude: a":                `line 2: key "namespaces.exclude": want a list`,
		"namespaces:\n  exclude:\n  - kube-*":      `line 3: key "namespaces.exclude": want one whole name`,
		"podSelector: {matchLabels: {a: b}}":       `line 1: key "podSelector": want a label selector`,
		"ownerKinds: [Deployment]":                 `line 1: key "ownerKinds": want a built-in kind`,
		"driverSettings:\n  a:\n    wait: -1s":     `line 3: key "driverSettings.a.wait": want a duration`,
		"driverSettings:\n  a:\n    patience: 1":   `line 3: key "driverSettings.a.patience": unknown key`,
		"driverSettings:\n  a:\n    restores: all": `line 3: key "driverSettings.a.restores": want nothing or missing or dead`,
		"driverSettings: {a: {holdUntil: }}":       `line 1: key "driverSettings.a.holdUntil": want nothing or unstage or lastUser or detach`,
		"hostPaths: [mnt]":                         `line 1: key "hostPaths": want an absolute path`,
		"hostPaths: [/mnt/*]":                      `line 1: key "hostPaths": want an absolute path`,
		"hostPaths: /mnt":                          `line 1: key "hostPaths": want a list`,
		"abortHungAfter: 60":                       `line 1: key "abortHungAfter": want a duration`,
		"maxHeldNodes: 0":                          `line 1: key "maxHeldNodes": want a count`,
		"maxHeldNodes: 101%":                       `line 1: key "maxHeldNodes": want a count`,
		"maxHeldNodes: 0.25":                       `line 1: key "maxHeldNodes": want a count`,
		"dryRun true":                              `line 1: want a mapping`,
		"a: b\n\tc: d":                             `line 2`,
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %s", text, err, want)
		}
	}
}

func TestARefusedFileCanStillAskForAPause(t *testing.T) {
	for text, want := range map[string]bool{
		"dryRun: true\nmethd: evict":       true,
		"\tbroken: [\r\ndryRun:   Yes\r\n": true,
		`{"oops": 1, "dryRun": "true"}`:    true,
		"dry_run: on":                      true,
		"\xff\xfed\x00r\x00y\x00R\x00u\x00n\x00:\x00 \x00t\x00r\x00u\x00e\x00": true,
		"dryRun: false\noops: true": false,
		"oops: 1 # dryRun: true":    false,
		"dryRun: yesterday":         false,
	} {
		if asksForPause([]byte(text)) != want {
			t.Errorf("%q gave %v", text, !want)
		}
	}
}

func TestTheSizeLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	for size, ok := range map[int]bool{1 << 20: true, 1<<20 + 1: false} {
		if err := os.WriteFile(path, []byte(strings.Repeat("#", size)), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(path, false); ok != (err == nil) {
			t.Errorf("%d bytes gave %v", size, err)
		}
	}
}

func TestTheReferenceIsTrue(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile("../../../" + name)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	reference := read("docs/configuration.md")
	defaults := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(reference)[1]
	got, err := Parse([]byte(defaults))
	if err != nil || !got.PodSelector.Empty() {
		t.Fatalf("the documented defaults gave %+v, %v", got, err)
	}
	if got.PodSelector = labels.Everything(); !reflect.DeepEqual(got, Default()) {
		t.Errorf("the documented defaults are %+v", got)
	}
	for key := range Default().keys() {
		if !strings.Contains(defaults, key+":") || !strings.Contains(reference, "| `"+key+"`") || !strings.Contains(read("deploy/chart/values.schema.json"), `"`+key+`"`) {
			t.Errorf("the reference or the chart's schema lacks %s", key)
		}
	}
	rows := strings.Split(read("docs/drivers.md"), "\n")
	for name, driver := range Default().DriverSettings {
		if !slices.ContainsFunc(rows, func(row string) bool {
			return strings.HasPrefix(row, "| `"+name+"`") &&
				strings.Contains(row, fmt.Sprintf("| %v | %s | %s | %s |", driver.Wait, driver.Reach, driver.Restores, driver.HoldUntil))
		}) {
			t.Errorf("the driver table lacks %s with its profile", name)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(full))
	f.Add([]byte("drivers: &a {include: [x]}\nnamespaces: *a"))
	f.Fuzz(func(t *testing.T, text []byte) {
		c, err := Parse(text)
		if err == nil && (c.Method != Delete && c.Method != Evict || c.PodSelector == nil || c.MaxGracePeriod < 0) {
			t.Errorf("accepted %+v", c)
		}
	})
}

func TestAWordMayBeInAnyCase(t *testing.T) {
	c, err := Parse([]byte("{method: EVICT, repair: Never, driverSettings: {a: {holdUntil: lastuser}}}"))
	if err != nil || c.Method != Evict || c.Repair != RepairNever || c.DriverSettings["a"].HoldUntil != "lastUser" {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestAliasesDoNotSwellTheAgent(t *testing.T) {
	repeated := func(length, times int) string {
		return "hostPaths: [&a /" + strings.Repeat("x", length) + "/" + strings.Repeat(", *a", times) + "]"
	}
	for _, text := range []string{repeated(65_000, 16_000), repeated(500_000, 125_000), "hostPaths: &a [*a]"} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Parse([]byte(text))
		runtime.ReadMemStats(&after)
		if used := (after.TotalAlloc - before.TotalAlloc) >> 20; err == nil || !strings.Contains(err.Error(), "aliases") || used > 100 {
			t.Errorf("a file of %d bytes took %d MiB, and gave %.200v", len(text), used, err)
		}
	}
	if c, err := Parse([]byte(repeated(10, 10))); err != nil || len(c.HostPaths) != 11 {
		t.Errorf("a few aliases gave %v", err)
	}
}
