package status

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	gorilla "github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/httpstream"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport/websocket"
)

// A port-forward's messages begin with their channel. The first of each channel holds only the port.
const (
	portForwardProtocol       = "v4.channel.k8s.io"
	dataChannel, errorChannel = 0, 1
	portLength                = 2
)

// maxReport is far above the report of a full node.
const maxReport = 16 << 20

// tunnel reaches an agent's loopback address by a port-forward. So the API server
// authorises each caller, and no firewall between it and the pods has to be opened.
type tunnel struct {
	config *rest.Config
	client rest.Interface
}

func (t tunnel) ask(ctx context.Context, agent agentPod, route Route, timeout time.Duration) (*Report, error) {
	if agent.unusable != nil {
		return nil, agent.unusable
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	report, err := t.send(ctx, agent, route)
	if deadline, _ := ctx.Deadline(); err != nil && !time.Now().Before(deadline) {
		return nil, fmt.Errorf("its agent has not answered within %v", timeout)
	}
	return report, err
}

func (t tunnel) send(ctx context.Context, agent agentPod, route Route) (*Report, error) {
	conn, err := t.open(ctx, agent)
	if err != nil {
		return nil, fmt.Errorf("cannot port-forward to its agent: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	conn.SetReadLimit(maxReport)
	if err := conn.WriteMessage(gorilla.BinaryMessage, fmt.Appendf([]byte{dataChannel}, "%s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n", route)); err != nil {
		return nil, fmt.Errorf("cannot send to its agent: %w", err)
	}
	response, err := http.ReadResponse(bufio.NewReader(&dataReader{conn: conn}), nil)
	if err != nil {
		return nil, fmt.Errorf("its agent gave no answer, as one does that is stopping: %w", err)
	}
	defer response.Body.Close()
	var report Report
	if err := Decode(response, &report); err != nil {
		return nil, fmt.Errorf("its agent: %w", err)
	}
	if report.Node == "" {
		return nil, errors.New("its agent's answer is not a report")
	}
	return &report, nil
}

func (t tunnel) open(ctx context.Context, agent agentPod) (*gorilla.Conn, error) {
	transport, holder, err := websocket.RoundTripperFor(t.config)
	if err != nil {
		return nil, err
	}
	url := t.client.Get().Namespace(agent.Namespace).Resource("pods").Name(agent.name).SubResource("portforward").Param("ports", agent.port).URL()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url.String(), nil)
	if err != nil {
		return nil, err
	}
	conn, err := websocket.Negotiate(transport, holder, request, portForwardProtocol)
	if failure, ok := errors.AsType[*httpstream.UpgradeFailureError](err); ok {
		if status, ok := errors.AsType[*apierrors.StatusError](failure.Cause); ok {
			return nil, status
		}
	}
	return conn, err
}

// Decode reads an agent's answer.
func Decode[Page any](response *http.Response, into *Page) error {
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReport))
	switch {
	case err != nil:
		return err
	case response.StatusCode != http.StatusOK:
		return fmt.Errorf("%.300s (status %d)", strings.TrimSpace(string(body)), response.StatusCode)
	default:
		return json.Unmarshal(body, into)
	}
}

// dataReader reads the data channel. It fails with whatever comes on the error channel.
type dataReader struct {
	conn interface {
		ReadMessage() (kind int, message []byte, err error)
	}
	opened [errorChannel + 1]bool
	unread []byte
}

func (r *dataReader) Read(buffer []byte) (int, error) {
	for len(r.unread) == 0 {
		_, message, err := r.conn.ReadMessage()
		if err != nil {
			return 0, err
		}
		if len(message) == 0 || message[0] > errorChannel {
			continue
		}
		channel, payload := message[0], message[1:]
		if !r.opened[channel] {
			r.opened[channel], payload = true, payload[min(len(payload), portLength):]
		}
		if channel == errorChannel && len(payload) > 0 {
			return 0, fmt.Errorf("%.300s", payload)
		}
		r.unread = payload
	}
	n := copy(buffer, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}
