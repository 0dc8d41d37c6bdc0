package hold

import (
	"context"
	"errors"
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
	for _, on := range []bool{true, false} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		if err := setTaint(ctx, client, "node", on); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("setting the taint to %v with no answer gave %v", on, err)
		}
		cancel()
	}
}
