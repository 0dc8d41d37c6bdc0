package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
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
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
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
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "DEVICE\tSTATE\tDRIVER\tVOLUME\tPODS")
		for _, c := range r.Connections {
			var pods []string
			for _, pod := range c.Pods {
				pods = append(pods, pod.String())
			}
			volumes := c.Volumes
			if len(volumes) == 0 {
				volumes = c.Paths
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", c.Device, c.State, printable(cmp.Or(c.Driver, "-")), few(volumes), few(pods))
		}
		_ = table.Flush()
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

// few shortens a list for a table's cell.
func few(list []string) string {
	const most = 3
	if len(list) > most {
		return fmt.Sprintf("%s and %d more", printable(strings.Join(list[:most], ", ")), len(list)-most)
	}
	return printable(cmp.Or(strings.Join(list, ", "), "-"))
}

// printable escapes whatever in text from outside a terminal would act on.
func printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && r != utf8.RuneError {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return out.String()
}
