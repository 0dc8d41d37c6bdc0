package rig

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// ConnectPlugin returns a client of a driver under kubelet's directory, once the driver has answered it.
func ConnectPlugin(t T, dir, driver string) csi.NodeClient {
	t.Helper()
	conn, err := grpc.NewClient("unix://"+dir+"/plugins/"+driver+"/csi.sock", grpc.WithTransportCredentials(insecure.NewCredentials()))
	Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	plugin := csi.NewNodeClient(conn)
	_, err = plugin.NodeGetCapabilities(context.Background(), &csi.NodeGetCapabilitiesRequest{})
	Check(t, err)
	return plugin
}
