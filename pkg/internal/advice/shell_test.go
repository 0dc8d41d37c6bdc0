package advice

import (
	"strconv"
	"strings"
	"testing"
)

func FuzzWord(f *testing.F) {
	f.Add("/var/lib/kubelet/plain")
	f.Add("pod-0")
	f.Add(`a\.b=0s`)
	f.Add("/a b/$(reboot)/`x`/\"!")
	f.Add("/it's/\\n\n\x1b[2J\xff7")
	f.Fuzz(func(t *testing.T, path string) {
		quoted := word(path)
		if strings.ContainsFunc(quoted, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Fatalf("%q is not plain text", quoted)
		}
		if quoted == path && !strings.ContainsAny(path, " \t\"'`$&|;<>()*?[]{}~#!\\") && !strings.HasPrefix(path, "-") {
			return
		}
		enclosed, escapes := strings.CutPrefix(quoted, "$")
		got := enclosed[1 : len(enclosed)-1]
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

func TestEachCommandOfAStepGoesToTheClusterThatWasAskedAbout(t *testing.T) {
	got := Aim("(set -C; kubectl get pod helm -o yaml >a) && helm upgrade", "/my config", "staging")
	if want := "(set -C; kubectl --kubeconfig='/my config' --context=staging get pod helm -o yaml >a) && helm --kubeconfig='/my config' --kube-context=staging upgrade"; got != want {
		t.Errorf("got %s", got)
	}
}
