package hold

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
)

func TestARequestThatTimesOutIsAFailure(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer server.Close()
	client, err := pods.NewClient(&rest.Config{Host: server.URL}, server.Client())
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := release(ctx, client, "node"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a release with no answer gave %v", err)
	}
	if err := New(client, Fleet{}, "node", nil, slog.New(slog.DiscardHandler)).level(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a hold with no answer gave %v", err)
	}
}
