//go:build rig

package node

import (
	"regexp"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/test/rig"
)

// flagInHelp matches a flag's names, type and default. The Quobyte flags have their description on the next line.
var flagInHelp = regexp.MustCompile(`(?m)^ +((?:-\w, )?--?[\w-]+(?: \w+)?)(?:  |\n).*?( \(default [^)]*\))?$`)

func TestReleasedFlagsAndExitCodes(t *testing.T) {
	t.Parallel()
	var today facts
	for _, command := range []string{"fusewatch", "fusewatch run", "fusewatch check", "fusewatch release", "fusewatch --role=monitor"} {
		help, _ := runToEnd(t, append([]string{rig.Binary}, strings.Fields(command + " --help")[1:]...)...)
		for _, flag := range flagInHelp.FindAllStringSubmatch(help, -1) {
			today.add("%s takes %s%s", command, flag[1], flag[2])
		}
	}
	// A run with flags that are all taken gets as far as the missing file, and exits with 1 instead of 2.
	const run = "run --node-name=n --config=/nowhere "
	for _, args := range []string{
		"--help", "--version", "nonsense", "run", "run extra", "check --nonsense", "check -o yaml", "check --kubelet-dir=/nowhere",
		"release --kubeconfig=/nowhere", "--role=nonsense", "--role=cache --driver_name=d --kubeconfig=/nowhere",
		run + "--triggers=none --ebpf-attach=auto --log-level=debug --dry-run --listen-address=",
		run + "--triggers=ebpf --ebpf-attach=fentry --log-level=warn",
		run + "--triggers=fanotify,ebpf --ebpf-attach=kprobe --log-level=error",
		run + "--triggers=nonsense",
	} {
		_, code := runToEnd(t, append([]string{rig.Binary}, strings.Fields(args)...)...)
		today.add("%q exits with %d", args, code)
	}
	wantAsReleased(t, "flags.txt", today)
}
