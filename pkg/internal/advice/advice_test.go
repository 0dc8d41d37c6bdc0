package advice

import (
	_ "embed"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

//go:embed values.go
var values string

// A step with a misspelt placeholder would be left out in silence, as one that does not suit the pod.
func TestEachReasonHasAStepAndEachPlaceholderAValue(t *testing.T) {
	for _, reason := range policy.Reasons() {
		meaning := reason.Meaning()
		if meaning.Means == "" || len(meaning.Steps) == 0 {
			t.Errorf("%s has no meaning, or no step", reason)
		}
		for _, step := range meaning.Steps {
			for _, name := range placeholder.FindAllString(step.Do+step.OnNode+step.Command, -1) {
				if !strings.Contains(values, `case "`+strings.Trim(name, "<>")+`":`) {
					t.Errorf("%s of %s has no value", name, reason)
				}
			}
		}
	}
}
