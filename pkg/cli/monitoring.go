//go:build linux

package cli

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/bare"
	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/detect"
	"github.com/fusewatch/fusewatch/pkg/internal/heal"
	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
)

// monitoring answers for the agent's health.
type monitoring struct {
	detector     *detect.Detector
	pods         heal.Pods
	holder       *hold.Holder
	config       *config.Source
	scanInterval time.Duration
	office       *office
}

func (m monitoring) routes(metrics *report.Metrics) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics.Handler(buildVersion(), m.status))
	mux.Handle("GET /readyz", verdictOf(m.ready))
	// A restart helps a scan that is stuck, but not an API server that is away.
	mux.Handle("GET /healthz", verdictOf(func() error { return m.detector.Health().Stalled(m.scanInterval) }))
	return mux
}

func (m monitoring) ready() error {
	if err := m.detector.Health().Blind(m.scanInterval); err != nil {
		return err
	}
	if !m.pods.Synced() {
		return errors.New("the node's pods have not been listed yet: check the API server's address and the agent's RBAC")
	}
	if trouble := m.pods.Trouble(); trouble.Failing() {
		return fmt.Errorf("the watch on the node's pods has ended and cannot be opened again, so new pods are missed: %s", trouble.Error)
	}
	return nil
}

func (m monitoring) status() report.Status {
	return report.Status{
		Snapshot: m.detector.Snapshot(), Health: m.detector.Health(), Ready: m.ready() == nil,
		DryRun: m.config.Current().DryRun, ConfigValid: m.config.Valid(), HeldSince: m.holder.Status().Since,
		WaitingSince: m.office.waitingSince(), Stranded: len(bare.Stranded(m.office.dir)),
	}
}

func verdictOf(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}
