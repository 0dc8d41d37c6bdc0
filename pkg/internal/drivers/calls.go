package drivers

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// accepts reports whether a socket accepts connections. It does not block.
func accepts(socket string) bool {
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
	dialer := net.Dialer{Timeout: callTimeout}
	return dialer.DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socket[cut:]))
}

// askRegistrar asks what is behind a registration socket. The name is empty for a plugin that is not a CSI driver.
func askRegistrar(ctx context.Context, socket string) (name, endpoint string, err error) {
	info, err := call(ctx, socket, "pluginregistration.Registration/GetInfo")
	text := func(number protowire.Number) string { return string(bytes.Join(fields(info, number), nil)) }
	if err != nil || text(1) != "CSIPlugin" {
		return "", "", err
	}
	return text(2), cmp.Or(text(3), socket), nil
}

// askPlugin asks a driver's node plugin whether it stages volumes.
func askPlugin(ctx context.Context, endpoint string) (stages bool, err error) {
	const stageUnstageVolume = "\x01"
	capabilities, err := call(ctx, endpoint, "csi.v1.Node/NodeGetCapabilities")
	for _, capability := range fields(capabilities, 1) {
		for _, rpc := range fields(capability, 1) {
			stages = stages || slices.ContainsFunc(fields(rpc, 1), func(v []byte) bool { return string(v) == stageUnstageVolume })
		}
	}
	return stages, err
}

// call makes a gRPC call with an empty request. Doing so over net/http keeps
// the gRPC and CSI modules, and their memory, out of the agent.
func call(ctx context.Context, socket, method string) ([]byte, error) {
	const frameHeader = 5
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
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
