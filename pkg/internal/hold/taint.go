package hold

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func ours(taint corev1.Taint) bool { return taint.Key == policy.Taint }

func getNode(ctx context.Context, client rest.Interface, name string) (*corev1.Node, error) {
	var node corev1.Node
	return &node, client.Get().Resource("nodes").Name(name).MaxRetries(0).Do(ctx).Into(&node)
}

// conflictRetries is how often a write is repeated at once because someone else has changed the Node.
const conflictRetries = 5

// setTaint puts the taint on a node or takes it off, and leaves the other taints as they are.
// client-go's RetryOnConflict will not do: it returns nil when a request times out.
func setTaint(ctx context.Context, client rest.Interface, name string, on bool) (err error) {
	for range conflictRetries {
		if err = trySetTaint(ctx, client, name, on); !apierrors.IsConflict(err) {
			break
		}
	}
	return err
}

func trySetTaint(ctx context.Context, client rest.Interface, name string, on bool) error {
	node, err := getNode(ctx, client, name)
	if err != nil || slices.ContainsFunc(node.Spec.Taints, ours) == on {
		return err
	}
	taints := slices.DeleteFunc(node.Spec.Taints, ours)
	if on {
		taints = append(taints, corev1.Taint{Key: policy.Taint, Effect: corev1.TaintEffectNoSchedule})
	}
	list, err := json.Marshal(taints)
	if err != nil {
		return err
	}
	// A patch replaces the whole list, so it must fail if someone else has changed the node.
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"taints":%s}}`, node.ResourceVersion, list)
	return client.Patch(types.MergePatchType).Resource("nodes").Name(name).Body(patch).MaxRetries(0).Do(ctx).Error()
}

// ReleaseAll takes the taint off every node, and returns the nodes that had it.
func ReleaseAll(ctx context.Context, client rest.Interface) (released []string, err error) {
	for next := ""; ; {
		var nodes corev1.NodeList
		if err := client.Get().Resource("nodes").Param("limit", "200").Param("continue", next).Do(ctx).Into(&nodes); err != nil {
			return released, fmt.Errorf("list nodes: %w", err)
		}
		for _, node := range nodes.Items {
			if !slices.ContainsFunc(node.Spec.Taints, ours) {
				continue
			}
			if err := setTaint(ctx, client, node.Name, false); err != nil {
				return released, fmt.Errorf("release node %s: %w", node.Name, err)
			}
			released = append(released, node.Name)
		}
		if next = nodes.Continue; next == "" {
			return released, nil
		}
	}
}
