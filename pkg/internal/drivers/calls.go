package drivers

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
)

// accepts reports whether a socket accepts connections. It does not block.
func accepts(socket string) bool {
	_, ok := listenerOf(socket)
	return ok
}

// listenerOf is accepts with the ID of the process that listens, which is zero without hostPID.
func listenerOf(socket string) (pid int32, accepts bool) {
	conn, err := dial(context.Background(), socket)
	if err != nil {
		return 0, false
	}
	defer conn.Close()
	if raw, err := conn.(*net.UnixConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = peer.Pid
			}
		})
	}
	return pid, true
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

// newClient does not connect until the first call.
func newClient(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx, socket) }))
}

// askRegistrar asks what is behind a registration socket. The name is empty for a plugin that is not a CSI driver.
func askRegistrar(ctx context.Context, socket string) (name, endpoint string, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	client, err := newClient(socket)
	if err != nil {
		return "", "", err
	}
	defer client.Close()
	// The answer's type is in a module of Kubernetes, which the kernel side does not import. It has only strings.
	const kindField, nameField, endpointField = 1, 2, 3
	var answer emptypb.Empty
	err = client.Invoke(ctx, "/pluginregistration.Registration/GetInfo", &emptypb.Empty{}, &answer)
	info := stringFields(answer.ProtoReflect().GetUnknown())
	if err != nil || info[kindField] != "CSIPlugin" {
		return "", "", err
	}
	return info[nameField], cmp.Or(info[endpointField], socket), nil
}

func stringFields(message []byte) map[protowire.Number]string {
	fields := map[protowire.Number]string{}
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			break
		}
		if _, _, tag := protowire.ConsumeTag(message); kind == protowire.BytesType {
			fields[number], _ = protowire.ConsumeString(message[tag:])
		}
		message = message[size:]
	}
	return fields
}
