//go:build linux

package cli

import (
	"flag"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"go.uber.org/goleak"

	"github.com/fusewatch/fusewatch/pkg/internal/quobyte"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestTheCommandLine(t *testing.T) {
	t.Setenv("NODE_NAME", "")
	for _, c := range []struct {
		args string
		code int
		want string
	}{
		{"", exitOK, "Available Commands"},
		{"--version", exitOK, "fusewatch version"},
		{"--role=monitor --help", exitOK, "-service_url"},
		{"chek", exitUnable, "check"},
		{"run", exitUnable, "no node name"},
		{"run extra", exitUnable, `"extra"`},
		{"run --node-name=Not_A_Name", exitUnable, "not a valid node name"},
		{"run --log-level=loud", exitUnable, "--log-level"},
		{"run --node-name=n --config=/nowhere", exitFailed, "/nowhere"},
		{"check --nonsense", exitUnable, "fusewatch check --help"},
		{"check --triggers=none,ebpf", exitUnable, "--triggers"},
		{"check --scan-interval=0", exitUnable, "--scan-interval"},
		{"check --ebpf-attach=fexit", exitUnable, "--ebpf-attach"},
		{"run --node-name=n --status-address=:9868", exitUnable, "loopback"},
		{"run --node-name=n --daemonset=fusewatch", exitUnable, "NAMESPACE/NAME"},
		{"status -o yaml", exitUnable, "--output"},
		{"status -n Team", exitUnable, "--namespace"},
		{"status -l a=b=c", exitUnable, "--selector"},
		{"status --kubeconfig=/nowhere", exitUnable, "/nowhere"},
		{"validate", exitUnable, "one file"},
		{"validate /nowhere", exitUnable, "/nowhere"},
		{"validate .", exitUnable, "is a directory"},
		{"validate /dev/null", exitOK, "is valid"},
		{"validate /dev/zero", exitFailed, "larger than 1 MiB"},
		{"validate ../../deploy/chart/values.yaml", exitFailed, `line 1: key "image": unknown key`},
		{"check -o \x1b[2J", exitUnable, `\x1b[2J`},
	} {
		var out strings.Builder
		if code := Main(t.Context(), strings.Fields(c.args), nil, &out, &out); code != c.code || !strings.Contains(out.String(), c.want) {
			t.Errorf("%q exited with %d and printed %q; want %d and %q", c.args, code, &out, c.code, c.want)
		}
	}
}

// wantDocumented compares names with the first cells of the table rows in a page that match a pattern.
func wantDocumented(t *testing.T, page, pattern string, names []string) {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + page)
	if err != nil {
		t.Fatal(err)
	}
	var documented []string
	for _, match := range regexp.MustCompile("(?m)^\\| `("+pattern+")`").FindAllSubmatch(text, -1) {
		documented = append(documented, string(match[1]))
	}
	slices.Sort(documented)
	slices.Sort(names)
	if names = slices.Compact(names); !slices.Equal(documented, names) {
		t.Errorf("docs/%s lists\n%v\nwant\n%v", page, documented, names)
	}
}

func TestTheReferencesAreTrue(t *testing.T) {
	var flags, quobyteFlags, events []string
	reference, _ := os.ReadFile("../../docs/commands.md")
	for _, command := range newRoot().Commands() {
		command.Flags().VisitAll(func(f *pflag.Flag) {
			flags = append(flags, "--"+f.Name)
			if value := strings.Trim(f.DefValue, "[]"); value != "" && value != "false" && !strings.Contains(string(reference), "| `--"+f.Name+"` | `"+value+"`") {
				t.Errorf("docs/commands.md lacks the default %s of --%s", value, f.Name)
			}
		})
	}
	wantDocumented(t, "commands.md", `--[a-z-]+`, flags)

	new(quobyte.Flags).FlagSet().VisitAll(func(f *flag.Flag) { quobyteFlags = append(quobyteFlags, "--"+f.Name) })
	wantDocumented(t, "quobyte.md", `--[a-z_]+`, quobyteFlags)

	source, _ := os.ReadFile("../internal/report/report.go")
	for _, match := range regexp.MustCompile(`EventReason = "(\w+)"`).FindAllSubmatch(source, -1) {
		events = append(events, string(match[1]))
	}
	wantDocumented(t, "monitoring.md", `Fuse[A-Z]\w+`, events)
}

func FuzzPrintable(f *testing.F) {
	f.Add("plain é \x1b[2J\n\u202e\xff")
	f.Fuzz(func(t *testing.T, text string) {
		if out := printable(text); strings.ContainsFunc(out, func(r rune) bool { return r < ' ' || r >= 0x7f && r < 0xa0 || r == '\u202e' }) {
			t.Errorf("%q became %q", text, out)
		}
	})
}
