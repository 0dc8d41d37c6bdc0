// Command bench measures the agent beside the floor of each measurement, and prints the tables of docs/performance.md.
//
//	bench [-kills N] [-plot FILE] PART...
//
// Each time is measured in turn with its floor, in the same run. The driver is the fixture, and the trigger is fanotify
// unless a row says otherwise. Outside kind, the API server has no controllers, and its etcd is on tmpfs.
//
//   - verdict, guest: SIGKILLs of a Go daemon, to the time at which "check --watch" has its verdict. The spinning caller
//     loops on statfs while fusewatch is stopped. The guest is Debian's 6.12 on two emulated processors.
//   - deletion: to the event on a watch. The busy node alternates with the idle one in blocks of 100 kills.
//   - burst: 9 rounds. The 250 connections belong to one daemon, whose exit is part of fusewatch's time.
//   - storm: 3 rounds. Each pod has a connection of its own, and nine subPaths.
//   - reattach: 31 rounds with "remount: false". A running daemon's mount is bound to the target, as a driver's own repair would do.
//   - crowd: 9 rounds, with each container in a pod of its own.
//   - kind-repair: 15 rounds on one node, with the chart and "repair: first".
//   - kind: 11 rounds on one node, to the replacement's first write and read. The script watches for the unstage every
//     2 ms. One node needs no Lease; on a fleet, three or four more requests precede the taint.
//   - guard: 100 targets, to the moment at which a write would fail; and 15 starts of a container on an idle kind node.
//   - idle: two minutes, with the chart's health probes and a scrape every 30 s, for the agent and its helpers together.
//     Start-up lasts until every connection has been probed.
//   - status: each simulated agent answers after 100 ms. The command, the API server and the stand-in share the processors.
//   - requests: counted in the audit log, from before the kill until no request has come for 10 s.
package main
