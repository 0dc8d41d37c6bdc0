package advice

import (
	"os"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// A step with a misspelt placeholder would be left out in silence, as one that does not suit the pod.
func TestEachReasonHasAStepAndEachPlaceholderAValue(t *testing.T) {
	values, err := os.ReadFile("values.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, reason := range policy.Reasons() {
		meaning := reason.Meaning()
		if meaning.Means == "" || len(meaning.Steps) == 0 {
			t.Errorf("%s has no meaning, or no step", reason)
		}
		for _, step := range meaning.Steps {
			for _, name := range placeholder.FindAllString(step.Do+step.OnNode+step.Command, -1) {
				if !strings.Contains(string(values), `case "`+strings.Trim(name, "<>")+`":`) {
					t.Errorf("%s of %s has no value", name, reason)
				}
			}
		}
	}
}
