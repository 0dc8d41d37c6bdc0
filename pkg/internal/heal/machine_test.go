package heal

import (
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func TestTheTransitionsOfARestage(t *testing.T) {
	const dead, bare = fault.DeadShared, fault.Bare
	for name, c := range map[string]struct {
		from  phase
		facts restageFacts
		want  phase
	}{
		"the gate is shut":                        {idle, restageFacts{}, idle},
		"the gate opens":                          {idle, restageFacts{standing: admitted}, tainting},
		"the gate opens for another round":        {failed, restageFacts{standing: admitted}, tainting},
		"another agent's taint lasts":             {following, restageFacts{taint: foreignTaint}, following},
		"its hold is taken over":                  {following, restageFacts{standing: admitted, taint: foreignTaint}, tainting},
		"it ends its hold":                        {following, restageFacts{touched: true}, halted},
		"its hold runs out":                       {following, restageFacts{taint: foreignTaint, overdue: true, touched: true}, plugging},
		"its hold was for another volume":         {following, restageFacts{taint: foreignTaint, overdue: true}, idle},
		"the taint is not read back":              {tainting, restageFacts{standing: admitted, taint: foreignTaint}, tainting},
		"the taint is read back":                  {tainting, restageFacts{standing: admitted, taint: ownTaint}, removing},
		"the gate shuts before the taint is on":   {tainting, restageFacts{taint: ownTaint}, halted},
		"users are left":                          {removing, restageFacts{standing: admitted}, removing},
		"the last user has gone":                  {removing, restageFacts{standing: admitted, vacant: true}, unmounting},
		"a pause":                                 {removing, restageFacts{}, plugging},
		"the deadline":                            {retrying, restageFacts{vacant: true}, plugging},
		"kubelet still has its turn":              {unmounting, restageFacts{standing: admitted, vacant: true, supply: dead, mayClear: true}, unmounting},
		"the dead mount stays":                    {unmounting, restageFacts{standing: admitted, vacant: true, supply: dead, overdue: true, mayClear: true}, clearing},
		"it stays, and may not be cleared":        {unmounting, restageFacts{standing: admitted, vacant: true, supply: dead, overdue: true}, unmounting},
		"the supply is unknown":                   {unmounting, restageFacts{standing: admitted, vacant: true, overdue: true, mayClear: true}, unmounting},
		"a pod lands before the clear":            {clearing, restageFacts{standing: admitted, supply: dead}, removing},
		"the clear has had no effect":             {clearing, restageFacts{standing: admitted, vacant: true, supply: dead}, clearing},
		"the clear has worked":                    {clearing, restageFacts{standing: admitted, vacant: true, supply: bare}, retrying},
		"another dead mount was beneath":          {retrying, restageFacts{standing: admitted, vacant: true, supply: dead, kubeletDone: true}, unmounting},
		"kubelet is still trying":                 {retrying, restageFacts{standing: admitted, vacant: true, supply: bare}, retrying},
		"kubelet has finished without its record": {retrying, restageFacts{standing: admitted, vacant: true, supply: bare, kubeletDone: true}, done},
		"the volume is unstaged":                  {removing, restageFacts{standing: healed}, done},
		"the path is still bare":                  {plugging, restageFacts{}, plugging},
		"the path is plugged":                     {plugging, restageFacts{safeToRelease: true}, halted},
		"the path cannot be plugged":              {plugging, restageFacts{overdue: true}, halted},
	} {
		if got := c.facts.next(c.from, halted); got != c.want {
			t.Errorf("%s: %s leads to %s, want %s", name, c.from, got, c.want)
		}
	}
}

func TestTheTransitionsOfARemount(t *testing.T) {
	for name, c := range map[string]struct {
		from  phase
		facts remountFacts
		want  phase
	}{
		"the gate opens":                         {idle, remountFacts{admitted: true}, reading},
		"the gate shuts at once":                 {idle, remountFacts{}, halted},
		"the look-ups are under way":             {reading, remountFacts{admitted: true, waiting: true, untainted: true}, reading},
		"the plan drops it meanwhile":            {reading, remountFacts{waiting: true}, halted},
		"a look-up fails":                        {reading, remountFacts{admitted: true, failed: true, untainted: true, mayBeBare: true}, checking},
		"it needs no taint":                      {reading, remountFacts{admitted: true}, calling},
		"it needs the taint":                     {reading, remountFacts{admitted: true, untainted: true}, tainting},
		"the taint is not read back":             {tainting, remountFacts{admitted: true, untainted: true}, tainting},
		"the taint is read back":                 {tainting, remountFacts{admitted: true}, calling},
		"it is read back at the last moment":     {tainting, remountFacts{admitted: true, overdue: true}, calling},
		"the node cannot be tainted":             {tainting, remountFacts{admitted: true, untainted: true, overdue: true}, checking},
		"the gate shuts though the taint is on":  {tainting, remountFacts{}, halted},
		"the helper outlasts the plan":           {calling, remountFacts{waiting: true}, calling},
		"the helper has finished":                {calling, remountFacts{}, checking},
		"it has failed to publish":               {calling, remountFacts{admitted: true, failed: true}, checking},
		"it has failed to stage":                 {calling, remountFacts{failed: true, mayBeBare: true}, plugging},
		"the path may still be bare":             {plugging, remountFacts{failed: true, mayBeBare: true}, plugging},
		"the path is plugged":                    {plugging, remountFacts{failed: true}, checking},
		"the path cannot be plugged":             {plugging, remountFacts{failed: true, mayBeBare: true, overdue: true}, checking},
		"the result is awaited, plan or no plan": {checking, remountFacts{}, checking},
		"one that is halted stays so":            {halted, remountFacts{admitted: true}, halted},
	} {
		if got := c.facts.next(c.from); got != c.want {
			t.Errorf("%s: %s leads to %s, want %s", name, c.from, got, c.want)
		}
	}
}

func TestTheTransitionsOfATeardown(t *testing.T) {
	const dead, empty, plug = fault.DeadMount, fault.EmptyTarget, fault.TargetPlug
	for name, c := range map[string]struct {
		from  phase
		facts teardownFacts
		want  phase
	}{
		"kubelet goes first":                 {idle, teardownFacts{first: dead}, unmounting},
		"kubelet still has its turn":         {unmounting, teardownFacts{first: dead}, unmounting},
		"a dead mount stays":                 {unmounting, teardownFacts{dead, true}, clearing},
		"an empty target stays":              {unmounting, teardownFacts{empty, true}, retrying},
		"an earlier agent's plug stays":      {unmounting, teardownFacts{plug, true}, plugged},
		"the clear has worked":               {clearing, teardownFacts{first: empty}, retrying},
		"the clear does not work":            {clearing, teardownFacts{dead, true}, failed},
		"the driver fails with no mount too": {retrying, teardownFacts{empty, true}, plugging},
		"the plug is on":                     {plugging, teardownFacts{first: plug}, plugged},
		"the plug does not work":             {plugging, teardownFacts{empty, true}, failed},
		"the driver does not take the plug":  {plugged, teardownFacts{plug, true}, unplugging},
		"the driver takes it, and fails":     {plugged, teardownFacts{empty, true}, unplugging},
		"the plug is off":                    {unplugging, teardownFacts{first: empty}, failed},
		"a failure is left alone for a time": {failed, teardownFacts{first: dead}, failed},
		"and then tried again":               {failed, teardownFacts{dead, true}, unmounting},
	} {
		if got := c.facts.next(c.from); got != c.want {
			t.Errorf("%s: %s leads to %s, want %s", name, c.from, got, c.want)
		}
	}
}
