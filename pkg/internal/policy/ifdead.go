package policy

import (
	"maps"
	"slices"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
)

// ifDead plans for a node on which a hung connection has died, and every wait has run out.
func (p *planner) ifDead(conn *fault.Connection) *planner {
	snapshot := *p.Snapshot
	snapshot.Surveyed = p.Now.Add(longAfter)
	dead := conn.Condition
	dead.State = fault.Dead
	snapshot.Faults, snapshot.Stagings = slices.Clone(snapshot.Faults), maps.Clone(snapshot.Stagings)
	for i, f := range snapshot.Faults {
		if f.ID == conn.ID {
			snapshot.Faults[i].Condition = dead
		}
	}
	p.breakStagings(snapshot.Stagings, conn, dead)
	situation := p.Situation
	situation.Snapshot = &snapshot
	after := newPlanner(situation)
	after.plan.Claims, after.plan.Jobs, after.plan.Searches = p.plan.Claims, p.plan.Jobs, p.plan.Searches
	after.decideAll()
	return after
}

// breakStagings adds the volumes that a connection's death would break for new pods too. It assumes that nothing unmounts the dead mount.
func (s Situation) breakStagings(stagings map[fault.Volume]fault.Staging, conn *fault.Connection, dead fault.Condition) {
	for _, use := range conn.Uses {
		staging := fault.Staging{Volume: use.Volume, Condition: dead, Pods: append(stagings[use.Volume].Pods, use.Pod)}
		switch driver := s.Config.DriverSettings.Of(use.Volume.Driver); {
		case slices.Contains(conn.Staged, use.Volume) && driver.Restores != profile.RestoresDead:
			staging.Supply = fault.DeadShared
		case driver.KeepsMount():
			staging.Supply, staging.DriversOwn = fault.Retained, true
		default:
			continue
		}
		stagings[use.Volume] = staging
	}
}

// The plans below are for the preflight. Each assumes that dry run is off, that every wait has run out, and that no driver has repaired anything.

// PlanAsItIs is for the pods that are broken already.
func (s Situation) PlanAsItIs() Plan {
	snapshot := *s.Snapshot
	snapshot.Surveyed = s.Now.Add(longAfter)
	return s.planSwitchedOn(&snapshot)
}

// PlanDeathOf is for a node on which only one connection is dead, and the host has started its own daemon again.
func (s Situation) PlanDeathOf(conn *fault.Connection) Plan {
	dead, finder := *conn, newPlanner(s)
	dead.Condition = s.deathOf(conn)
	snapshot := s.snapshotWithOnly(&dead)
	for _, use := range slices.Concat(conn.Uses, finder.hostPathUses(conn)) {
		snapshot.Faults = append(snapshot.Faults, fault.Fault{Use: use, Condition: dead.Condition, Where: fault.OnHost, Supply: fault.Fresh, HostPoints: conn.HostMounts})
	}
	// A sidecar's connection is no mount that the driver keeps.
	if len(conn.Staged)+len(conn.HostMounts) > 0 || conn.ServesSeveralPods() {
		s.breakStagings(snapshot.Stagings, conn, dead.Condition)
	}
	plan := s.planSwitchedOn(snapshot)
	maps.Copy(plan.Claims, finder.plan.Claims)
	return plan
}

// PlanAfterRepairOf is for the time after that death's repair. keepers names, by pod, a process that would keep the dead mount.
func (s Situation) PlanAfterRepairOf(conn *fault.Connection, keepers map[fault.PodUID]string) Plan {
	snapshot, dead := s.snapshotWithOnly(conn), s.deathOf(conn)
	for _, use := range slices.Concat(conn.Uses, newPlanner(s).hostPathUses(conn)) {
		if use.Path = ""; keepers[use.Pod] != "" {
			snapshot.Faults = append(snapshot.Faults, fault.Fault{
				Use: use, Condition: dead, Where: fault.InContainer, Supply: fault.Fresh, HostPoints: conn.HostMounts, Kept: fault.Kept{By: keepers[use.Pod], Since: dead.Noticed},
			})
		}
	}
	return s.planSwitchedOn(snapshot)
}

func (s Situation) deathOf(conn *fault.Connection) fault.Condition {
	return fault.Condition{ID: conn.ID, Device: conn.Device, Daemon: conn.Daemon, State: fault.Dead, Began: s.Now, Noticed: s.Now.Add(-longAfter)}
}

func (s Situation) snapshotWithOnly(conn *fault.Connection) *fault.Snapshot {
	snapshot := &fault.Snapshot{
		Connections: []*fault.Connection{conn}, Stagings: map[fault.Volume]fault.Staging{}, HostMounts: map[string]fault.State{}, Drivers: s.Snapshot.Drivers,
		Surveyed: s.Now, SeesContainers: s.Snapshot.SeesContainers, Containers: fault.Containers{Running: s.Snapshot.Containers.Running},
	}
	for _, point := range conn.HostMounts {
		snapshot.HostMounts[point] = fault.Healthy
	}
	return snapshot
}

func (s Situation) planSwitchedOn(snapshot *fault.Snapshot) Plan {
	switchedOn := *s.Config
	switchedOn.DryRun = false
	s.Snapshot, s.Config = snapshot, &switchedOn
	return s.Plan()
}

// hostPathUses names, for each pod that has a connection from the host, the first hostPath volume that lies in it.
func (p *planner) hostPathUses(conn *fault.Connection) (uses []fault.Use) {
	for _, key := range conn.HostUsers {
		pod := p.Pods.Get(key)
		if pod == nil || !conn.ServesOnlyHostPaths() {
			continue
		}
		for _, volume := range pod.Volumes {
			if source := p.sourceOf(pod, volume).Value; pointAbove(source.HostPath, conn.HostMounts) != "" && volume.hasConsumer() {
				uses = append(uses, fault.Use{Pod: key, Kind: fault.HostPath, Name: source.Name})
				break
			}
		}
	}
	return uses
}
