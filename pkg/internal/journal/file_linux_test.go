package journal

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"
)

// The file has every field of version 1, and never changes.
func stored(t testing.TB) []byte {
	text, err := os.ReadFile("testdata/version-1.json")
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestAStoredJournalOpensWhole(t *testing.T) {
	var want bytes.Buffer
	if err := json.Compact(&want, stored(t)); err != nil {
		t.Fatal(err)
	}
	j, err := parse(bytes.NewReader(stored(t)), "first")
	if got, _ := json.Marshal(j); err != nil || string(got) != want.String() {
		t.Errorf("got %s (%v)\nwant %s", got, err, &want)
	}
}

func TestARebootEndsWhatIsAboutMountsAndProcesses(t *testing.T) {
	j, err := parse(bytes.NewReader(stored(t)), "second")
	if err != nil || len(j.Volumes) == 0 || !j.Tainted || len(j.Rounds) == 0 || len(j.History) == 0 || len(j.Restages)+len(j.Bared)+len(j.Incidents)+len(j.Deaths) > 0 {
		t.Errorf("got %+v (%v)", j, err)
	}
}

func FuzzAJournalIsTakenWholeOrNotAtAll(f *testing.F) {
	for _, seed := range []string{string(stored(f)), string(stored(f)[:300]), "", "null", `{"version":2,"tainted":true}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		j, err := parse(strings.NewReader(text), "first")
		if got, _ := json.Marshal(j); err != nil && string(got) != `{"version":0,"boot":""}` {
			t.Errorf("%v, and yet %s", err, got)
		}
	})
}
