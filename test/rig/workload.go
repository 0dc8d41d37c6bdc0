package rig

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Template returns a pod template that runs the fixture.
func Template(name string, options ...PodOption) corev1.PodTemplateSpec {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": name}},
		Spec: corev1.PodSpec{
			AutomountServiceAccountToken: new(false),
			Containers: []corev1.Container{{
				Name: "app", Image: "fixture:test", Args: []string{"app"},
				Env: []corev1.EnvVar{{Name: "POD_UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}}},
			}},
		},
	}
	for _, option := range options {
		option(pod)
	}
	return corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
}

// Privileged runs the fixture with other arguments, and privileged.
func Privileged(args ...string) PodOption {
	return func(p *corev1.Pod) {
		p.Spec.Containers[0].Args, p.Spec.Containers[0].SecurityContext = args, &corev1.SecurityContext{Privileged: new(true)}
	}
}

// Flags adds flags of the fixture's app.
func Flags(flags ...string) PodOption {
	return func(p *corev1.Pod) { p.Spec.Containers[0].Args = slices.Insert(p.Spec.Containers[0].Args, 1, flags...) }
}

// Using mounts a volume, and has the app read and write there.
func Using(source corev1.VolumeSource, mount corev1.VolumeMount) PodOption {
	return func(p *corev1.Pod) {
		placed := mount
		placed.MountPath = fmt.Sprint("/data", len(p.Spec.Volumes))
		With(source, placed)(p)
		p.Spec.Containers[0].Args = append(p.Spec.Containers[0].Args, placed.MountPath)
	}
}

// UsingClaim is Using for a whole claim.
func UsingClaim(name string) PodOption { return Using(Claim(name), corev1.VolumeMount{}) }

// On asks the scheduler for one node.
func On(node string) PodOption {
	return func(p *corev1.Pod) { p.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node} }
}

// Scene is a namespace of workloads in a kind cluster, on one node unless they say otherwise.
type Scene struct {
	*Kind
	T               T
	Namespace, Node string
	Pods            *Pods
	staged          Log[string]
}

// NewScene makes a namespace. At the test's end, its workloads go.
func (k *Kind) NewScene(t T, node string) *Scene {
	t.Helper()
	s := &Scene{Kind: k, T: t, Namespace: k.Namespace(t), Node: node}
	s.Pods = WatchPods(t, k.API, In(s.Namespace, "pods?"))
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s", k.Kubectl(t, "-n", s.Namespace, "get", "pods,events", "-o", "wide"))
		}
		s.Clear()
	})
	return s
}

// Clear deletes the workloads and their pods, and waits until those are gone.
func (s *Scene) Clear() {
	s.T.Helper()
	for _, kind := range []string{"apps/deployments", "apps/replicasets", "apps/statefulsets", "apps/daemonsets", "batch/jobs"} {
		s.Do(s.T, http.MethodDelete, s.collection(kind)+"?propagationPolicy=Background", nil)
	}
	Eventually(s.T, "the pods to go", func() bool {
		s.Do(s.T, http.MethodDelete, In(s.Namespace, "pods?gracePeriodSeconds=1"), nil)
		return len(s.Pods.Where(func(p PodHistory) bool { return !p.Gone })) == 0
	})
}

func (s *Scene) collection(kind string) string {
	return fmt.Sprintf("/apis/%s/v1/namespaces/%s/%s", filepath.Dir(kind), s.Namespace, filepath.Base(kind))
}

// Volume makes a volume and its claim. The attributes are names and values in turn; see test/fixture.
func (s *Scene) Volume(driver string, attributes ...string) string {
	s.T.Helper()
	named := map[string]string{}
	for pair := range slices.Chunk(attributes, 2) {
		named[pair[0]] = pair[1]
	}
	volume := s.NewVolume(s.T, s.Namespace, driver, named)
	if driver == Staged {
		s.staged.Add(volume)
	}
	return volume
}

// Workload is a controller and its pods.
type Workload struct {
	*Scene
	Name     string
	Path     string
	Replicas int
}

func (s *Scene) workload(kind string, replicas int, options []PodOption) (*Workload, metav1.ObjectMeta, *metav1.LabelSelector, corev1.PodTemplateSpec) {
	name := Unique("app")
	template := Template(name, append([]PodOption{On(s.Node)}, options...)...)
	return &Workload{s, name, s.collection(kind) + "/" + name, replicas}, metav1.ObjectMeta{Name: name}, &metav1.LabelSelector{MatchLabels: template.Labels}, template
}

// Deployment starts one.
func (s *Scene) Deployment(replicas int, options ...PodOption) *Workload {
	s.T.Helper()
	w, meta, selector, template := s.workload("apps/deployments", replicas, options)
	Create(s.T, s.API, filepath.Dir(w.Path), &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Replicas: new(int32(replicas)), Selector: selector, Template: template}})
	return w
}

// StatefulSet starts one of one pod.
func (s *Scene) StatefulSet(options ...PodOption) *Workload {
	s.T.Helper()
	w, meta, selector, template := s.workload("apps/statefulsets", 1, options)
	Create(s.T, s.API, filepath.Dir(w.Path), &appsv1.StatefulSet{ObjectMeta: meta, Spec: appsv1.StatefulSetSpec{Selector: selector, Template: template}})
	return w
}

