package hold

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// Fleet names the DaemonSet whose agents share one limit. The zero Fleet has no limit.
type Fleet struct{ Namespace, Name string }

// nodeLabel lets an agent find the Lease of the agent before it. A node's name can be too long for a label.
const nodeLabel = "fusewatch.io/node-hash"

var errNotStored = errors.New("the API server accepted a Lease, but does not have it")

// leases makes one node's requests about the fleet's Leases. A Lease exists only while a node has that turn.
type leases struct {
	client rest.Interface
	fleet  Fleet
	node   string
	// owner has the Leases deleted along with the DaemonSet.
	owner metav1.OwnerReference
	// lastSent is the time in this agent's latest write.
	lastSent time.Time
}

func (l *leases) nameOf(turn int) string { return fmt.Sprintf("%s-turn-%d", l.fleet.Name, turn) }

func (l *leases) nodeHash() string {
	sum := sha256.Sum256([]byte(l.fleet.Name + "/" + l.node))
	return fmt.Sprintf("%x", sum[:16])
}

func (l *leases) on(request *rest.Request) *rest.Request {
	return request.AbsPath("/apis/coordination.k8s.io/v1").Namespace(l.fleet.Namespace).Resource("leases").Timeout(requestTimeout).MaxRetries(0)
}

func readError(what string, err error) error {
	return fmt.Errorf("read %s, for maxHeldNodes: %w", what, err)
}

// countNodes returns how many nodes should run an agent. It decodes JSON, since linking the apps types would cost memory.
func (l *leases) countNodes(ctx context.Context) (int, error) {
	var set struct {
		Metadata metav1.ObjectMeta
		Status   struct{ DesiredNumberScheduled int }
	}
	result := l.client.Get().AbsPath("/apis/apps/v1").Namespace(l.fleet.Namespace).Resource("daemonsets").Name(l.fleet.Name).
		SetHeader("Accept", runtime.ContentTypeJSON).Timeout(requestTimeout).MaxRetries(0).Do(ctx)
	if err := result.Error(); err != nil {
		return 0, readError("the agents' DaemonSet", err)
	}
	body, _ := result.Raw()
	if err := json.Unmarshal(body, &set); err != nil {
		return 0, readError("the agents' DaemonSet", err)
	}
	l.owner = metav1.OwnerReference{APIVersion: "apps/v1", Kind: "DaemonSet", Name: l.fleet.Name, UID: set.Metadata.UID}
	return set.Status.DesiredNumberScheduled, nil
}

// get returns nil if there is no such Lease.
func (l *leases) get(ctx context.Context, name string) (*coordinationv1.Lease, error) {
	lease := &coordinationv1.Lease{}
	err := l.on(l.client.Get()).Name(name).Do(ctx).Into(lease)
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, readError("a Lease", err)
	default:
		return lease, nil
	}
}

// findOwn returns the name of a Lease that this node has, or nothing.
func (l *leases) findOwn(ctx context.Context) (string, error) {
	var list coordinationv1.LeaseList
	if err := l.on(l.client.Get()).Param("labelSelector", nodeLabel+"="+l.nodeHash()).Do(ctx).Into(&list); err != nil {
		return "", readError("the Leases", err)
	}
	for _, lease := range list.Items {
		if holderOf(&lease) == l.node {
			return lease.Name, nil
		}
	}
	return "", nil
}

func holderOf(lease *coordinationv1.Lease) string {
	if lease.Spec.HolderIdentity == nil {
		return ""
	}
	return *lease.Spec.HolderIdentity
}

func renewalOf(lease *coordinationv1.Lease) time.Time {
	if lease.Spec.RenewTime == nil {
		return time.Time{}
	}
	return lease.Spec.RenewTime.Time
}

// available reports whether this node may write a Lease. An expired Lease stays taken while its node has the taint, up to
// abandonedAfter past the taint's deadline. So neither an agent's restart, an outage nor a wrong clock lets another node in.
func (l *leases) available(ctx context.Context, lease *coordinationv1.Lease) (bool, error) {
	if lease == nil || holderOf(lease) == l.node || holderOf(lease) == "" {
		return true, nil
	}
	renewed := renewalOf(lease)
	if time.Since(renewed).Abs() <= leaseDuration {
		return false, nil
	}
	holder, err := getNode(ctx, l.client, holderOf(lease))
	if err != nil && !apierrors.IsNotFound(err) {
		return false, fmt.Errorf("read the Node that has Lease %s: %w", lease.Name, err)
	}
	t := taintOf(holder)
	return !t.on || time.Since(t.deadline(renewed)) > abandonedAfter, nil
}

// write takes or renews a Lease, which was last read as old. It reports whether a reading then shows it as this node's.
func (l *leases) write(ctx context.Context, name string, old *coordinationv1.Lease) (bool, error) {
	l.lastSent = time.Now().Truncate(time.Microsecond)
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{nodeLabel: l.nodeHash()}, OwnerReferences: []metav1.OwnerReference{l.owner}},
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity: &l.node, LeaseDurationSeconds: new(int32(leaseDuration / time.Second)), RenewTime: &metav1.MicroTime{Time: l.lastSent},
		},
	}
	request := l.on(l.client.Post())
	if old != nil {
		lease.ResourceVersion, request = old.ResourceVersion, l.on(l.client.Put()).Name(name)
	}
	err := request.Body(lease).Do(ctx).Error()
	raced := apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err)
	if err != nil && !raced {
		return false, fmt.Errorf("write Lease %s, for maxHeldNodes: %w", name, err)
	}
	switch stored, err := l.get(ctx, name); {
	case err != nil:
		return false, err
	case stored != nil && holderOf(stored) == l.node && !renewalOf(stored).Before(l.lastSent):
		return true, nil
	case raced:
		return false, nil
	default:
		return false, errNotStored
	}
}

// giveBack deletes this node's Lease, unless another agent on the node has renewed that since.
func (l *leases) giveBack(ctx context.Context, name string) error {
	lease, err := l.get(ctx, name)
	if lease == nil || holderOf(lease) != l.node || renewalOf(lease).After(l.lastSent) {
		return err
	}
	unchanged := &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &lease.ResourceVersion}}
	if err = l.on(l.client.Delete()).Name(name).Body(unchanged).Do(ctx).Error(); apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
