//go:build linux

package cli

import (
	"cmp"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

// checkResult is what check prints. Its JSON form is a promise to users.
type checkResult struct {
	Connections []connectionResult `json:"connections"`
	// Plain lists the pods that have a plain directory in place of a FUSE volume.
	Plain []podResult `json:"plainDirectories"`
	// Unlisted has the pods that need a person although no mount table shows why. Only a running agent knows of them.
	Unlisted []podResult     `json:"otherPods,omitempty"`
	Triggers []triggerResult `json:"triggers"`
	SelfTest selfTestResult  `json:"selfTest"`
	Notes    []string        `json:"notes"`
	// Agent is set if the verdicts and the triggers are a running agent's.
	Agent *status.Agent `json:"agent,omitempty"`
}

type connectionResult struct {
	change
	Type    string      `json:"type"`
	Paths   []string    `json:"paths"`
	Volumes []string    `json:"volumes"`
	Pods    []podResult `json:"pods"`

	of *fault.Connection
}

type podResult struct {
	UID         fault.PodUID  `json:"uid"`
	Namespace   string        `json:"namespace,omitempty"`
	Name        string        `json:"name,omitempty"`
	Action      policy.Action `json:"action,omitempty"`
	Reason      policy.Reason `json:"reason,omitempty"`
	Explanation string        `json:"explanation,omitempty"`
}

type triggerResult struct {
	Name   fault.Trigger `json:"name"`
	Live   bool          `json:"live"`
	Hook   string        `json:"hook,omitempty"`
	Reason string        `json:"reason,omitempty"`
	Advice string        `json:"advice,omitempty"`
}

type selfTestResult struct {
	Passed bool   `json:"passed"`
	Error  string `json:"error,omitempty"`
}

func newCheckResult(snapshot *fault.Snapshot, health fault.Health, notes []string) *checkResult {
	r := &checkResult{Connections: []connectionResult{}, Plain: []podResult{}, Triggers: triggerResults(health), Notes: append([]string{}, notes...)}
	r.SelfTest.Passed = health.SelfTest == nil && health.FUSE
	if health.SelfTest != nil {
		r.SelfTest.Error = health.SelfTest.Error()
	} else if !health.FUSE {
		r.SelfTest.Error = "not run: the fuse module is not loaded"
	}
	if !snapshot.SeesContainers {
		r.Notes = append(r.Notes, "Without hostPID, containers' own mounts cannot be seen.")
	}
	inContainers := map[uint64][]fault.PodUID{}
	for _, f := range snapshot.Faults {
		if f.State == fault.Missing {
			r.Plain = addPod(r.Plain, f.Pod)
		} else if f.Where == fault.InContainer {
			inContainers[f.ID] = append(inContainers[f.ID], f.Pod)
		}
	}
	for _, c := range snapshot.Connections {
		if c.State == fault.Unprobed {
			continue
		}
		one := connectionResult{change: changeOf(c), Type: c.Type, Paths: append([]string{}, c.Paths...), Volumes: []string{}, Pods: []podResult{}, of: c}
		for _, use := range c.Uses {
			one.Pods, one.Volumes = addPod(one.Pods, use.Pod), append(one.Volumes, use.Name)
		}
		if c.ServesOnlyHostPaths() {
			for _, pod := range c.HostUsers {
				one.Pods = addPod(one.Pods, pod)
			}
		}
		if len(c.Paths) == 0 {
			for _, pod := range inContainers[c.ID] {
				one.Pods = addPod(one.Pods, pod)
			}
		}
		slices.Sort(one.Volumes)
		one.Volumes = slices.Compact(one.Volumes)
		r.Connections = append(r.Connections, one)
	}
	slices.SortFunc(r.Connections, func(a, b connectionResult) int { return cmp.Compare(a.of.Device, b.of.Device) })
	return r
}

// adopt takes what a running agent knows. Only this look has the paths, and the mounts that no pod uses.
func (r *checkResult) adopt(agents *checkResult) {
	r.Plain, r.Unlisted = agents.Plain, agents.Unlisted
	r.Triggers, r.SelfTest, r.Agent = agents.Triggers, agents.SelfTest, agents.Agent
	for _, theirs := range agents.Connections {
		i := slices.IndexFunc(r.Connections, func(c connectionResult) bool { return c.Device == theirs.Device })
		if i < 0 {
			if theirs.State != fault.Healthy {
				r.Connections = append(r.Connections, theirs)
			}
			continue
		}
		ours := &r.Connections[i]
		ours.Pods = theirs.Pods
		// Keep a fault that this look has found before the agent's next scan.
		agentKnowsMore := theirs.State != fault.Healthy && ours.State != fault.Dead
		if agentKnowsMore || theirs.State == ours.State {
			ours.change = theirs.change
		}
	}
}

func addPod(list []podResult, uid fault.PodUID) []podResult {
	if slices.ContainsFunc(list, func(p podResult) bool { return p.UID == uid }) {
		return list
	}
	return append(list, podResult{UID: uid})
}

func (r *checkResult) allWell() bool {
	unhealthy := func(c connectionResult) bool { return c.State != fault.Healthy }
	return len(r.Plain) == 0 && len(r.Unlisted) == 0 && !slices.ContainsFunc(r.Connections, unhealthy)
}

// addUnlisted adds a pod unless it is already shown as broken.
func (r *checkResult) addUnlisted(c policy.Case) {
	same := func(p podResult) bool { return p.UID == c.Pod.Key }
	showsIt := func(conn connectionResult) bool {
		return conn.State != fault.Healthy && slices.ContainsFunc(conn.Pods, same)
	}
	if slices.ContainsFunc(r.Plain, same) || slices.ContainsFunc(r.Connections, showsIt) {
		return
	}
	r.Unlisted = append(r.Unlisted, podResult{
		UID: c.Pod.Key, Namespace: c.Pod.Namespace, Name: c.Pod.Name,
		Action: c.Verdict.Action, Reason: c.Verdict.Reason, Explanation: c.Verdict.String(),
	})
}

func (r *checkResult) hasPods() bool {
	return len(r.Plain) > 0 || slices.ContainsFunc(r.Connections, func(c connectionResult) bool { return len(c.Pods) > 0 })
}

func (r *checkResult) addPods(get func(fault.PodUID) *policy.Pod, cases []policy.Case) {
	verdicts := map[fault.PodUID]policy.Verdict{}
	affected := map[uint64][]fault.PodUID{}
	for _, c := range cases {
		verdicts[c.Pod.Key] = c.Verdict
		for _, f := range c.Faults {
			affected[f.ID] = append(affected[f.ID], c.Pod.Key)
		}
	}
	name := func(list []podResult) {
		for i := range list {
			p := &list[i]
			if pod := get(p.UID); pod != nil {
				p.Namespace, p.Name = pod.Namespace, pod.Name
			}
			if verdict, ok := verdicts[p.UID]; ok {
				p.Action, p.Reason, p.Explanation = verdict.Action, verdict.Reason, verdict.String()
			}
		}
	}
	name(r.Plain)
	for i := range r.Connections {
		c := &r.Connections[i]
		for _, uid := range affected[c.of.ID] {
			c.Pods = addPod(c.Pods, uid)
		}
		name(c.Pods)
	}
}
