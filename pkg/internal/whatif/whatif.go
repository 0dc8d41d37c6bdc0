// Package whatif asks the plan what would become of a node's pods if their daemons died. It changes nothing.
package whatif

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// parallel is how many connections are judged at once.
const parallel = 8

// Node is what a forecast goes by.
type Node struct {
	policy.Situation
	Name   string
	Client rest.Interface
	Search func(fault.Search) fault.Contents
	// Keepers names, for each of some pods, its process that has a file on a connection.
	Keepers func(fault.Device, []fault.PodUID) map[fault.PodUID]string
	// CannotSwap is set if the kernel allows no repair in place.
	CannotSwap error
}

// Forecast is what would become of one pod if one connection died, or what will if the pod is broken already.
type Forecast struct {
	policy.Case
	// Otherwise is the remedy if the repair in place fails. It is empty if there is to be none.
	Otherwise     policy.Remedy
	AlreadyBroken bool
}

// Forecasts has one for each pod and each connection that the pod uses.
func (n Node) Forecasts(ctx context.Context) ([]Forecast, error) {
	broken := n.forecast(ctx, policy.Situation.PlanAsItIs)
	maps.DeleteFunc(broken, func(_ fault.PodUID, f Forecast) bool { return !f.Faults[0].State.Lost() })
	byConnection := make([][]Forecast, len(n.Snapshot.Connections))
	var all errgroup.Group
	all.SetLimit(parallel)
	for i, conn := range n.Snapshot.Connections {
		if conn.Serving() && conn.State != fault.Dead && !conn.Plug {
			all.Go(func() error {
				byConnection[i] = n.forecastDeath(ctx, conn)
				return nil
			})
		}
	}
	if _ = all.Wait(); ctx.Err() != nil {
		return nil, fmt.Errorf("the API server has not answered the look-ups and trial removals in time: %w", ctx.Err())
	}
	forecasts := slices.Concat(byConnection...)
	for _, f := range broken {
		f.AlreadyBroken = true
		forecasts = append(forecasts, f)
	}
	return forecasts, nil
}

// forecastDeath goes on to what follows a repair, for a pod whose process would keep the dead mount.
func (n Node) forecastDeath(ctx context.Context, conn *fault.Connection) []Forecast {
	forecasts := n.forecast(ctx, func(s policy.Situation) policy.Plan { return s.PlanDeathOf(conn) })
	repaired := slices.DeleteFunc(slices.Collect(maps.Keys(forecasts)), func(key fault.PodUID) bool {
		f := forecasts[key]
		return f.Remedy() != policy.RepairedInPlace
	})
	keepers := n.Keepers(conn.Device, repaired)
	for key, c := range newTrial(n).settle(ctx, func(s policy.Situation) policy.Plan { return s.PlanAfterRepairOf(conn, keepers) }) {
		if f, forecast := forecasts[key]; forecast {
			f.Verdict, f.Unrepaired, f.Stagings, f.InTheWay = c.Verdict, c.Unrepaired, nil, nil
			forecasts[key] = f
		}
	}
	return slices.Collect(maps.Values(forecasts))
}

func (n Node) forecast(ctx context.Context, plan func(policy.Situation) policy.Plan) map[fault.PodUID]Forecast {
	t, forecasts := newTrial(n), map[fault.PodUID]Forecast{}
	for key, c := range t.settle(ctx, plan) {
		if !c.Pod.Terminating() && !c.Pod.Finished {
			forecasts[key] = Forecast{Case: *c}
			t.failRepair(key, fault.Failure{Text: "it has failed"})
		}
	}
	for key, c := range t.settle(ctx, plan) {
		if f, forecast := forecasts[key]; forecast && f.Remedy() == policy.RepairedInPlace {
			f.Otherwise = c.Remedy()
			forecasts[key] = f
		}
	}
	return forecasts
}
