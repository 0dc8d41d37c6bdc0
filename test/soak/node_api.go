package soak

import (
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

// apiFaults happen between the agent and the API server, one at a time.
func (r *nodeRun) apiFaults() []fault {
	alone := func(inject func(*rand.Rand)) func(*rand.Rand) {
		return func(random *rand.Rand) {
			r.apiMu.Lock()
			defer r.apiMu.Unlock()
			inject(random)
		}
	}
	return []fault{{"API outage", 1, alone(r.outage)}, {"slow writes", 1, alone(r.slowWrites)}, {"late writes", 1, alone(r.lateWrites)}, {"denials", 1, alone(r.denials)}}
}

func (r *nodeRun) outage(random *rand.Rand) {
	r.proxy.Down()
	pause(random, time.Second)
	r.proxy.Up()
}

func isWrite(request rig.Request) bool { return request.Method != http.MethodGet }

func (r *nodeRun) disturb(random *rand.Rand, match func(rig.Request) bool, fault rig.Fault) {
	r.proxy.Fail(match, fault)
	pause(random, 1500*time.Millisecond)
	r.proxy.Restore()
}

func (r *nodeRun) slowWrites(random *rand.Rand) {
	r.disturb(random, isWrite, rig.Latency(pick(random, 100*time.Millisecond, 500*time.Millisecond, 2*time.Second)))
}

func (r *nodeRun) lateWrites(random *rand.Rand) {
	r.disturb(random, isWrite, pick(random, rig.LostAnswer(), rig.CommitAfter(300*time.Millisecond), rig.CommitAfter(2*time.Second), rig.CommitAfter(5*time.Second)))
}

func (r *nodeRun) denials(random *rand.Rand) {
	status := pick(random, http.StatusBadRequest, http.StatusForbidden, http.StatusTooManyRequests, http.StatusInternalServerError)
	r.disturb(random, func(request rig.Request) bool {
		// An agent that may not write Events drops them, and so can tell nobody.
		return isWrite(request) && (status != http.StatusForbidden || !strings.HasSuffix(request.Path, "/events"))
	}, rig.Refusal(status))
}
