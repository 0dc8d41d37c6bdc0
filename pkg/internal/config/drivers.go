package config

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// parseDriverSettings lays the user's settings over the built-in profiles.
func (c *Config) parseDriverSettings(v value) error {
	entries := map[string]value{}
	err := v.entries(func(name string, entry value) error {
		entries[name] = entry
		if len(checkDriver(strings.ReplaceAll(name, "/", "."))) > 0 {
			return entry.fail("not a driver's name")
		}
		return nil
	})
	if err != nil {
		return err
	}
	// A prefixed name starts from the settings of the plain one, wherever that stands in the file.
	shortestFirst := func(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }
	for _, name := range slices.SortedFunc(maps.Keys(entries), shortestFirst) {
		if c.DriverSettings[name], err = parseProfile(c.DriverSettings.Of(name), entries[name]); err != nil {
			return err
		}
	}
	return nil
}

func parseProfile(p profile.Profile, v value) (profile.Profile, error) {
	var hold *bool
	remount := !p.NoRemount
	err := v.fields(keys{
		"wait":      duration(&p.Wait, 0),
		"reach":     choice(&p.Reach, profile.All, profile.Propagated),
		"restores":  choice(&p.Restores, profile.RestoresNothing, profile.RestoresMissing, profile.RestoresDead),
		"holdUntil": choice(&p.HoldUntil, profile.Nothing, profile.Unstage, profile.LastUser, profile.Detach),
		"remount":   boolean(&remount),
		"hold": func(v value) error {
			hold = new(bool)
			return boolean(hold)(v)
		},
	})
	p.NoRemount = !remount
	if hold == nil {
		return p, err
	}
	// "hold" outranks the other keys either way.
	p.NoHold = !*hold
	if *hold {
		p.Restores = profile.RestoresNothing
		if p.HoldUntil == profile.Nothing {
			p.HoldUntil = profile.Unstage
		}
	}
	return p, err
}
