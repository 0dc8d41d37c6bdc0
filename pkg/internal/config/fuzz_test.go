package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"testing"
)

func FuzzNodeLimit(f *testing.F) {
	for _, text := range []string{"1", "999999", "1000000", "0", "07", "+1", "1%", "100%", "101%", "0%", "5%%", "5\n"} {
		f.Add(text, uint16(250))
	}
	f.Fuzz(func(t *testing.T, text string, nodes uint16) {
		digits, isShare := strings.CutSuffix(text, "%")
		number, _ := strconv.Atoi(digits)
		most, want := 999_999, number
		if isShare {
			most, want = 100, max(1, int(math.Ceil(float64(number)*float64(nodes)/100)))
		}
		valid := strconv.Itoa(number) == digits && number >= 1 && number <= most
		c, err := Parse(fmt.Appendf(nil, "maxHeldNodes: %+q", text))
		if (err == nil) != valid {
			t.Fatalf("%q gave the error %v", text, err)
		}
		if valid && c.MaxHeldNodes.Of(int(nodes)) != want {
			t.Errorf("%s of %d nodes is %d, want %d", text, nodes, c.MaxHeldNodes.Of(int(nodes)), want)
		}
	})
}

// However the parser lets the pause switch be written, a mistake on another line must not undo it.
func FuzzAsksForPause(f *testing.F) {
	for _, text := range []string{
		"dryRun: true", "{restage: false, 'dryRun': on}", "dryRun:\n  Yes", "restage: false # dryRun: true",
		"dryRun: # until Monday\n  true", "restage: &yes true\ndryRun: *yes", "# paused\rdryRun: true", "dryRun: !!bool true",
	} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := Parse([]byte(text)); err == nil && c.DryRun && !asksForPause([]byte(text)) {
			t.Errorf("%q pauses only while the whole file is valid", text)
		}
		if !asksForPause([]byte(text + "\ndryRun: true\n" + text)) {
			t.Errorf("%q hides the switch on a line of its own", text)
		}
	})
}
