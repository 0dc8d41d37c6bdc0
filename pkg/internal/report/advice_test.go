package report

import (
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func TestEachReasonHasANextStep(t *testing.T) {
	for _, reason := range policy.Reasons() {
		if advices[reason].cure == "" {
			t.Errorf("%s has none", reason)
		}
	}
}
