// Package status asks every node's agent what is broken, through the API server, and puts the answers together.
// Its JSON is a promise to users, and passes between releases: add fields, and change none.
package status

import (
	"net/url"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// AddressVariable is set in an agent's container to the loopback address at which the agent serves the routes.
const AddressVariable = "FUSEWATCH_STATUS_ADDRESS"

// Route is a request to an agent: a method and a path.
type Route string

// The routes. Each is answered with a Report.
const (
	Now     Route = "GET /status"
	WhatIf  Route = "GET /what-if"
	History Route = "GET /history" // with a duration as "since"
	// These take the UID of a drill's pod as "pod". Only the first changes anything.
	BeginDrill  Route = "POST /drill"
	FollowDrill Route = "GET /drill"
)

// With adds a route's parameter.
func (r Route) With(name, value string) Route {
	return r + Route("?"+url.Values{name: {value}}.Encode())
}

// Agent is the state of one agent.
type Agent struct {
	Version       string `json:"version"`
	DryRun        bool   `json:"dryRun"`
	ConfigRefused bool   `json:"configRefused"`
	// NotReady says why the agent may miss a broken pod.
	NotReady string `json:"notReady,omitempty"`
}

// Report is one agent's answer.
type Report struct {
	Agent
	Node     string     `json:"node"`
	Pods     []Pod      `json:"pods"`
	Stranded []Stranded `json:"stranded,omitempty"`
	// Judged counts the pods that WhatIf has looked at. Each of its Workloads has one pod.
	Judged    int        `json:"judged,omitempty"`
	Workloads []Workload `json:"workloads,omitempty"`
	Drivers   []Driver   `json:"drivers,omitempty"`
	Incidents []Incident `json:"incidents,omitempty"`
	// ConnectionEnded is the answer to BeginDrill.
	ConnectionEnded time.Time `json:"connectionEnded,omitzero"`
}

// Pod is one that is broken or, for WhatIf, one that could not be healed.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid"`
	Node      string `json:"node"`

	Claim  string      `json:"claim,omitempty"`
	Volume string      `json:"volume,omitempty"`
	Driver string      `json:"driver,omitempty"`
	State  fault.State `json:"state,omitempty"`
	Cause  string      `json:"cause,omitempty"`
	// Daemon names the process and its pod, while the connection is up.
	Daemon string    `json:"daemon,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	// AgeSeconds is by the node's clock alone.
	AgeSeconds int64 `json:"ageSeconds"`

	Action      policy.Action `json:"action"`
	Reason      policy.Reason `json:"reason"`
	Explanation string        `json:"explanation"`
	Unrepaired  string        `json:"unrepaired,omitempty"`
	// NextStep is the first of NextSteps, in one line.
	NextStep    string        `json:"nextStep"`
	NextSteps   []advice.Step `json:"nextSteps,omitempty"`
	NeedsPerson bool          `json:"needsPerson"`
	// Blocks has the pods that cannot be healed because of this one, as NAMESPACE/NAME.
	Blocks []string `json:"blocks,omitempty"`
}

// Cluster is what "fusewatch status" prints.
type Cluster struct {
	Pods         []Pod         `json:"pods"`
	TaintedNodes []TaintedNode `json:"taintedNodes"`
	SilentNodes  []SilentNode  `json:"silentNodes"`
	Stranded     []Stranded    `json:"strandedDirectories"`
	// DryRunNodes and ConfigRefusedNodes are among those that have answered.
	DryRunNodes        []string `json:"dryRunNodes"`
	ConfigRefusedNodes []string `json:"configRefusedNodes"`
	Nodes              int      `json:"nodes"`
	Answered           int      `json:"answered"`
	// These are for WhatIf.
	Judged    int        `json:"judged,omitempty"`
	Workloads []Workload `json:"workloads,omitzero"`
	Drivers   []Driver   `json:"drivers,omitzero"`
	// Incidents is for History, the oldest first.
	Incidents []Incident `json:"incidents,omitzero"`
}

// TaintedNode has the agents' taint. Deadline is zero if the taint's value has none.
type TaintedNode struct {
	Name     string    `json:"name"`
	Deadline time.Time `json:"deadline,omitzero"`
}

// Stranded is a directory that was set aside, with files that were meant for a volume.
type Stranded struct {
	Node string `json:"node"`
	Path string `json:"path"`
	// Fetch is a command to run on the node.
	Fetch string `json:"fetch"`
}

// SilentNode may have broken pods that are not listed.
type SilentNode struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// AllWell reports whether every node has answered, and has nothing to show.
func (c *Cluster) AllWell() bool {
	needsAttention := slices.ContainsFunc(c.Workloads, func(w Workload) bool { return w.NeedsAttention })
	return len(c.Pods)+len(c.TaintedNodes)+len(c.SilentNodes)+len(c.Stranded) == 0 && !needsAttention
}
