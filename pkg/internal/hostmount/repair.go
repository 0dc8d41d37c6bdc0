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
	result := fault.Repaired{Remounted: map[fault.PodUID]fault.Failure{}}
	// A volume is of no use to running containers unless it can be swapped in.
	if err := canSwap(); err != nil {
		return result, err
	}
	var published []publication
	if what.Remount != nil {
		published, result = remount(ctx, dir, *what.Remount)
	}
	for _, t := range what.Republished {
		p := publication{Target: t}
		if t.Followed {
			_, p.err = restrictFollowers(dir, t, dir.ProcessesByPod)
		}
		published = append(published, p)
	}
	maps.Copy(result.Remounted, checkPublished(ctx, dir, published))

	due := slices.DeleteFunc(slices.Clone(what.Reattaches), func(pod fault.Reattach) bool {
		return awaitsRemount(pod) && !worked(result.Remounted, pod.Pod)
	})
	result.Reattached = reattach(ctx, dir, due)

	// A runtime may let a container follow the host though its pod has not asked for that.
	processes := sync.OnceValue(dir.ProcessesByPod)
	for _, p := range published {
		if worked(result.Reattached, p.Pod) {
			continue
		}
		if _, err := restrictFollowers(dir, p.Target, processes); err != nil && worked(result.Remounted, p.Pod) {
			result.Remounted[p.Pod] = fault.FailureOf(err)
		}
	}
	return result, nil
}

func checkPublished(ctx context.Context, dir kubelet.Dir, published []publication) map[fault.PodUID]fault.Failure {
	results, checks, asked := map[fault.PodUID]fault.Failure{}, map[fault.PodUID]func() error{}, daemons{}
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

func worked(results map[fault.PodUID]fault.Failure, pod fault.PodUID) bool {
	failure, tried := results[pod]
	return tried && failure.Text == ""
}
