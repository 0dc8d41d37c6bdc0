package status

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"testing"
	"unicode/utf8"
)

func FuzzDecode(f *testing.F) {
	const report = `{"node":"n","version":"9","later":1,"pods":[{"name":"p","since":"2026-01-02T03:04:05+01:00","blocks":["a/b"]}]}`
	f.Add(http.StatusOK, []byte(report))
	f.Add(http.StatusOK, []byte(report[:40]))
	f.Add(http.StatusServiceUnavailable, []byte(report))
	f.Add(http.StatusBadGateway, bytes.Repeat([]byte("<html>"), 100))
	f.Fuzz(func(t *testing.T, code int, body []byte) {
		decode := func(body []byte) (report Report, err error) {
			err = Decode(&http.Response{StatusCode: code, Body: io.NopCloser(bytes.NewReader(body))}, &report)
			return report, err
		}
		got, err := decode(body)
		switch {
		case code != http.StatusOK:
			if err == nil || got.Node != "" || utf8.RuneCountInString(err.Error()) > 400 {
				t.Errorf("status %d gave %+v and %v, want only a short error", code, got, err)
			}
		case err == nil:
			// The command prints as JSON what it has taken from the agents.
			printed, err := json.Marshal(got)
			if err != nil || !json.Valid(body) {
				t.Fatalf("%q was taken, and printing it gave %v", body, err)
			}
			again, err := decode(printed)
			if reprinted, _ := json.Marshal(again); err != nil || !bytes.Equal(reprinted, printed) {
				t.Errorf("%s became %s, %v", printed, reprinted, err)
			}
		}
	})
}
