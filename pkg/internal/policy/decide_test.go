package policy

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

var death = time.Unix(1000, 0)

func ailment(driver string, state fault.State) Ailment {
	return Ailment{Source: Source{Kind: fault.CSI, Volume: fault.Volume{Driver: driver}}, Connection: &fault.Connection{State: state, Noticed: death}}
}

func TestDecide(t *testing.T) {
	set, job := Owner{APIVersion: "apps/v1", Kind: "ReplicaSet"}, Owner{APIVersion: "batch/v1", Kind: "Job"}
	plain, juice, hung, excluded := ailment("d", fault.Dead), ailment("csi.juicefs.com", fault.Dead), ailment("d", fault.Hung), ailment("x", fault.Dead)
	cfg := config.Default()
	cfg.Drivers.Exclude = []string{"x"}
	for name, c := range map[string]struct {
		Case
		seenAfter time.Duration
		want      Reason
	}{
		"a dead volume":                         {Case{&Pod{Owner: set}, []Ailment{plain}, 0}, -time.Hour, MountDead},
		"a hung one":                            {Case{&Pod{Owner: set}, []Ailment{hung}, 0}, time.Hour, NotDead},
		"a hung one and a dead one":             {Case{&Pod{Owner: set}, []Ailment{hung, plain}, 0}, 0, MountDead},
		"an excluded one and a dead one":        {Case{&Pod{Owner: set}, []Ailment{excluded, plain}, 0}, 0, MountDead},
		"a dead one and a plain directory":      {Case{&Pod{Owner: set}, []Ailment{plain, {}}, 0}, 0, PlainDirectory},
		"no look since the driver's wait":       {Case{&Pod{Owner: set}, []Ailment{juice}, 0}, 29 * time.Second, DriverRepair},
		"a look after the driver's wait":        {Case{&Pod{Owner: set}, []Ailment{juice}, 0}, 30 * time.Second, MountDead},
		"only one of two can be repaired":       {Case{&Pod{Owner: set}, []Ailment{juice, plain}, 0}, 0, MountDead},
		"a Job that may be finishing":           {Case{&Pod{Owner: job, RunsToCompletion: true}, []Ailment{plain}, JobIgnoresDisruption}, 9 * time.Second, MayFinish},
		"a Job that is still running":           {Case{&Pod{Owner: job, RunsToCompletion: true}, []Ailment{plain}, JobIgnoresDisruption}, 10 * time.Second, MountDead},
		"a Job that has not started":            {Case{&Pod{Owner: job, RunsToCompletion: true, Pending: true}, []Ailment{plain}, JobIgnoresDisruption}, 0, MountDead},
		"a Job whose policy is not yet known":   {Case{&Pod{Owner: job}, []Ailment{plain}, JobUnknown}, 0, LookingUp},
		"a ReplicationController":               {Case{&Pod{Owner: Owner{APIVersion: "v1", Kind: "ReplicationController"}}, []Ailment{plain}, 0}, 0, MountDead},
		"an opted-in pod on an excluded driver": {Case{&Pod{Annotation: AnnotationDelete}, []Ailment{excluded}, 0}, 0, DriverExcluded},
	} {
		if got := Decide(c.Case, cfg, death.Add(c.seenAfter)); got.Reason != c.want || (got.Action == Delete) != (c.want == MountDead) {
			t.Errorf("%s: got %+v, want %s", name, got, c.want)
		}
	}
}

func TestRestageWaitsForTerminatingUsersWithinLimits(t *testing.T) {
	living := User{Pod: &Pod{Grace: 30 * time.Second}, Verdict: Verdict{Action: Delete}}
	for graceLeft, want := range map[time.Duration]Verdict{
		time.Second:      {Action: Delete, Until: death.Add(time.Minute)},
		80 * time.Second: {Action: Delete, Until: death.Add(110 * time.Second)},
		5 * time.Minute:  {Action: Wait, Until: death.Add(210 * time.Second)},
		-time.Minute:     {Action: Spare},
	} {
		volume := Volume{
			Staging: fault.Staging{DriverUp: true, Connection: &fault.Connection{}}, Budget: time.Hour,
			Users: []User{living, {Pod: &Pod{Deadline: death.Add(graceLeft)}, Mounted: true}},
		}
		if got := Restage(volume, config.Default(), death); got.Action != want.Action || !got.Until.Equal(want.Until) {
			t.Errorf("with %v of grace left: got %+v, want %+v", graceLeft, got, want)
		}
	}
}
