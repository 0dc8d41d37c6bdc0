//go:build linux

package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/advice"
	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/heal"
	"github.com/fusewatch/fusewatch/pkg/internal/journal"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

const (
	// checkRoute is for "fusewatch check" in the agent's own pod, and is no promise to anyone else.
	checkRoute = "/check"
	// inquiryTime is within the server's time for writing.
	inquiryTime = 8 * time.Second
	// A pod is listed without its claim, rather than late.
	claimsTime = 2 * time.Second
)

func registerStatusAddress(set *pflag.FlagSet, to *string) {
	set.StringVar(to, "status-address", os.Getenv(status.AddressVariable),
		"the loopback address at which the agent answers status and check; empty for nowhere (or $"+status.AddressVariable+")")
}

// checkStatusAddress keeps pod names from anyone whom the API server has not let into the agent's pod.
func checkStatusAddress(address string) error {
	if parsed, err := netip.ParseAddrPort(address); address != "" && (err != nil || !parsed.Addr().IsLoopback()) {
		return fmt.Errorf("--status-address must be a loopback address such as 127.0.0.1:9868, since the answers name pods; got %q", address)
	}
	return nil
}

// inquiries answers the commands status, drill and check.
type inquiries struct {
	monitoring
	node     string
	healer   *heal.Healer
	reporter *report.Reporter
	client   rest.Interface
}

func (q inquiries) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle(string(status.Now), answerWith(q.now))
	mux.Handle(string(status.WhatIf), answerWith(q.whatIf))
	mux.Handle(string(status.History), answerWith(q.history))
	mux.Handle(string(status.BeginDrill), answerWith(q.beginDrill))
	mux.Handle(string(status.FollowDrill), answerWith(q.followDrill))
	mux.Handle("GET "+checkRoute, answerWith(q.check))
	return mux
}

func answerWith[Page any](build func(context.Context, url.Values) (Page, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), inquiryTime)
		defer cancel()
		var body []byte
		page, err := build(ctx, r.URL.Query())
		if err == nil {
			body, err = json.Marshal(page)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		_, _ = w.Write(body)
	}
}

func (q inquiries) agent() status.Agent {
	agent := status.Agent{Version: buildVersion(), DryRun: q.config.Current().DryRun, ConfigRefused: !q.config.Valid()}
	if err := q.ready(); err != nil {
		agent.NotReady = err.Error()
	}
	return agent
}

func (q inquiries) newReport() *status.Report { return &status.Report{Agent: q.agent(), Node: q.node} }

func (q inquiries) now(ctx context.Context, _ url.Values) (*status.Report, error) {
	page := q.newReport()
	for _, folder := range bare.Stranded(q.office.dir) {
		page.Stranded = append(page.Stranded, status.Stranded{Path: folder, Fetch: advice.Fetch(folder)})
	}
	findings := q.healer.Findings()
	ctx, cancel := context.WithTimeout(ctx, claimsTime)
	defer cancel()
	blocked := blockedBy(casesOf(findings))
	for _, f := range findings {
		if f.Verdict.Reason == policy.Finished || f.Verdict.Reason == policy.Terminating {
			continue
		}
		pod := q.describe(ctx, f.Case, blocked, q.reporter.NextSteps(f))
		if pod.NeedsPerson = f.NeedsPerson; !f.Since.IsZero() {
			pod.Since, pod.AgeSeconds = f.Since.UTC().Truncate(time.Second), int64(time.Since(f.Since).Seconds())
		}
		page.Pods = append(page.Pods, pod)
	}
	return page, nil
}

// incidents returns those of the node's history that match.
func (q inquiries) incidents(match func(journal.Episode) bool) (all []status.Incident, err error) {
	episodes, known := q.healer.History()
	if !known {
		return nil, errors.New("it has not taken the node's journal over yet")
	}
	for _, e := range episodes {
		if match(e) {
			all = append(all, status.IncidentOf(q.node, e, time.Now()))
		}
	}
	return all, nil
}

