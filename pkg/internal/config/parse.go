package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Parse reads a configuration. Its errors name the line and the key.
func Parse(text []byte) (*Config, error) {
	c := Default()
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for seen := false; ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return c, nil
		} else if err != nil {
			return nil, err
		}
		root := value{node: document.Content[0]}
		if root.empty() {
			continue
		}
		if seen {
			return nil, root.fail("a second YAML document; the file must hold one")
		}
		seen = true
		if room := maxSize; !fits(root.node, false, &room) {
			return nil, root.fail(fmt.Sprintf("its aliases stand for more than %d bytes; list each value once", maxSize))
		}
		if err := root.fields(c.keys()); err != nil {
			return nil, err
		}
	}
}

// fits takes what a node's aliases stand for out of some room. An alias costs a few bytes in the file, and its whole value to parse.
func fits(node *yaml.Node, isAliased bool, room *int) bool {
	const nodeSize = 16 // so that an anchor which contains itself uses the room up too
	if isAliased {
		*room -= nodeSize + len(node.Value)
	}
	if *room < 0 {
		return false
	}
	if node.Kind == yaml.AliasNode {
		return fits(node.Alias, true, room)
	}
	return !slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !fits(child, isAliased, room) })
}

// pausePattern finds the pause switch outside comments, in block or flow style, and misspelt too.
var pausePattern = regexp.MustCompile(`(?im)^[^#\n]*\bdry[-_]?run["']?\s*[:=]\s*["']?(true|yes|on|y)\b`)

// asksForPause reads a file that Parse has refused, which may not even be YAML. The NULs are UTF-16's.
func asksForPause(text []byte) bool {
	return pausePattern.Match(bytes.ReplaceAll(text, []byte{0}, nil)) || setsDryRun(text)
}

// setsDryRun finds what only YAML's own rules show, such as a value that follows a comment, or an alias.
func setsDryRun(text []byte) bool {
	var document yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); decoder.Decode(&document) == nil; {
		root := document.Content[0]
		if root.Kind != yaml.MappingNode {
			continue
		}
		for pair := range slices.Chunk(root.Content, 2) {
			var on bool
			if pair[0].Value == "dryRun" && pair[1].Decode(&on) == nil && on {
				return true
			}
		}
	}
	return false
}

type keys map[string]func(value) error

func (c *Config) keys() keys {
	return keys{
		"version":         choice(new(string), "1"),
		"dryRun":          boolean(&c.DryRun),
		"restage":         boolean(&c.Restage),
		"clearDeadMounts": boolean(&c.ClearDeadMounts),
		"spareLocalData":  boolean(&c.SpareLocalData),
		"maxGracePeriod":  duration(&c.MaxGracePeriod, time.Second),
		"drivers":         filter(&c.Drivers, checkDriver),
		"namespaces":      filter(&c.Namespaces, validation.IsDNS1123Label),
		"ownerKinds":      c.parseOwnerKinds,
		"driverSettings":  c.parseDriverSettings,
		"hostPaths":       c.parseHostPaths,
		"abortHungAfter":  duration(&c.AbortHungAfter, time.Second),
		"maxHeldNodes":    nodeLimit(&c.MaxHeldNodes),
		"method":          choice(&c.Method, Delete, Evict),
		"repair":          choice(&c.Repair, RepairNever, RepairFallback, RepairFirst),
		"podSelector": func(v value) (err error) {
			if c.PodSelector, err = labels.Parse(v.node.Value); err != nil || v.node.Kind != yaml.ScalarNode {
				return v.want(`a label selector in one string, such as "tier=web,!batch"`)
			}
			return nil
		},
	}
}

func checkDriver(name string) []string { return validation.IsDNS1123Subdomain(strings.ToLower(name)) }

func (c *Config) parseHostPaths(v value) error {
	return v.items(func(item value) error {
		folder := item.node.Value
		if !path.IsAbs(folder) || strings.ContainsAny(folder, "*?\x00") {
			return item.want("an absolute path such as /var/lib/lxcfs, with no wildcard")
		}
		c.HostPaths = append(c.HostPaths, path.Clean(folder))
		return nil
	})
}

var kindPattern = regexp.MustCompile(`^[A-Z][A-Za-z0-9]*$`)

