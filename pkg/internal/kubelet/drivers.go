package kubelet

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// Driver is what a CSI driver says of itself.
type Driver struct {
	Name   string
	Socket string // its registration socket
	Stages bool
}

// RegistrationSockets lists the sockets through which plugins register with kubelet.
func (d Dir) RegistrationSockets() []string {
	var sockets []string
	for _, name := range names(d.join("plugins_registry")) {
		sockets = append(sockets, d.join("plugins_registry", name))
	}
	return sockets
}

// ConventionalSocket returns the registration socket that most drivers use.
func (d Dir) ConventionalSocket(driver string) string {
	return d.join("plugins_registry", driver+"-reg.sock")
}

// Accepts reports whether a socket accepts connections. It does not block.
func Accepts(socket string) bool {
	conn, err := dial(context.Background(), socket)
	if err != nil {
		return false
	}
	_ = conn.Close()
	return true
}

// dial goes through /proc, since a socket's address has room for only 107 bytes.
func dial(ctx context.Context, socket string) (net.Conn, error) {
	cut := strings.LastIndexByte(socket, '/') + 1
	dir, err := os.Open(socket[:cut])
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	dialer := net.Dialer{Timeout: time.Second}
	return dialer.DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socket[cut:]))
}

// AskDriver asks the plugin behind a registration socket for its name and
// whether it stages, with two of the read-only calls that kubelet makes. The
// result is zero for a plugin that is not a CSI driver.
func AskDriver(ctx context.Context, socket string) (Driver, error) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	info, err := call(ctx, socket, "pluginregistration.Registration/GetInfo")
	if err != nil {
		return Driver{}, err
	}
	text := func(number protowire.Number) string { return string(bytes.Join(fields(info, number), nil)) }
	if text(1) != "CSIPlugin" {
		return Driver{}, nil
	}
	driver, endpoint := Driver{Name: text(2), Socket: socket}, text(3)
	if endpoint == "" {
		endpoint = socket
	}
	capabilities, err := call(ctx, endpoint, "csi.v1.Node/NodeGetCapabilities")
	if err != nil {
		return Driver{}, err
	}
	const stageUnstageVolume = "\x01"
	for _, capability := range fields(capabilities, 1) {
		for _, rpc := range fields(capability, 1) {
			driver.Stages = driver.Stages || slices.ContainsFunc(fields(rpc, 1), func(v []byte) bool { return string(v) == stageUnstageVolume })
		}
	}
	return driver, nil
}

// call makes a gRPC call with an empty request. Doing so over net/http keeps
// the gRPC and CSI modules, and their memory, out of the agent.
func call(ctx context.Context, socket, method string) ([]byte, error) {
	const frameHeader = 5
	transport := &http.Transport{
		Protocols:         new(http.Protocols),
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, socket) },
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/"+method, bytes.NewReader(make([]byte, frameHeader)))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, 1<<16))
	if err != nil {
		return nil, err
	}
	if response.Trailer.Get("Grpc-Status") != "0" || len(body) < frameHeader {
		return nil, errors.New(method + " failed")
	}
	return body[frameHeader:], nil
}

// fields returns the values that a protobuf message has for a field.
func fields(message []byte, want protowire.Number) (values [][]byte) {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			break
		}
		_, _, tag := protowire.ConsumeTag(message)
		value := message[tag:size]
		if kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		if number == want {
			values = append(values, value)
		}
		message = message[size:]
	}
	return values
}
