package hold

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// maxWrites bounds the writes of one attempt, each after a conflict or a write that did not stay.
// client-go's RetryOnConflict will not do: it returns nil when a request times out.
const maxWrites = 5

// maxTags is how many volumes a value has room for: it may be 63 characters long.
const maxTags = 10

// taint is the agent's taint as it is on a Node. Its value is its deadline in seconds since 1970, and then a dot
// and a tag for each volume, unless there are too many. Earlier releases, and people, write it with no value.
type taint struct {
	on    bool
	value string
}

func newTaint(deadline time.Time, tags []string) taint {
	if tags = slices.Compact(slices.Sorted(slices.Values(tags))); len(tags) > maxTags {
		tags = nil
	}
	return taint{true, strings.Join(append([]string{strconv.FormatInt(deadline.Unix(), 10)}, tags...), ".")}
}

// tagOf lets a person find the volume's staging folder from the taint.
func tagOf(volume fault.Volume) string { return volume.FolderName()[:4] }

func ours(t corev1.Taint) bool { return t.Key == policy.Taint }

func taintOf(node *corev1.Node) taint {
	i := slices.IndexFunc(node.Spec.Taints, ours)
	if i < 0 {
		return taint{}
	}
	return taint{true, node.Spec.Taints[i].Value}
}

func attachedTo(node *corev1.Node) (volumes []fault.Volume) {
	for _, attached := range node.Status.VolumesAttached {
		if name, isCSI := strings.CutPrefix(string(attached.Name), "kubernetes.io/csi/"); isCSI {
			driver, handle, _ := strings.Cut(name, "^")
			volumes = append(volumes, fault.Volume{Driver: driver, Handle: handle})
		}
	}
	return volumes
}

// deadline is for a taint that was first seen at some time. No value, or one too far ahead, counts as the longest hold.
func (t taint) deadline(seen time.Time) time.Time {
	if stated := t.stated(); !stated.IsZero() && stated.Before(seen.Add(2*policy.MaxHold)) {
		return stated
	}
	return seen.Add(policy.MaxHold).Truncate(time.Second)
}

func (t taint) stated() time.Time {
	digits, _, _ := strings.Cut(t.value, ".")
	seconds, err := strconv.ParseUint(digits, 10, 36)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(int64(seconds), 0)
}

// Stated reports whether a Node has the taint, and the deadline in its value if there is one.
func Stated(node *corev1.Node) (deadline time.Time, on bool) {
	t := taintOf(node)
	return t.stated(), t.on
}

func getNode(ctx context.Context, client rest.Interface, name string) (*corev1.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var node corev1.Node
	return &node, client.Get().Resource("nodes").Name(name).MaxRetries(0).Do(ctx).Into(&node)
}

// writeTaint leaves the other taints as they are. A patch replaces the whole
// list, so it fails if the Node has changed since it was read.
func writeTaint(ctx context.Context, client rest.Interface, node *corev1.Node, want taint) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	taints := slices.DeleteFunc(node.Spec.Taints, ours)
	if want.on {
		taints = append(taints, corev1.Taint{Key: policy.Taint, Value: want.value, Effect: corev1.TaintEffectNoSchedule})
	}
	list, err := json.Marshal(taints)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"taints":%s}}`, node.ResourceVersion, list)
	return client.Patch(types.MergePatchType).Resource("nodes").Name(node.Name).Body(patch).MaxRetries(0).Do(ctx).Error()
}

var errNotKept = fmt.Errorf("the Node's taints were not as written, %d times in a row", maxWrites)

// release takes the taint off one node, whatever its deadline, and reads that back.
func release(ctx context.Context, client rest.Interface, name string) error {
	for range maxWrites {
		node, err := getNode(ctx, client, name)
		if err != nil || !taintOf(node).on {
			return err
		}
		if err := writeTaint(ctx, client, node, taint{}); err != nil && !apierrors.IsConflict(err) {
			return err
		}
	}
	return errNotKept
}

// ReleaseAll takes the taint off every node, and returns the nodes that had it.
func ReleaseAll(ctx context.Context, client rest.Interface) (released []string, err error) {
	for next := ""; ; {
		var nodes corev1.NodeList
		if err := client.Get().Resource("nodes").Param("limit", "200").Param("continue", next).Do(ctx).Into(&nodes); err != nil {
			return released, fmt.Errorf("list nodes: %w", err)
		}
		for _, node := range nodes.Items {
			if !taintOf(&node).on {
				continue
			}
			if err := release(ctx, client, node.Name); err != nil {
				return released, fmt.Errorf("release node %s: %w", node.Name, err)
			}
			released = append(released, node.Name)
		}
		if next = nodes.Continue; next == "" {
			return released, nil
		}
	}
}