// DaemonSet starts one on the scene's node.
func (s *Scene) DaemonSet(options ...PodOption) *Workload {
	s.T.Helper()
	w, meta, selector, template := s.workload("apps/daemonsets", 1, options)
	Create(s.T, s.API, filepath.Dir(w.Path), &appsv1.DaemonSet{ObjectMeta: meta, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: template}})
	return w
}

// BarePod starts one. It has no owner unless an option gives it one.
func (s *Scene) BarePod(options ...PodOption) *Workload {
	s.T.Helper()
	w, meta, _, template := s.workload("", 1, options)
	pod := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Name, w.Path = meta.Name, In(s.Namespace, "pods/"+meta.Name)
	Create(s.T, s.API, In(s.Namespace, "pods"), pod)
	return w
}

// IgnoreDisruptions is a Job's policy under which a deleted pod is no failure.
var IgnoreDisruptions = &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
	Action:          batchv1.PodFailurePolicyActionIgnore,
	OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}},
}}}

// Job starts one that allows no failure.
func (s *Scene) Job(policy *batchv1.PodFailurePolicy, options ...PodOption) *Workload {
	s.T.Helper()
	w, meta, _, template := s.workload("batch/jobs", 1, options)
	template.Spec.RestartPolicy = cmp.Or(template.Spec.RestartPolicy, corev1.RestartPolicyNever)
	Create(s.T, s.API, filepath.Dir(w.Path), &batchv1.Job{ObjectMeta: meta, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), PodFailurePolicy: policy, Template: template}})
	return w
}

// History returns all the pods that the workload has had, oldest first.
func (w *Workload) History() []PodHistory {
	return w.Pods.Where(func(p PodHistory) bool { return p.Labels["app"] == w.Name })
}

// FirstUse returns when a pod first read back what it had written to a volume, or zero.
func (k *Kind) FirstUse(volume string, pod types.UID) time.Time {
	info, err := os.Stat(filepath.Join(k.Shared, volume, string(pod)+".ok"))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// Count returns the number that a pod has last written to a volume, or zero.
func (k *Kind) Count(volume string, pod types.UID) int {
	text, _ := os.ReadFile(filepath.Join(k.Shared, volume, string(pod)))
	count, _ := strconv.Atoi(string(text))
	return count
}

// Working returns the pods that are Ready and have read and written the volumes' real contents, apart from the old ones.
func (w *Workload) Working(old []PodHistory, volumes ...string) []PodHistory {
	return slices.DeleteFunc(w.History(), func(p PodHistory) bool {
		return p.Ready.IsZero() || !p.Deleted.IsZero() ||
			slices.ContainsFunc(old, func(o PodHistory) bool { return o.UID == p.UID }) ||
			slices.ContainsFunc(volumes, func(volume string) bool { return w.FirstUse(volume, p.UID).IsZero() })
	})
}

// AwaitWorking waits until all replicas are Working.
func (w *Workload) AwaitWorking(old []PodHistory, volumes ...string) (working []PodHistory) {
	w.T.Helper()
	Eventually(w.T, w.Name+" to read and write through a live mount", func() bool {
		working = w.Working(old, volumes...)
		return len(working) == w.Replicas
	})
	return working
}

// AwaitStillWorking waits for a pod to read and write a volume once more.
func (s *Scene) AwaitStillWorking(pod PodHistory, volume string) {
	s.T.Helper()
	s.Exec(s.T, s.Node, "rm "+filepath.Join("/fixture", volume, string(pod.UID)+".ok"))
	Eventually(s.T, pod.Name+" to use its volume again", func() bool { return !s.FirstUse(volume, pod.UID).IsZero() })
}

// Touch writes a file below /fixture, or with no text removes it.
func (s *Scene) Touch(path, text string) {
	s.T.Helper()
	script := fmt.Sprintf(`f=/fixture/%s; mkdir -p "${f%%/*}"; printf %%s %q >"$f.part"; mv "$f.part" "$f"`, path, text)
	if text == "" {
		script = "rm -f /fixture/" + path
	}
	s.Exec(s.T, s.Node, script)
}

// Deletes counts the agents' DELETE requests for pods in the namespace that were carried out. Trials are not.
func (s *Scene) Deletes() int {
	s.T.Helper()
	return len(slices.DeleteFunc(s.Audit(s.T, s.Namespace), func(a Audited) bool {
		return a.Verb != "delete" || a.Trial() || a.ResponseStatus.Code != http.StatusOK
	}))
}

// DeleteAsked returns when the API server got the agents' first request to delete a pod, whatever came of that.
func (s *Scene) DeleteAsked(pod PodHistory) (first time.Time) {
	s.T.Helper()
	Eventually(s.T, "the deletion of "+pod.Name+" in the audit log", func() bool {
		for _, a := range s.Audit(s.T, s.Namespace) {
			if a.Verb == "delete" && !a.Trial() && a.ObjectRef.Name == pod.Name {
				first = a.Received
				return true
			}
		}
		return false
	})
	return first
}
