//go:build linux

package cli

import (
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func triggerResults(health fault.Health) []triggerResult {
	results := []triggerResult{}
	for _, t := range health.Triggers {
		results = append(results, triggerResult{t.Name, t.Live, t.Hook, t.Reason, triggerAdvice(t, health)})
	}
	return results
}

func triggerAdvice(t fault.TriggerStatus, health fault.Health) string {
	switch {
	case t.Live:
		return ""
	case !health.FUSE:
		return "Nothing to do: it starts with the first FUSE mount."
	case t.Name == fault.EBPF && health.Live(fault.Fanotify):
		return "fanotify stands in for it, so only the cause of a death is missing. To name that, eBPF needs a privileged container, tracing programs allowed, and Linux 5.10 or later with BTF for fuse (5.11 if fuse is a module)."
	case t.Name == fault.EBPF:
		return "Until it works, deaths wait for the scan. It needs a privileged container, tracing programs allowed, and Linux 5.8 or later with kprobes or with BTF for fuse."
	case strings.Contains(t.Reason, "hostPID"):
		return "Set hostPID: true on the pod."
	case health.Live(fault.EBPF):
		return "Nothing to do: eBPF sees the deaths. fanotify needs Linux 5.13 or later with CONFIG_FANOTIFY."
	default:
		return "It needs a privileged container, and Linux 5.13 or later with CONFIG_FANOTIFY."
	}
}
