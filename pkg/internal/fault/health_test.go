package fault

import (
	"errors"
	"testing"
	"time"
)

func TestWithoutFusectlOnlyTeardownsCanConfirmADeath(t *testing.T) {
	for name, test := range map[string]struct {
		trigger TriggerStatus
		blind   bool
	}{
		"teardowns": {TriggerStatus{Name: EBPF, Live: true, Confirms: true}, false},
		"hints":     {TriggerStatus{Name: EBPF, Live: true}, true},
		"no eBPF":   {TriggerStatus{Name: EBPF}, true},
	} {
		health := Health{Started: true, LastScan: time.Now(), Triggers: []TriggerStatus{test.trigger}}
		if err := health.Blind(time.Second); err != nil {
			t.Errorf("%s, with fusectl: %v", name, err)
		}
		health.SelfTest = errors.New("fusectl is not trusted")
		if err := health.Blind(time.Second); (err != nil) != test.blind {
			t.Errorf("%s, without fusectl: got %v, want blind to be %v", name, err, test.blind)
		}
	}
}
