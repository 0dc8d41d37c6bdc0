package rig

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Fault is what the proxy does with a request instead of passing it on.
type Fault func(exchange)

// exchange is a request whose body has been read, without which the server would not notice its client leave.
type exchange struct {
	proxy   *Proxy
	answer  http.ResponseWriter
	request *http.Request
	body    []byte
	lifted  <-chan struct{}
}

// copy returns the request, no longer tied to its client.
func (e exchange) copy() *http.Request {
	request := e.request.Clone(context.Background())
	request.Body = io.NopCloser(bytes.NewReader(e.body))
	return request
}

// commit sends the request to the API server, and returns the status that its client never learns.
func (e exchange) commit() int {
	answer := httptest.NewRecorder()
	e.proxy.forward.ServeHTTP(answer, e.copy())
	return answer.Code
}

// hang says nothing until the client gives up or the fault is lifted, and then drops the connection.
func (e exchange) hang() {
	select {
	case <-e.request.Context().Done():
	case <-e.lifted:
	}
	panic(http.ErrAbortHandler)
}

// Latency passes a request on after a delay, even if its client has given up by then.
func Latency(delay time.Duration) Fault {
	return func(e exchange) {
		time.Sleep(delay)
		request := e.copy()
		if request.Method == http.MethodGet {
			request = request.WithContext(e.request.Context())
		}
		e.proxy.forward.ServeHTTP(e.answer, request)
	}
}

// Refusal answers with a Status object. As from a real API server, a webhook's
// denial is a 400 with no reason, and a webhook that is down is a 500.
func Refusal(code int) Fault {
	return func(e exchange) {
		status := apierrors.NewGenericServerResponse(code, e.request.Method, schema.GroupResource{}, "", "", 0, false).Status()
		status.APIVersion, status.Kind, status.Message, status.Details = "v1", "Status", "refused by the test", nil
		switch code {
		case http.StatusBadRequest:
			status.Reason, status.Message = "", `admission webhook "policy.test" denied the request: refused by the test`
		case http.StatusInternalServerError:
			status.Message = `Internal error occurred: failed calling webhook "policy.test": refused by the test`
		}
		e.answer.Header().Set("Content-Type", "application/json")
		e.answer.WriteHeader(code)
		_ = json.NewEncoder(e.answer).Encode(status)
	}
}

// NoAnswer neither carries a request out nor answers it.
func NoAnswer() Fault { return exchange.hang }

// LostAnswer carries a write out at once, and never answers it.
func LostAnswer() Fault {
	return func(e exchange) {
		e.commit()
		e.hang()
	}
}

// CommitAfter drops the client's connection at once, and carries its write out after a delay.
func CommitAfter(delay time.Duration) Fault {
	return func(e exchange) {
		time.AfterFunc(delay, func() { e.commit() })
		panic(http.ErrAbortHandler)
	}
}

// LateCommit never answers a write, and once its client has given up keeps it for CommitLateWrites.
func LateCommit() Fault {
	return func(e exchange) {
		defer e.proxy.late.Add(e)
		e.hang()
	}
}

// LateWrites returns how many writes LateCommit has kept.
func (p *Proxy) LateWrites() int { return len(p.late.All()) }

// CommitLateWrites carries out the writes that LateCommit has kept, in order, and returns their statuses.
func (p *Proxy) CommitLateWrites() (statuses []int) {
	for _, e := range p.late.All() {
		statuses = append(statuses, e.commit())
	}
	return statuses
}

// EmptyOK answers a write as if it had worked, and changes nothing.
func EmptyOK() Fault {
	return func(e exchange) {
		request := e.copy()
		if request.Method == http.MethodDelete {
			// The API server ignores the query of a DELETE that has a body.
			request.Method, request.Body, request.ContentLength = http.MethodGet, http.NoBody, 0
		} else {
			query := request.URL.Query()
			query.Set("dryRun", "All")
			request.URL.RawQuery = query.Encode()
		}
		e.proxy.forward.ServeHTTP(e.answer, request)
	}
}
