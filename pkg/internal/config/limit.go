package config

import (
	"regexp"
	"strconv"
)

// NodeLimit is a number of nodes, or a share of them. Exactly one field is set.
type NodeLimit struct{ Count, Percent int }

// AllNodes is no limit.
var AllNodes = NodeLimit{Percent: 100}

// Of returns the limit for a number of nodes. A share is rounded up, so the result is at least 1.
func (l NodeLimit) Of(nodes int) int { return max(1, l.Count, (nodes*l.Percent+99)/100) }

var limitPattern = regexp.MustCompile(`^(?:([1-9][0-9]{0,5})|([1-9][0-9]?|100)%)$`)

func nodeLimit(to *NodeLimit) func(value) error {
	return func(v value) error {
		parts := limitPattern.FindStringSubmatch(v.node.Value)
		if parts == nil {
			return v.want(`a count from 1 to 999999, or a share from 1% to 100% ("restage: false" taints no node)`)
		}
		to.Count, _ = strconv.Atoi(parts[1])
		to.Percent, _ = strconv.Atoi(parts[2])
		return nil
	}
}
