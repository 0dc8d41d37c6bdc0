package main

import (
	"fmt"

	"github.com/fusewatch/fusewatch/test/rig"
)

// requests counts what heals cost the API server, in its audit log. The cluster has a second node, so that a taint needs a Lease.
func requests(t rig.T) {
	kind := rig.StartKind(t, 2)
	s := kind.NewScene(t, kind.Nodes[1])
	count := func(what string, f func()) {
		total, kinds := s.CountRequests(f)
		fmt.Printf("| %s | %d | %s |\n", what, total, kinds)
	}
	all := s.FillNode()
	count("Start-up of two agents", func() { kind.Install(t) })
	for _, repair := range []string{"never", "first"} {
		kind.Install(t, "config.repair="+repair, "podAnnotations.repair="+repair)
		for _, fault := range []struct {
			name    string
			tenants []rig.Tenant
		}{{"one pod on a direct volume", all[:1]}, {"one pod on a staged volume", all[1:2]}, {"100 pods on 9 volumes", all}} {
			count(fmt.Sprintf("`repair: %s`, %s", repair, fault.name), func() { s.KillAndAwait(fault.tenants, repair == "first") })
		}
	}
}
