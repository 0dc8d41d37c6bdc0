package report

import (
	"strconv"
	"strings"
	"testing"
)

func FuzzShellQuote(f *testing.F) {
	f.Add("/var/lib/kubelet/plain")
	f.Add("/a b/$(reboot)/`x`/\"!")
	f.Add("/it's/\\n\n\x1b[2J\xff7")
	f.Fuzz(func(t *testing.T, path string) {
		quoted := shellQuote(path)
		if strings.ContainsFunc(quoted, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Fatalf("%q is not plain text", quoted)
		}
		word, escapes := strings.CutPrefix(quoted, "$")
		got := word[1 : len(word)-1]
		if strings.Contains(got, "'") {
			t.Fatalf("%s ends its quotes early", quoted)
		}
		if escapes {
			// Go reads octal escapes as a shell does.
			got, _ = strconv.Unquote(`"` + strings.ReplaceAll(got, `"`, `\"`) + `"`)
		}
		if got != path {
			t.Errorf("%s reads as %q, want %q", quoted, got, path)
		}
	})
}
