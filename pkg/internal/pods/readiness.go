package pods

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func readinessOf(pod *corev1.Pod) policy.Readiness {
	if !slices.Contains(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: policy.ReadinessGate}) {
		return policy.NoGate
	}
	i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == policy.ReadinessGate })
	switch {
	case i < 0:
		return policy.GateUnset
	case pod.Status.Conditions[i].Status == corev1.ConditionTrue:
		return policy.GateTrue
	default:
		return policy.GateFalse
	}
}

// SetReadiness writes the gate's condition. The UID spares a new pod of the same name.
func SetReadiness(ctx context.Context, client rest.Interface, pod *policy.Pod, to policy.Readiness) error {
	state := `"status":"True","reason":null,"message":null`
	if to == policy.GateFalse {
		state = `"status":"False","reason":"FuseMountDead","message":"A FUSE volume of the pod is broken; its Events say more."`
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"status":{"conditions":[{"type":%q,%s,"lastTransitionTime":%q}]}}`,
		pod.UID, policy.ReadinessGate, state, time.Now().UTC().Format(time.RFC3339))
	err := client.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").
		Body(patch).MaxRetries(0).Do(ctx).Error()
	if err != nil {
		return fmt.Errorf("set the readiness gate of pod %s: %w", pod, err)
	}
	return nil
}