func (c *Config) parseOwnerKinds(v value) error {
	builtIn := Default().OwnerKinds
	c.OwnerKinds = nil
	return v.items(func(item value) error {
		kind := schema.ParseGroupKind(item.node.Value)
		if i := slices.IndexFunc(builtIn, func(k schema.GroupKind) bool { return k.Kind == item.node.Value }); i >= 0 {
			kind = builtIn[i]
		} else if !kindPattern.MatchString(kind.Kind) || len(validation.IsDNS1123Subdomain(kind.Group)) > 0 {
			return item.want(`a built-in kind such as ReplicaSet, or a kind with its group such as "CloneSet.apps.kruise.io"`)
		}
		c.OwnerKinds = append(c.OwnerKinds, kind)
		return nil
	})
}

func boolean(to *bool) func(value) error {
	return func(v value) error {
		// A key left without a value must not mean false: "dryRun:" would start deleting.
		if v.empty() || v.node.Decode(to) != nil {
			return v.want("true or false")
		}
		return nil
	}
}

func choice[Word ~string](to *Word, allowed ...Word) func(value) error {
	return func(v value) error {
		var words []string
		for _, word := range allowed {
			if strings.EqualFold(string(word), v.node.Value) {
				*to = word
				return nil
			}
			words = append(words, string(word))
		}
		return v.want(strings.Join(words, " or "))
	}
}

func duration(to *time.Duration, least time.Duration) func(value) error {
	return func(v value) (err error) {
		if *to, err = time.ParseDuration(v.node.Value); err != nil || *to < 0 {
			return v.want("a duration such as 30s or 2m")
		}
		if *to != 0 && *to < least {
			return v.want(fmt.Sprintf("0, or at least %v", least))
		}
		return nil
	}
}

func filter(to *fault.Filter, check func(string) []string) func(value) error {
	names := func(list *[]string) func(value) error {
		return func(v value) error {
			return v.items(func(item value) error {
				*list = append(*list, item.node.Value)
				// A flexVolume driver's name has a slash.
				if item.empty() || len(check(strings.ReplaceAll(item.node.Value, "/", "."))) > 0 {
					return item.want("one whole name, with no wildcard")
				}
				return nil
			})
		}
	}
	return func(v value) error {
		return v.fields(keys{"include": names(&to.Include), "exclude": names(&to.Exclude)})
	}
}

// value is a YAML node that knows its key.
type value struct {
	node *yaml.Node
	key  string
	line int
}

func (v value) child(node *yaml.Node, key string, line int) value {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return value{node, strings.Trim(v.key+"."+key, "."), line}
}

func (v value) empty() bool { return v.node.ShortTag() == "!!null" }

func (v value) fail(message string) error {
	if v.key == "" {
		return fmt.Errorf("line %d: %s", max(v.line, v.node.Line), message)
	}
	return fmt.Errorf("line %d: key %q: %s", v.line, v.key, message)
}

func (v value) want(what string) error {
	got := map[yaml.Kind]string{yaml.SequenceNode: "a list", yaml.MappingNode: "a mapping"}[v.node.Kind]
	if got == "" {
		got = fmt.Sprintf("%.80q", v.node.Value)
	}
	return v.fail(fmt.Sprintf("want %s, got %s", what, got))
}

func (v value) items(each func(value) error) error {
	if v.node.Kind != yaml.SequenceNode && !v.empty() {
		return v.want("a list")
	}
	for _, item := range v.node.Content {
		if err := each(v.child(item, "", item.Line)); err != nil {
			return err
		}
	}
	return nil
}

func (v value) entries(each func(key string, v value) error) error {
	if v.node.Kind != yaml.MappingNode && !v.empty() {
		return v.want("a mapping")
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := pair[0].Value
		entry := v.child(pair[1], key, pair[0].Line)
		if seen[key] {
			return entry.fail("given twice")
		}
		seen[key] = true
		if err := each(key, entry); err != nil {
			return err
		}
	}
	return nil
}

func (v value) fields(known keys) error {
	return v.entries(func(key string, entry value) error {
		if known[key] == nil {
			return entry.fail("unknown key; the keys here are " + strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		return known[key](entry)
	})
}
