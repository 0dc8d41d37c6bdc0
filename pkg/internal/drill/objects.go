package drill

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/witness"
)

// object is one that the drill creates.
type object struct{ api, resource, name string }

func (o object) String() string { return o.resource + "/" + o.name }

func (d *drill) on(request *rest.Request, o object) *rest.Request {
	return request.AbsPath(o.api).Namespace(d.Namespace).Resource(o.resource).SetHeader("Accept", runtime.ContentTypeJSON).Timeout(requestTimeout)
}

// create outlasts ctx: a request that was cut short might be carried out after the clean-up.
func create[Body any](ctx context.Context, d *drill, o object, body Body) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	err = d.on(d.client.Post(), o).SetHeader("Content-Type", runtime.ContentTypeJSON).Body(text).Do(context.WithoutCancel(ctx)).Error()
	if err == nil || pods.MayStillCommit(err) {
		d.created = append(d.created, o)
	}
	if err != nil {
		return fmt.Errorf("create %v: %w", o, err)
	}
	return nil
}

func (d *drill) labels() map[string]string { return map[string]string{policy.DrillLabel: d.id} }

func (d *drill) prepareClaim(ctx context.Context) error {
	if d.Claim != "" {
		return d.checkUnused(ctx)
	}
	err := d.client.Get().AbsPath("/apis/storage.k8s.io/v1/storageclasses").Name(d.StorageClass).Timeout(requestTimeout).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return err
	}
	d.Claim = "fusewatch-drill-" + d.id
	return create(ctx, d, object{"/api/v1", "persistentvolumeclaims", d.Claim}, corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: d.Claim, Labels: d.labels()},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &d.StorageClass, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
		},
	})
}

// checkUnused keeps the drill from writing to a claim that is no scratch one.
func (d *drill) checkUnused(ctx context.Context) error {
	if err := d.client.Get().Namespace(d.Namespace).Resource("persistentvolumeclaims").Name(d.Claim).Timeout(requestTimeout).Do(ctx).Error(); err != nil {
		return fmt.Errorf("read the claim in namespace %s (see --namespace): %w", d.Namespace, err)
	}
	var all corev1.PodList
	if err := d.client.Get().Namespace(d.Namespace).Resource("pods").Timeout(requestTimeout).Do(ctx).Into(&all); err != nil {
		return fmt.Errorf("list the pods that may use the claim: %w", err)
	}
	for _, whole := range all.Items {
		if pod := pods.Trim(&whole, ""); !pod.Finished && slices.Contains(pod.Claims(), policy.Claim{Namespace: d.Namespace, Name: d.Claim}) {
			return fmt.Errorf("pod %s uses claim %s, and a drill needs one that no other pod has", pod, d.Claim)
		}
	}
	return nil
}

// replicaSet is as much of one as a drill needs. Linking the apps types would cost every agent memory.
type replicaSet struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     struct {
		Selector metav1.LabelSelector   `json:"selector"`
		Template corev1.PodTemplateSpec `json:"template"`
	} `json:"spec"`
}

// startPod creates a ReplicaSet of one pod. A dry run comes first, since only that says at once why a pod is refused.
func (d *drill) startPod(ctx context.Context, kind Kind) (object, error) {
	o := object{"/apis/apps/v1", "replicasets", fmt.Sprintf("fusewatch-drill-%s-%s", d.id, kind)}
	template, err := d.template(ctx, o.name, kind)
	if err != nil {
		return o, err
	}
	trial := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	trial.Name = o.name
	if err := d.client.Post().Namespace(d.Namespace).Resource("pods").Param("dryRun", metav1.DryRunAll).Body(trial).Timeout(requestTimeout).Do(ctx).Error(); err != nil {
		return o, fmt.Errorf("the drill's pod is refused (see --namespace and --user): %w", err)
	}
	set := replicaSet{Metadata: metav1.ObjectMeta{Name: o.name, Labels: d.labels()}}
	set.Spec.Selector.MatchLabels, set.Spec.Template = template.Labels, template
	return o, create(ctx, d, o, set)
}

// roundLabel has the name of a pod's ReplicaSet.
const roundLabel = policy.DrillLabel + "-round"

