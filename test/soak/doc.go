// Package soak is a seeded chaos run, and the checker that judges it. The checker
// knows only what the run did, and what the API server, /proc and the node's disk show.
//
// A pod works if a daemon answers statfs in its container, and on the file that its app keeps open. The checker looks
// at a workload about every 150 ms while it waits for it, and at the disk every 250 ms. It waits 4 minutes for what is
// owed, which outlasts kubelet's longest back-off for a volume. A seed fixes the faults and their order, not their timing.
//
// Agents are killed, doubled and rebooted only in the first part of a run. One agent sees the rest through, so that a
// leak shows. A reboot kills a kind node's processes and mounts, but not its kernel, so no unwritten data is lost.
//
// # Allowances
//
//   - The agent may grow by 4 descriptors, 12 threads, and a quarter of its memory plus 4 MiB. The descriptor that it
//     keeps for each of the machine's current FUSE connections is not counted.
//   - A replacement that never worked may be deleted if its volume's daemon is shared: it may have landed on the dead mount.
//   - A pod may be seen to work up to 1 s after the Event that says so. A repaired pod may work later still if none of its
//     containers ran broken meanwhile, as when one has crashed and waits for its restart.
//   - A missing outcome is not counted, since an agent may be killed before its Event is written.
//   - With stages-nothing, healing is owed only if all of the volume's pods are replaceable; the others must be told.
//     The run kills daemons before the agent can know that the driver needs no staging mount.
//   - A repair is no longer owed if repair becomes "never" within 15 s of the death.
//   - Mounts that go in a reboot do not count as detached.
//   - A mount that a driver puts on top of a dead one reaches containers through the kernel. Neither its rights nor the
//     mount beneath it are counted.
//
// # What the run avoids
//
//   - The quirk keeps-descriptor: its daemon's end is a hang, which would hold the checker too.
//   - The quirks renews-at-detach, publishes-link, removes-target and repairs-slowly, repairs-on-top for a shared daemon,
//     a driver's own mount, and a daemon that cannot start: the checker has no rules for them.
//   - In a run of fewer than 1,000 faults on a bare API server, quirks that take more than about 10 s to heal.
//   - Deaths that need the taint, once one agent has tainted the node for 3 minutes: its budget would run out. They
//     become deaths of direct volumes. Under running containers such deaths come in waves, or the taint would never go.
//   - JuiceFS's wait of 30 s on a bare API server, where it is 3 s: each new agent begins the wait anew.
//   - The guard's limits: a container that starts on a bare directory while the node has no agent, or in less than
//     250 ms, or that is annotated "report"; and other work on the machine.
//   - A read-only container that crashes: the fixture's app cannot tell that from a dead mount.
//   - A pod annotated "report" on a driver that cannot unpublish a dead mount: it never ends.
//   - A pod that may not be replaced, on a daemon that the driver shares without staging: no call renews that daemon.
//   - A 403 for Events: the agent drops those.
//   - A restart of kubelet while the run removes a staged volume's pods: kubelet may then never unstage the volume.
//   - A reboot before the run has killed a new pod's daemon: there would be none to kill.
package soak
