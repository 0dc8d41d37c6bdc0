package cli

import (
	"fmt"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/status"
)

func TestThousandsOfPodsFitOnAScreenAndHideNoOther(t *testing.T) {
	var result status.Cluster
	add := func(name string, outlook status.Outlook) {
		w := status.Workload{Namespace: "team", Kind: "Deployment", Name: name, Outlook: outlook}
		for i := range 5 {
			w.Pods = append(w.Pods, status.Member{UID: fmt.Sprint(name, "-", i)})
		}
		result.Workloads = append(result.Workloads, w)
	}
	add("notebook\x1b[2J", status.Outlook{Remedy: policy.NoRemedy, Reason: policy.LocalData, NeedsAttention: true})
	for i := range 998 {
		add(fmt.Sprint("web-", i), status.Outlook{Remedy: policy.Replaced})
	}
	add("database", status.Outlook{Remedy: policy.RepairedInPlace})

	var out strings.Builder
	if err := (&statusCommand{Query: status.Query{Route: status.WhatIf}, output: "table"}).print(&out, &result); err != nil {
		t.Fatal(err)
	}
	rest := out.String()
	for _, want := range []string{"need attention", "notebook", "web-0", "993 more", " 4965 ", "database", "4990 would be replaced, 0 restarted and 5 repaired"} {
		var found bool
		if _, rest, found = strings.Cut(rest, want); !found {
			t.Fatalf("%q is missing, or out of order, in:\n%s", want, &out)
		}
	}
	if strings.Count(out.String(), "\n") > 24 || strings.Contains(out.String(), "\x1b") {
		t.Errorf("the table is:\n%q", &out)
	}
}
