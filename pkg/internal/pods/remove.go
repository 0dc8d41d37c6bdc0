package pods

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/config"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Removal is one graceful deletion or eviction.
type Removal struct {
	Pod    *policy.Pod
	Method config.Method
	Grace  time.Duration
	// Mark has the pod marked as a target of disruption first. An eviction does that by itself.
	Mark bool
}

// RemovalOf returns the request that the configuration calls for.
func RemovalOf(c *policy.Case, cfg *config.Config) Removal {
	return Removal{Pod: c.Pod, Method: cfg.Method, Grace: policy.Grace(c.Pod, cfg), Mark: c.Job == policy.JobIgnoresDisruption}
}

// Send removes the pod only if it is still the one that was decided on. The UID
// spares a new pod of the same name; the resource version spares one that was
// annotated, finished or deleted while the informer lagged.
func (r Removal) Send(ctx context.Context, client rest.Interface) error {
	return r.wrap(r.send(ctx, client))
}

func (r Removal) send(ctx context.Context, client rest.Interface) error {
	checked, unchecked := r.options(r.Pod.ResourceVersion), r.options("")
	switch {
	case r.Method == config.Evict:
		// The version is checked in a trial: a conflict in earnest would still use up the disruption budget.
		if err := r.remove(ctx, client, trial(checked)); err != nil {
			return err
		}
	case r.Mark:
		if err := r.mark(ctx, client, checked); err != nil {
			return err
		}
	default:
		return r.remove(ctx, client, checked)
	}
	return r.remove(ctx, client, unchecked)
}

// Try asks whether RBAC, admission and disruption budgets would allow the removal. It changes nothing.
func (r Removal) Try(ctx context.Context, client rest.Interface) error {
	options := trial(r.options(""))
	if r.Mark && r.Method != config.Evict {
		if err := r.mark(ctx, client, options); err != nil {
			return r.wrap(err)
		}
	}
	return r.wrap(r.remove(ctx, client, options))
}

func (r Removal) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s pod %s: %w", r.Method, r.Pod, err)
}

func (r Removal) options(version string) metav1.DeleteOptions {
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(r.Pod.UID)}
	if version != "" {
		options.Preconditions.ResourceVersion = &version
	}
	if r.Grace != r.Pod.Grace {
		options.GracePeriodSeconds = new(int64(r.Grace / time.Second))
	}
	return options
}

func trial(options metav1.DeleteOptions) metav1.DeleteOptions {
	options.DryRun = []string{metav1.DryRunAll}
	return options
}

// on switches client-go's own retries off: they would act on a verdict that is no longer current.
// A trial says so in its URL too, so that an audit log shows it.
func (r Removal) on(request *rest.Request, options metav1.DeleteOptions) *rest.Request {
	for _, value := range options.DryRun {
		request = request.Param("dryRun", value)
	}
	return request.Namespace(r.Pod.Namespace).Resource("pods").Name(r.Pod.Name).MaxRetries(0)
}

func (r Removal) mark(ctx context.Context, client rest.Interface, options metav1.DeleteOptions) error {
	metadata, err := json.Marshal(options.Preconditions)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":%s,"status":{"conditions":[{"type":"DisruptionTarget","status":"True",`+
		`"reason":"FuseMountDead","message":"fusewatch is deleting the pod: a FUSE volume of its is dead","lastTransitionTime":%q}]}}`,
		metadata, time.Now().UTC().Format(time.RFC3339))
	return r.on(client.Patch(types.StrategicMergePatchType), options).SubResource("status").Body(patch).Do(ctx).Error()
}

func (r Removal) remove(ctx context.Context, client rest.Interface, options metav1.DeleteOptions) error {
	if r.Method != config.Evict {
		return r.on(client.Delete(), options).Body(&options).Do(ctx).Error()
	}
	body, err := json.Marshal(options)
	if err != nil {
		return err
	}
	eviction := fmt.Appendf(nil, `{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":%q},"deleteOptions":%s}`, r.Pod.Name, body)
	return r.on(client.Post(), options).SubResource("eviction").SetHeader("Content-Type", runtime.ContentTypeJSON).Body(eviction).Do(ctx).Error()
}
