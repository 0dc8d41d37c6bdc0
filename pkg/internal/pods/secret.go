package pods

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

// readSecret asks with the agent's own rights, and then as its node. Constrained impersonation lets a pod do that, and the Node
// authorizer then allows only the Secrets of that node's pods and volumes. It refuses a request that also names a group.
func readSecret(ctx context.Context, client rest.Interface, node string, which corev1.SecretReference) (map[string]string, error) {
	var secret corev1.Secret
	get := func() *rest.Request {
		return client.Get().Namespace(which.Namespace).Resource("secrets").Name(which.Name)
	}
	err := get().Do(ctx).Into(&secret)
	if apierrors.IsForbidden(err) {
		err = get().SetHeader(transport.ImpersonateUserHeader, "system:node:"+node).Do(ctx).Into(&secret)
	}
	if apierrors.IsForbidden(err) {
		return nil, fault.SecretDenied{Secret: fault.Secret{Namespace: which.Namespace, Name: which.Name}}
	}
	values := map[string]string{}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, explainRead(err, "secrets", which.Name)
}
