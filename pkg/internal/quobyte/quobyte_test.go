package quobyte

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestBadFlagsAreNamed(t *testing.T) {
	const monitor = "--role=Monitor --driver_name=d --node_name=n --service_url=http://cache/ "
	for args, want := range map[string]string{
		monitor + "-v=2 --logtostderr":       "",
		"--driver_name=d":                    "--role",
		"-role cache":                        "--driver_name",
		"--role=monitor --driver_name=d":     "--node_name",
		monitor + "--service_url=cache:80":   "--service_url",
		monitor + "--parallel_kills=0":       "--parallel_kills",
		monitor + "--monitoring_interval=5":  "-monitoring_interval",
		monitor + "--pod_lookup_batch_sise=": "-pod_lookup_batch_sise",
	} {
		_, err := ParseFlags(strings.Fields(args), io.Discard)
		if !Invoked(strings.Fields(args)) || (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", args, err, want)
		}
	}
}

func FuzzReadRequest(f *testing.F) {
	f.Add("application/json; charset=utf-8", `{"staleMounts":[{"podUid":"u","pvNames":["v"]}],"nodeName":"n","csiDriverName":"d"}`)
	f.Add("text/plain", "null")
	f.Fuzz(func(t *testing.T, contentType, body string) {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body))
		r.Header.Set("Content-Type", contentType)
		question, status, err := readRequest(httptest.NewRecorder(), r, "d")
		if (err == nil) != (status == http.StatusOK) || err == nil && question.Driver != "d" || status >= 500 {
			t.Errorf("got %+v, %d, %v", question, status, err)
		}
	})
}
