//go:build linux

package cli

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/hostmount"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
	"github.com/fusewatch/fusewatch/pkg/internal/whatif"
)

func (q inquiries) whatIf(ctx context.Context, _ url.Values) (*status.Report, error) {
	page := q.newReport()
	if page.NotReady != "" {
		return page, nil
	}
	node := whatif.Node{Name: q.node, Client: q.client, Search: q.office.dir.Search, CannotSwap: hostmount.CanSwap()}
	node.Now, node.Config, node.Pods = time.Now(), q.config.Current(), q.pods
	node.Snapshot, node.Keepers = q.detector.Inspect(ctx)
	forecasts, err := node.Forecasts(ctx)
	if err != nil {
		return nil, err
	}
	q.correct(forecasts)
	var cases []policy.Case
	for _, f := range forecasts {
		cases = append(cases, f.Case)
	}
	blocked := blockedBy(cases)
	for _, f := range forecasts {
		w := q.workloadOf(f, node.Config.DriverSettings)
		if w.Loses = f.Remedy().Loss(f.Pod, node.Config); f.Verdict.Reason == policy.StaleProcess {
			w.Loses += ", and a process that has to be restarted"
		}
		if page.Workloads = append(page.Workloads, w); w.Remedy == policy.NoRemedy {
			pod := q.describe(ctx, f.Case, blocked, w.NextSteps)
			if pod.Explanation, pod.NeedsPerson = w.Explanation, true; !f.AlreadyBroken {
				pod.State = ""
			}
			page.Pods = append(page.Pods, pod)
		}
	}
	page.Judged, page.Drivers = status.CountPods(page.Workloads...), q.driversTried()
	return page, nil
}

// correct is for the broken pods for which the agent has already tried all that it can.
func (q inquiries) correct(forecasts []whatif.Forecast) {
	for _, finding := range q.healer.Findings() {
		i := slices.IndexFunc(forecasts, func(f whatif.Forecast) bool { return f.AlreadyBroken && f.Pod.Key == finding.Pod.Key })
		if i >= 0 && finding.Verdict.NeedsPerson() && finding.Verdict.Reason != policy.DryRun {
			forecasts[i] = whatif.Forecast{Case: finding.Case, AlreadyBroken: true}
		}
	}
}

func (q inquiries) workloadOf(f whatif.Forecast, profiles profile.Table) status.Workload {
	controller, first, verdict := f.Pod.Controller(), f.Faults[0], f.OwnVerdict()
	w := status.Workload{
		Namespace: f.Pod.Namespace, Kind: controller.Kind, Name: controller.Name, Explanation: verdict.String(),
		Pods: []status.Member{{Name: f.Pod.Name, UID: f.Pod.UID, Node: q.node, Volume: first.Name, Daemon: q.reporter.Advisor.NameDaemon(first.Daemon)}},
		Outlook: status.Outlook{
			Driver: driverOrHost(first.Volume.Driver), Remedy: f.Remedy(), IfRepairFails: f.Otherwise, Reason: verdict.Reason,
			AlreadyBroken: f.AlreadyBroken, NeedsAttention: f.AlreadyBroken || f.Verdict.NeedsPerson() || f.FallsShort(),
		},
	}
	if f.Unrepaired != "" {
		w.Explanation += "; it is not repaired in place: " + f.Unrepaired
	}
	switch {
	case f.AlreadyBroken && f.Verdict.NeedsPerson():
		w.NextSteps = q.reporter.Advisor.Steps(advice.Subject{Case: f.Case})
	case f.Verdict.NeedsPerson(), f.FallsShort():
		w.NextSteps = q.reporter.Advisor.Prevention(f.Case)
		w.Explanation += caveat(f.Case, profiles)
	}
	return w
}

func driverOrHost(driver string) string { return cmp.Or(driver, string(fault.HostPath)) }

// caveat says how a pod may be lucky all the same. It is empty, or begins with a semicolon.
func caveat(c policy.Case, profiles profile.Table) string {
	switch driver := profiles.Of(c.Faults[0].Volume.Driver); {
	case driver.Wait > 0:
		return "; its driver may repair the mount by itself"
	case driver.Restores == profile.RestoresMissing && len(c.InTheWay) > 0:
		return "; no pod blocks another if the dead staging mount is unmounted, as geesefs's is under systemd"
	default:
		return ""
	}
}

// driversTried sums up the history. An agent that waits for the journal knows of none.
func (q inquiries) driversTried() (all []status.Driver) {
	incidents, _ := q.incidents(func(journal.Episode) bool { return true })
	for _, incident := range incidents {
		name := driverOrHost(incident.Driver)
		i := slices.IndexFunc(all, func(d status.Driver) bool { return d.Name == name })
		if i < 0 {
			i, all = len(all), append(all, status.Driver{Name: name})
		}
		if all[i].Incidents, all[i].LastIncident = all[i].Incidents+1, incident.Began; incident.Healed {
			all[i].Healed++
		}
	}
	return all
}
