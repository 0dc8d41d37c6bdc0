package pods

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// promptAnnotation is the one piece of a pod's metadata that the chart's admission policy lets an agent change.
const promptAnnotation = "fusewatch.io/republish"

// Prompt has kubelet sync a pod now, and so publish its volumes that have requiresRepublish. Any change
// of an annotation does that. The status subresource takes one, so the agent needs no right to a pod's spec.
func Prompt(ctx context.Context, client rest.Interface, pod *policy.Pod) error {
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"annotations":{%q:%q}}}`, pod.UID, promptAnnotation, time.Now().UTC().Format(time.RFC3339Nano))
	err := client.Patch(types.MergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").
		Body(patch).MaxRetries(0).Do(ctx).Error()
	if err != nil {
		return fmt.Errorf("annotate pod %s, so that kubelet publishes its volume now: %w", pod, err)
	}
	return nil
}
