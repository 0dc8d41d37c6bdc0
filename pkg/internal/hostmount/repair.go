package hostmount

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

// publication is a target that a driver has been asked to mount, and what it has said.
type publication struct {
	fault.Target
	err error
}

// repair makes all of the driver's calls first, and then all of the swaps, so that no table is read for each pod.
func repair(ctx context.Context, dir kubelet.Dir, what fault.Repair) (fault.Repaired, error) {
	result := fault.Repaired{Remounted: fault.Results{}}
	// A volume is of no use to running containers unless it can be swapped in.
	if err := CanSwap(); err != nil {
		return result, err
	}
	var published []publication
	if what.Remount != nil {
		published, result = remount(ctx, dir, *what.Remount)
	}
	published = append(published, takeFromKubelet(dir, what.Republished)...)
	maps.Copy(result.Remounted, checkPublished(ctx, dir, published))

	due := slices.DeleteFunc(slices.Clone(what.Reattaches), func(pod fault.Reattach) bool {
		return awaitsRemount(pod) && !result.Remounted.Worked(pod.Pod)
	})
	result.Reattached = reattach(ctx, dir, due)

	// A runtime may let a container follow the host though its pod has not asked for that.
	processes := sync.OnceValue(dir.ProcessesByPod)
	for _, p := range published {
		if result.Reattached.Worked(p.Pod) {
			continue
		}
		if _, err := restrictFollowers(dir, p.Target, processes); err != nil && result.Remounted.Worked(p.Pod) {
			result.Remounted[p.Pod] = fault.FailureOf(err)
		}
	}
	return result, nil
}

// takeFromKubelet does for the targets that kubelet has published what a remount does after each of its own calls.
func takeFromKubelet(dir kubelet.Dir, targets []fault.Target) (published []publication) {
	processes := sync.OnceValue(dir.ProcessesByPod)
	for _, t := range targets {
		p := publication{Target: t}
		if t.Followed {
			_, p.err = restrictFollowers(dir, t, processes)
		}
		published = append(published, p)
	}
	return published
}

func checkPublished(ctx context.Context, dir kubelet.Dir, published []publication) fault.Results {
	results, checks, asked := fault.Results{}, map[fault.PodUID]func() error{}, daemons{}
	for _, p := range published {
		if results[p.Pod] = fault.FailureOf(p.err); p.err == nil {
			checks[p.Pod] = asked.checkMounted(ctx, "NodePublishVolume", dir.TargetPath(p.Pod, p.Name))
		}
	}
	for pod, check := range checks {
		results[pod] = fault.FailureOf(check())
	}
	return results
}

func awaitsRemount(pod fault.Reattach) bool {
	return slices.ContainsFunc(pod.Swaps, func(swap fault.Swap) bool { return swap.Live == "" })
}