func (d *drill) template(ctx context.Context, name string, kind Kind) (template corev1.PodTemplateSpec, err error) {
	const folder = "/drill"
	// A mesh's sidecar would bring files and a start-up time of its own.
	template.Labels = map[string]string{policy.DrillLabel: d.id, roundLabel: name, "sidecar.istio.io/inject": "false"}
	template.Annotations = map[string]string{policy.Annotation: policy.AnnotationDelete}
	if kind == Repair {
		template.Annotations[policy.Annotation] = policy.AnnotationRepair
	}
	memory := corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
	template.Spec = corev1.PodSpec{
		AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false), TerminationGracePeriodSeconds: new(int64(10)),
		ImagePullSecrets: d.sample.PullSecrets, NodeSelector: map[string]string{corev1.LabelOSStable: "linux"},
		SecurityContext: &corev1.PodSecurityContext{SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}},
		Volumes:         []corev1.Volume{{Name: "drill", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: d.Claim}}}},
		Containers: []corev1.Container{{
			Name: "witness", Image: d.sample.Image, ImagePullPolicy: corev1.PullIfNotPresent, Args: []string{witness.Command, folder, d.id},
			VolumeMounts:    []corev1.VolumeMount{{Name: "drill", MountPath: folder}},
			Resources:       corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("20m")}, Limits: memory},
			SecurityContext: &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true)},
		}},
	}
	if d.User != 0 {
		security := template.Spec.SecurityContext
		security.RunAsNonRoot, security.RunAsUser, security.RunAsGroup, security.FSGroup = new(true), &d.User, &d.User, &d.User
		template.Spec.Containers[0].SecurityContext.Capabilities = &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}
	}
	if d.Node != "" {
		template.Spec.Affinity = onNode(d.Node)
		template.Spec.Tolerations, err = d.tolerations(ctx)
	}
	return template, err
}

// onNode leaves the binding to the scheduler, which heeds the agent's taint.
func onNode(node string) *corev1.Affinity {
	named := corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}
	return &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
		NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{named}}},
	}}}
}

// tolerations are for the taints that dedicate the node. Kubernetes' own say that it is not well.
func (d *drill) tolerations(ctx context.Context) (all []corev1.Toleration, err error) {
	var node corev1.Node
	if err := d.client.Get().Resource("nodes").Name(d.Node).Timeout(requestTimeout).Do(ctx).Into(&node); err != nil {
		return nil, fmt.Errorf("read the node's taints: %w", err)
	}
	for _, taint := range node.Spec.Taints {
		if taint.Key != policy.Taint && !strings.HasPrefix(taint.Key, "node.kubernetes.io/") {
			all = append(all, corev1.Toleration{Key: taint.Key, Operator: corev1.TolerationOpExists})
		}
	}
	return all, nil
}

// pin keeps a replacement on the node. On any other, it would prove nothing.
func (d *drill) pin(ctx context.Context, set object) error {
	affinity, err := json.Marshal(onNode(d.Node))
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"spec":{"template":{"spec":{"affinity":%s}}}}`, affinity)
	return d.on(d.client.Patch(types.MergePatchType), set).Name(set.name).Body(patch).Do(ctx).Error()
}

// remove waits until an object has gone, with its pods.
func (d *drill) remove(ctx context.Context, o object) error {
	err := d.poll(ctx, func(ctx context.Context) (bool, error) {
		err := d.on(d.client.Delete(), o).Name(o.name).Param("propagationPolicy", string(metav1.DeletePropagationForeground)).Do(ctx).Error()
		if apierrors.IsNotFound(err) {
			return true, nil
		}
		return pods.Refused(err), err
	})
	if err == nil {
		d.created = slices.DeleteFunc(d.created, func(other object) bool { return other == o })
	}
	return err
}

func (d *drill) cleanUp(ctx context.Context) {
	if len(d.created) == 0 {
		return
	}
	d.observer.Note("Cleaning up.")
	retained := d.retainedVolume(ctx)
	for _, o := range slices.Backward(slices.Clone(d.created)) {
		if err := d.remove(ctx, o); err != nil {
			d.result.Left = append(d.result.Left, fmt.Sprintf("%v: %v", o, err))
		}
	}
	if retained != "" {
		d.observer.Note(fmt.Sprintf("PersistentVolume %s stays, since its reclaim policy is Retain.", retained))
	}
}

// retainedVolume is empty unless the drill's own claim is known to leave its volume behind.
func (d *drill) retainedVolume(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var volume corev1.PersistentVolume
	source, _ := pods.Claim(ctx, d.client, policy.Claim{Namespace: d.Namespace, Name: d.Claim})
	if d.StorageClass == "" || source.Name == "" || d.client.Get().Resource("persistentvolumes").Name(source.Name).Do(ctx).Into(&volume) != nil {
		return ""
	}
	if volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		return ""
	}
	return volume.Name
}
