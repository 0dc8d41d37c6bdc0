package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Obstacle is a pod that keeps a volume from being staged again.
type Obstacle struct {
	Pod *Pod
	Why Verdict
}

// findObstacles returns every user that will not let go of a group's volumes.
func (p *planner) findObstacles(g *group) (all []Obstacle) {
	for _, u := range g.users {
		if why := p.obstacle(u, g); why.Reason != "" {
			all = append(all, Obstacle{u.Pod, why})
		}
	}
	return all
}

// obstacle is zero for a user that is not in the way.
func (p *planner) obstacle(u *user, g *group) Verdict {
	if u.Pod.Terminating() {
		switch gone := p.goneBy(u.Pod); {
		case g.holding:
		case gone.Sub(p.Now) > MaxHold:
			return Verdict{Action: Spare, Reason: EndsSlowly, Until: gone.Add(-MaxHold)}
		case u.mounted && !p.Now.Before(gone):
			return spare(StuckTerminating)
		}
		return Verdict{}
	}
	switch grace := Grace(u.Pod, p.Config); {
	case u.alone.Action == Spare && u.alone.Reason != DriverDown && u.alone.Reason != APIRefused:
		return u.alone
	case u.Pod.PassesTaint:
		return spare(PassesTaint)
	case grace+TeardownTime > MaxHold:
		return Verdict{Action: Spare, Reason: LongGrace, Detail: fmt.Sprintf("a grace period of %v", grace)}
	default:
		return Verdict{}
	}
}

func describeObstacles(all []Obstacle) string {
	podsByWhy := map[string][]string{}
	for _, o := range all {
		podsByWhy[o.Why.String()] = append(podsByWhy[o.Why.String()], o.Pod.String())
	}
	var sentences []string
	for _, why := range slices.Sorted(maps.Keys(podsByWhy)) {
		format := "pod %s is in the way: %s"
		if len(podsByWhy[why]) > 1 {
			format = "pods %s are in the way, each because %s"
		}
		sentences = append(sentences, fmt.Sprintf(format, strings.Join(podsByWhy[why], ", "), why))
	}
	return strings.Join(sentences, "; ")
}
