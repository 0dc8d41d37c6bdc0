package report

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func TestADriversCountersAreZeroInTheFirstScrapeThatShowsIt(t *testing.T) {
	var driver string
	handler := NewMetrics().Handler("test", func() Status {
		use := fault.Use{Pod: "pod", Kind: fault.CSI, Volume: fault.Volume{Driver: driver}}
		return Status{Snapshot: &fault.Snapshot{Connections: []*fault.Connection{{Condition: fault.Condition{State: fault.Healthy}, Uses: []fault.Use{use}}}}}
	})
	// Collectors run side by side, so one scrape could pass by luck.
	for i := range 30 {
		driver = fmt.Sprint("driver-", i)
		page := httptest.NewRecorder()
		handler.ServeHTTP(page, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
		for _, series := range []string{`fusewatch_actions_total{action="deleted"`, `fusewatch_deaths_total{cause="` + string(fault.Unexplained) + `"`} {
			if want := fmt.Sprintf("%s,driver=%q} 0\n", series, driver); !strings.Contains(page.Body.String(), want) {
				t.Fatalf("the scrape lacks %s", want)
			}
		}
	}
}
