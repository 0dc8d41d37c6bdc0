package heal

import (
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// turnRecord is what the healer remembers of asking for turns.
type turnRecord struct {
	// waited is set once a restage has had to wait for its turn.
	waited bool
	// The node asks for no turn before yieldUntil, since it could not be tainted in its last.
	yieldUntil time.Time
	yieldedFor policy.Trouble
}

// hasTurn counts a turn only if it was confirmed after the taint was last lost.
// The agent that took the taint off may have given the node's Lease back.
func (p *pass) hasTurn() bool { return p.turn.Granted(p.taint.Lost, p.Now) }

// awaitTurn reports whether maxHeldNodes keeps the node from being tainted now. More work under a taint that is on adds no node.
func (h *Healer) awaitTurn() (verdict policy.Verdict, shut bool) {
	p := &h.pass
	if past := h.work.turn; !p.taint.On() && !p.passed(past.yieldUntil) {
		return past.yieldedFor.Verdict(policy.Restaging, p.Now), true
	}
	p.wantsTurn = true
	// A taint that is past its deadline may have lost its Lease to another node.
	alreadyHeld := p.taint.On() && p.Now.Before(p.taint.Deadline)
	if alreadyHeld || p.hasTurn() {
		return policy.Verdict{}, false
	}
	verdict = p.turn.Trouble.Verdict(policy.AwaitingTurn, p.Now)
	if p.turn.Limit == 0 && verdict.Action == policy.Wait {
		verdict.Reason = policy.Restaging // the first attempt is under way
	} else if verdict.Action == policy.Wait {
		verdict.Detail = fmt.Sprintf("the limit is %d", p.turn.Limit)
	}
	return verdict, true
}

// repeatTrialsAfterWait is for a turn that has been long in coming. Other nodes may have used up a disruption budget meanwhile.
func (h *Healer) repeatTrialsAfterWait() {
	if h.work.turn.waited && h.pass.hasTurn() {
		h.work.turn.waited = false
		h.lookups.trials.forgetUnwanted() // forgets all, since the gate has not asked for any yet in this pass
	}
}

// steerTurn keeps the node's turn from the gate until the taint has gone.
func (h *Healer) steerTurn(need hold.Need) {
	p, demand := &h.pass, hold.NoDemand
	trouble := p.taint.Trouble
	limited := p.turn.Limit > 0
	cannotTaint := len(need.Volumes) > 0 && !p.taint.On() && trouble.Failing()
	if limited && cannotTaint && p.passed(trouble.Since.Add(taintTime)) {
		h.work.turn.yieldUntil, h.work.turn.yieldedFor = p.Now.Add(yieldTime), trouble
		p.soon()
	}
	switch {
	case p.taint.On(), !p.passed(p.taint.InDoubtUntil):
		demand = hold.Tainted
	case p.wantsTurn, len(need.Volumes) > 0:
		demand = hold.ToTaint
	}
	h.Turns.Want(demand, p.taint.Lost)
}

// tellTaint puts the beginning and the end of each taint on the Node's record.
func (h *Healer) tellTaint(need hold.Need) {
	taint, told := h.pass.taint, &h.cases.taint
	switch {
	case taint.On():
		told.since = taint.Since
		if !told.began && len(need.Volumes) > 0 {
			told.began = true
			h.Reporter.Tainted(need.Volumes, taint.Deadline)
		}
	case !told.since.IsZero():
		h.Reporter.Untainted(h.pass.Now.Sub(told.since))
		*told = toldTaint{}
	}
}