func (q inquiries) history(_ context.Context, query url.Values) (*status.Report, error) {
	since, err := time.ParseDuration(query.Get("since"))
	if err != nil {
		return nil, err
	}
	endsSince := func(pod journal.PastPod) bool { return pod.Ended.IsZero() || time.Since(pod.Ended) < since }
	page := q.newReport()
	page.Incidents, err = q.incidents(func(e journal.Episode) bool { return slices.ContainsFunc(e.Pods, endsSince) })
	return page, err
}

func (q inquiries) beginDrill(ctx context.Context, query url.Values) (_ *status.Report, err error) {
	page := q.newReport()
	if page.NotReady != "" {
		return nil, errors.New("it is not ready: " + page.NotReady)
	}
	if page.ConnectionEnded, err = q.healer.Drill(ctx, fault.PodUID(query.Get("pod"))); err != nil {
		return nil, fmt.Errorf("it refuses the drill: %w", err)
	}
	return page, nil
}

func (q inquiries) followDrill(ctx context.Context, query url.Values) (*status.Report, error) {
	page, err := q.now(ctx, nil)
	if err != nil {
		return nil, err
	}
	isDrilled := func(pod journal.PastPod) bool { return string(pod.Key) == query.Get("pod") }
	page.Incidents, err = q.incidents(func(e journal.Episode) bool { return slices.ContainsFunc(e.Pods, isDrilled) })
	return page, err
}

func casesOf(findings []report.Finding) (cases []policy.Case) {
	for _, f := range findings {
		cases = append(cases, f.Case)
	}
	return cases
}

// blockedBy lists, for each pod in the way of a restage, the pods that it blocks and that are not in the way themselves.
func blockedBy(cases []policy.Case) map[fault.PodUID][]string {
	blocked := map[fault.PodUID][]string{}
	for _, c := range cases {
		isItself := func(o policy.Obstacle) bool { return o.Pod.Key == c.Pod.Key }
		if !c.Verdict.NeedsPerson() || slices.ContainsFunc(c.InTheWay, isItself) {
			continue
		}
		for _, o := range c.InTheWay {
			if !slices.Contains(blocked[o.Pod.Key], c.Pod.String()) {
				blocked[o.Pod.Key] = append(blocked[o.Pod.Key], c.Pod.String())
			}
		}
	}
	return blocked
}

func (q inquiries) describe(ctx context.Context, c policy.Case, blocked map[fault.PodUID][]string, steps []advice.Step) status.Pod {
	verdict := c.OwnVerdict()
	pod := status.Pod{
		Namespace: c.Pod.Namespace, Name: c.Pod.Name, UID: c.Pod.UID, Node: q.node,
		Action: verdict.Action, Reason: verdict.Reason, Explanation: verdict.String(), Unrepaired: c.Unrepaired,
		NextStep: steps[0].String(), NextSteps: steps, Blocks: slices.Sorted(slices.Values(blocked[c.Pod.Key])),
	}
	if len(c.Faults) == 0 {
		return pod
	}
	f := c.Faults[0]
	claim, _ := q.reporter.Relatives.Claim(ctx, c.Pod, f.Name)
	pod.Claim, pod.Volume, pod.Driver, pod.State = claim.Name, f.Name, f.Volume.Driver, f.State
	switch {
	case !f.State.Lost():
		pod.Daemon = q.reporter.Advisor.NameDaemon(f.Daemon)
	case f.Cause.Kind != "" && !f.Plug:
		pod.Cause = f.Cause.String()
	}
	return pod
}

func (q inquiries) check(context.Context, url.Values) (*checkResult, error) {
	if !q.pods.Synced() {
		return nil, q.ready()
	}
	findings := q.healer.Findings()
	result := newCheckResult(q.detector.Snapshot(), q.detector.Health(), nil)
	result.addPods(q.pods.Get, casesOf(findings))
	for _, f := range findings {
		if f.NeedsPerson {
			result.addUnlisted(f.Case)
		}
	}
	result.Agent = new(q.agent())
	return result, nil
}

// askOwnAgent returns what the agent in this pod knows.
func askOwnAgent(ctx context.Context, address string) (*checkResult, error) {
	ctx, cancel := context.WithTimeout(ctx, inquiryTime)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+checkRoute, nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var result checkResult
	return &result, status.Decode(response, &result)
}
