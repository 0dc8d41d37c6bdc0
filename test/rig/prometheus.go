package rig

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
)

// Prometheus is a real one, which scrapes one agent each second.
type Prometheus struct {
	t       T
	address string
}

// StartPrometheus loads the chart's alert rules with their waiting times cut to two seconds.
func StartPrometheus(t T, target string) *Prometheus {
	t.Helper()
	dir, p := TempDir(t), &Prometheus{t, FreeAddress()}
	Write(t, dir+"/alerts.yaml", regexp.MustCompile(`for: \w+`).ReplaceAllString(Read(t, Source("deploy/chart/alerts.yaml")), "for: 2s"))
	Write(t, dir+"/config.yaml", fmt.Sprintf(`global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [alerts.yaml]
scrape_configs: [{job_name: fusewatch, static_configs: [{targets: [%q]}]}]`, target))
	server := Start(t, "prometheus", "--config.file", dir+"/config.yaml", "--storage.tsdb.path", dir+"/data", "--web.listen-address", p.address)
	server.SaveOnFailure("prometheus")
	server.Await("Server is ready")
	return p
}

// Series returns how many series a query yields.
func (p *Prometheus) Series(query string) int {
	p.t.Helper()
	status, body := Fetch("http://" + p.address + "/api/v1/query?query=" + url.QueryEscape(query))
	if status != http.StatusOK {
		p.t.Fatalf("%s: %d %s", query, status, body)
	}
	return len(Decode[struct{ Data struct{ Result []struct{} } }](p.t, []byte(body)).Data.Result)
}

// AwaitAlert waits for an alert to fire.
func (p *Prometheus) AwaitAlert(name string) {
	p.t.Helper()
	Eventually(p.t, "the alert "+name, func() bool { return p.Series(`ALERTS{alertstate="firing",alertname="`+name+`"}`) > 0 })
}

// Relay serves on loopback a page that is fetched in another way, and returns its address.
func Relay(t T, fetch func() string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, fetch()) }))
	t.Cleanup(server.Close)
	return strings.TrimPrefix(server.URL, "http://")
}
