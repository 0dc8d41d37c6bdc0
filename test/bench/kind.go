package main

import (
	"fmt"
	"net/http"
	"syscall"
	"time"

	"github.com/fusewatch/fusewatch/test/rig"
)

var volumeKinds = map[string]string{rig.Direct: "direct", rig.Staged: "staged"}

func replaceInKind(t rig.T) {
	const rounds = 11
	kind := rig.StartKind(t, 1)
	kind.Install(t)
	agent := rig.FindProcess(t, "/usr/local/bin/fusewatch run")
	for _, driver := range []string{rig.Direct, rig.Staged} {
		var healed, deleted rig.Comparison
		for round := range 2 * rounds {
			rig.Scope(t, func(t rig.T) {
				s := kind.NewScene(t, kind.Nodes[0])
				volume := s.Volume(driver)
				w := s.Deployment(1, rig.UsingClaim(volume))
				old := w.AwaitWorking(nil, volume)
				daemon := rig.FindProcess(t, "fixture fs -source /fixture/"+volume+" ")
				// kubelet works in cycles of up to a second; the starts are spread over one.
				time.Sleep(time.Second + time.Duration(round/2)*time.Second/rounds)
				toHeal, toDelete := &healed.Agent, &deleted.Agent
				if round%2 == 1 {
					toHeal, toDelete = &healed.Floor, &deleted.Floor
					rig.Check(t, syscall.Kill(agent, syscall.SIGSTOP))
					defer func() { rig.Check(t, syscall.Kill(agent, syscall.SIGCONT)) }()
				}
				killed := time.Now()
				rig.Check(t, syscall.Kill(daemon, syscall.SIGKILL))
				if round%2 == 1 {
					script(s, agent, old[0], driver, volume)
				}
				replacement := w.AwaitWorking(old, volume)[0]
				*toHeal = append(*toHeal, s.FirstUse(volume, replacement.UID).Sub(killed))
				*toDelete = append(*toDelete, s.Pods.Get(old[0].UID).Deleted.Sub(killed))
				if round%2 == 0 {
					s.AwaitEvent(t, s.Namespace, old[0].OwnerReferences[0].UID, "FuseHealed")
				}
			})
		}
		const beside = "the remedy scripted at the kill"
		if driver == rig.Direct {
			row("kind: kill to deletion, direct", beside, deleted, "p50 under 50 ms", deleted.Agent.Percentile(50) < 50*time.Millisecond)
		}
		row("kind: kill to data read, "+volumeKinds[driver], beside, healed, "p50 within 1.15x", ratio(healed, 50) <= 1.15)
	}
}

// script is the remedy of someone who knows the moment of the kill.
func script(s *rig.Scene, agent int, pod rig.PodHistory, driver, volume string) {
	node := "/api/v1/nodes/" + s.Node
	if driver == rig.Staged {
		s.Do(s.T, http.MethodPatch, node, `{"spec":{"taints":[{"key":"script","effect":"NoSchedule"}]}}`)
		defer s.Do(s.T, http.MethodPatch, node, `{"spec":{"taints":null}}`)
	}
	s.Do(s.T, http.MethodDelete, rig.PathOf(pod.Pod), nil)
	// The stopped agent's root is a window on the node's kubelet directory.
	record := fmt.Sprintf("/proc/%d/root%s/vol_data.json", agent, s.Staging(volume))
	for deadline := time.Now().Add(rig.Patience); rig.Exists(record) && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
}
