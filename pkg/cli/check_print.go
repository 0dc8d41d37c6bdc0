//go:build linux

package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// change is a connection's state, and one line of --watch.
type change struct {
	Time    time.Time       `json:"time"`
	Device  string          `json:"device"`
	State   fault.State     `json:"state"`
	Trigger fault.Trigger   `json:"trigger"`
	Cause   fault.CauseKind `json:"cause"`
	Detail  string          `json:"detail,omitempty"`
	Driver  string          `json:"driver,omitempty"`
}

// gone is the state that --watch gives a connection whose last mount has been removed.
const gone fault.State = "gone"

func changeOf(c *fault.Connection) change {
	ch := change{c.Noticed, c.Device.String(), c.State, c.Trigger, c.Cause.Kind, c.Detail, c.Driver()}
	if c.State == fault.Dead {
		ch.Detail = c.Cause.String()
	}
	return ch
}

// follow prints each connection's state, and then each change, until ctx ends.
func (c *checker) follow(ctx context.Context, out io.Writer) error {
	emit := func(ch change) error {
		if c.output == "json" {
			return json.NewEncoder(out).Encode(ch)
		}
		line := fmt.Sprintf("%s  %-7s %-8s %-9s %s", ch.Time.Format("15:04:05.000"), ch.Device, ch.State, ch.Trigger, printable(strings.TrimSpace(ch.Driver+"  "+ch.Detail)))
		_, err := fmt.Fprintln(out, strings.TrimSpace(line))
		return err
	}
	shown := map[uint64]*fault.Connection{}
	for {
		current := map[uint64]*fault.Connection{}
		var changes []change
		for _, conn := range c.detector.Snapshot().Connections {
			if conn.State == fault.Unprobed {
				continue
			}
			current[conn.ID] = conn
			if before := shown[conn.ID]; before == nil || before.State != conn.State {
				changes = append(changes, changeOf(conn))
			}
		}
		// These come first: a new connection may have the number of one that went.
		for id, conn := range shown {
			if current[id] == nil {
				changes = append([]change{{Time: time.Now(), Device: conn.Device.String(), State: gone, Trigger: fault.Scan, Driver: conn.Driver()}}, changes...)
			}
		}
		for _, ch := range changes {
			if err := emit(ch); err != nil {
				return err
			}
		}
		shown = current
		select {
		case <-c.detector.Changed():
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (r *checkResult) print(out io.Writer, format string) error {
	if format == "json" {
		return printJSON(out, r)
	}
	var text strings.Builder
	r.printConnections(&text)
	fmt.Fprintln(&text)
	if r.SelfTest.Passed {
		fmt.Fprintln(&text, "self-test: passed")
	} else {
		fmt.Fprintln(&text, "self-test:", printable(r.SelfTest.Error))
	}
	printTriggers(&text, r.Triggers)
	printAgent(&text, r.Agent)
	for _, note := range r.Notes {
		fmt.Fprintln(&text, printable(note))
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func (r *checkResult) printConnections(out io.Writer) {
	if len(r.Connections) == 0 {
		fmt.Fprintln(out, "No FUSE mounts.")
	} else {
		rows := [][]string{{"DEVICE", "STATE", "DRIVER", "VOLUME", "PODS"}}
		for _, c := range r.Connections {
			var pods []string
			for _, pod := range c.Pods {
				pods = append(pods, pod.String())
			}
			volumes := c.Volumes
			if len(volumes) == 0 {
				volumes = c.Paths
			}
			rows = append(rows, []string{c.Device, string(c.State), cmp.Or(c.Driver, "-"), few(volumes), few(pods)})
		}
		printTable(out, rows)
	}
	for _, c := range r.Connections {
		if c.State != fault.Healthy {
			fmt.Fprintf(out, "\n%s is %s: %s\n", c.Device, c.State, printable(c.Detail))
			printVerdicts(out, c.Pods)
		}
	}
	if len(r.Plain) > 0 {
		fmt.Fprintln(out, "\nThese pods have a plain directory in place of a FUSE volume, and are losing data:")
		printVerdicts(out, r.Plain)
	}
	if len(r.Unlisted) > 0 {
		fmt.Fprintln(out, "\nThese pods are broken or stuck, although no mount above shows it; \"fusewatch status -o wide\" says more:")
		printVerdicts(out, r.Unlisted)
	}
}

func printVerdicts(out io.Writer, pods []podResult) {
	for _, pod := range pods {
		if pod.Action == "" {
			fmt.Fprintf(out, "  %s\n", printable(pod.String()))
		} else {
			fmt.Fprintf(out, "  %s: %s, as %s\n", printable(pod.String()), pod.Action, printable(pod.Explanation))
		}
	}
}

func (p podResult) String() string {
	if p.Name == "" {
		return string(p.UID)
	}
	return p.Namespace + "/" + p.Name
}

func printAgent(out io.Writer, agent *status.Agent) {
	if agent == nil {
		return
	}
	state := []string{cmp.Or(agent.NotReady, "ready")}
	if agent.DryRun {
		state = append(state, "in dry run")
	}
	if agent.ConfigRefused {
		state = append(state, "on an earlier configuration")
	}
	fmt.Fprintln(out, "agent:    ", printable(strings.Join(state, "; ")))
}

func printTriggers(out io.Writer, triggers []triggerResult) {
	for _, t := range triggers {
		if t.Live {
			fmt.Fprintf(out, "%-10s live on %s\n", t.Name+":", t.Hook)
		} else {
			fmt.Fprintf(out, "%-10s unavailable: %s\n%-10s %s\n", t.Name+":", printable(t.Reason), "", t.Advice)
		}
	}
	fmt.Fprintln(out, "scan:      always on")
}
