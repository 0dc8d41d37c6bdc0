package report

import (
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func TestEachReasonHasANextStep(t *testing.T) {
	for _, reason := range policy.Reasons() {
		if meaning := reason.Meaning(); meaning.Means == "" || meaning.NextStep == "" {
			t.Errorf("%s has none", reason)
		}
	}
}
