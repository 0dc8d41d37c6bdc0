package drivers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// Plugin makes calls to a driver's node plugin as kubelet would. An answer of OK proves nothing.
type Plugin struct {
	client       *grpc.ClientConn
	node         csi.NodeClient
	capabilities []csi.NodeServiceCapability_RPC_Type
	// Unanswered is set once a call has ended in a way that leaves open whether it will be carried out.
	Unanswered bool
}

// ErrBusy is a failure that may pass, and that any other call about the volume would meet too.
var ErrBusy = fmt.Errorf("%w", fault.ErrTryAgain)

// Connect asks a plugin what it can do.
func Connect(ctx context.Context, endpoint string) (*Plugin, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	client, err := newClient(endpoint)
	if err != nil {
		return nil, err
	}
	p := &Plugin{client: client, node: csi.NewNodeClient(client)}
	answer, err := p.node.NodeGetCapabilities(ctx, &csi.NodeGetCapabilitiesRequest{})
	if err != nil {
		p.Close()
		return nil, fmt.Errorf("the driver's plugin does not answer (%s): %w", status.Code(err), fault.ErrTryAgain)
	}
	for _, capability := range answer.GetCapabilities() {
		p.capabilities = append(p.capabilities, capability.GetRpc().GetType())
	}
	return p, nil
}

// Close ends the connection.
func (p *Plugin) Close() { _ = p.client.Close() }

// Stages reports whether kubelet stages the plugin's volumes.
func (p *Plugin) Stages() bool {
	return slices.Contains(p.capabilities, csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
}

// Unstage unstages a volume. r is the volume's stage request, and only decides whether the driver's error may be quoted.
func (p *Plugin) Unstage(ctx context.Context, handle, staging string, r fault.Request) error {
	_, err := p.node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: handle, StagingTargetPath: staging})
	return p.explain("NodeUnstageVolume", r, err)
}

// Stage stages a volume.
func (p *Plugin) Stage(ctx context.Context, handle, staging string, r fault.Request) error {
	_, err := p.node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: handle, StagingTargetPath: staging, VolumeCapability: p.capabilityFor(r),
		PublishContext: r.Attachment, VolumeContext: r.Attributes, Secrets: r.Secrets,
	})
	return p.explain("NodeStageVolume", r, err)
}

// Publish publishes a volume. It leaves the staging path out where kubelet does.
func (p *Plugin) Publish(ctx context.Context, handle, staging, target string, r fault.Request) error {
	if r.Inline || !p.Stages() {
		staging = ""
	}
	_, err := p.node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: handle, StagingTargetPath: staging, TargetPath: target, VolumeCapability: p.capabilityFor(r), Readonly: r.ReadOnly,
		PublishContext: r.Attachment, VolumeContext: r.Attributes, Secrets: r.Secrets,
	})
	if meetsSeal(err, target) {
		return errors.New("NodePublishVolume failed, since the driver removes or changes the target before it mounts there; the seal forbids that, or a container could write to the node's disk")
	}
	return p.explain("NodePublishVolume", r, err)
}

// meetsSeal goes by how Go's library and the usual commands word EPERM. Their errors about a mount have more between the path and that.
func meetsSeal(err error, target string) bool {
	message := strings.NewReplacer(`'`, "", `"`, "", `\`, "").Replace(status.Convert(err).Message())
	return strings.Contains(strings.ToLower(message), strings.ToLower(target)+": operation not permitted")
}

func (p *Plugin) capabilityFor(r fault.Request) *csi.VolumeCapability {
	mount := &csi.VolumeCapability_MountVolume{FsType: r.FSType, MountFlags: r.MountOptions}
	if slices.Contains(p.capabilities, csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP) {
		mount.VolumeMountGroup = r.MountGroup
	}
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: mount},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: p.accessMode(r.AccessMode)},
	}
}

func (p *Plugin) accessMode(mode fault.AccessMode) csi.VolumeCapability_AccessMode_Mode {
	countsWriters := slices.Contains(p.capabilities, csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	switch {
	case mode == fault.ReadWriteMany:
		return csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	case mode == fault.ReadOnlyMany:
		return csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	case !countsWriters:
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	case mode == fault.ReadWriteOncePod:
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	default:
		return csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
}

// explain words a call's error, and sets Unanswered. It drops the plugin's own message if the volume has a Secret:
// drivers put whole requests and command lines into their errors, in any encoding, so no filter would be safe.
func (p *Plugin) explain(call string, r fault.Request, err error) error {
	if err == nil {
		return nil
	}
	answer := status.Convert(err)
	if slices.Contains([]codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Canceled}, answer.Code()) {
		p.Unanswered = true
	}
	switch {
	case answer.Code() == codes.Unavailable, answer.Code() == codes.Aborted: // the second is for a call of kubelet's that is under way
		return fmt.Errorf("%s failed with %s: %w", call, answer.Code(), ErrBusy)
	case answer.Code() == codes.DeadlineExceeded, answer.Code() == codes.Canceled:
		return fmt.Errorf("%s was not answered in time", call)
	case r.Confidential:
		return fault.MayPass(fmt.Errorf("%s failed with %s; the driver's log has the message, which may quote a Secret", call, answer.Code()))
	default:
		return fault.MayPass(fmt.Errorf("%s failed with %s: %s", call, answer.Code(), fault.Quote(answer.Message())))
	}
}
