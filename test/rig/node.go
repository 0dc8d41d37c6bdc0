package rig

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The fixture's drivers.
const (
	Direct = "direct.fixture.test"
	Staged = "staged.fixture.test"
)

// Node is a Node object and a kubelet directory, in which the test does kubelet's work.
type Node struct {
	*API
	T               T
	Name, Namespace string
	Dir             string
	// Data has the contents of the volumes that its plugins serve.
	Data string
}

// NewNode makes a node, and a namespace for its pods.
func NewNode(t T, api *API) *Node {
	t.Helper()
	n := &Node{API: api, T: t, Name: Unique("node"), Namespace: api.Namespace(t), Dir: KubeletDir(t), Data: TempDir(t)}
	Create(t, api, "/api/v1/nodes", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name}})
	return n
}

// KubeletDir makes an empty kubelet directory.
func KubeletDir(t T) string {
	t.Helper()
	dir := TempDir(t)
	Check(t, os.Mkdir(dir+"/pods", 0o755))
	return dir
}

// PodOption changes a pod before it is created. Parallel tests share options, so it changes nothing else.
type PodOption func(*corev1.Pod)

// OwnedBy gives a pod a controller. Pods whose owners have one name are of one workload.
func OwnedBy(apiVersion, kind, name string) PodOption {
	return func(p *corev1.Pod) {
		p.OwnerReferences = []metav1.OwnerReference{{APIVersion: apiVersion, Kind: kind, Name: name, UID: types.UID(name), Controller: new(true)}}
	}
}

// Annotated sets the agent's annotation.
func Annotated(action string) PodOption { return Annotation("fusewatch.io/action", action) }

// Annotation sets any.
func Annotation(key, value string) PodOption {
	return func(p *corev1.Pod) { metav1.SetMetaDataAnnotation(&p.ObjectMeta, key, value) }
}

// ToleratesTaint lets a pod land on a node that the agent has tainted.
func ToleratesTaint(p *corev1.Pod) {
	p.Spec.Tolerations = []corev1.Toleration{{Key: Taint, Operator: corev1.TolerationOpExists}}
}

// Unowned is the PodOption for a pod with no owner.
func Unowned(p *corev1.Pod) { p.OwnerReferences = nil }

const gate = "fusewatch.io/mounts-ready"

// Gated is the PodOption for a pod that declares the agent's readiness gate.
func Gated(p *corev1.Pod) { p.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: gate}} }

// GateOf returns the status of that condition, or nothing.
func GateOf(pod *corev1.Pod) corev1.ConditionStatus {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == gate {
			return condition.Status
		}
	}
	return ""
}

// Grace sets the grace period.
func Grace(seconds int64) PodOption {
	return func(p *corev1.Pod) { p.Spec.TerminationGracePeriodSeconds = &seconds }
}

// With adds a volume, and mounts it in the first container.
func With(source corev1.VolumeSource, mount corev1.VolumeMount) PodOption {
	return func(p *corev1.Pod) {
		named := mount
		named.Name = fmt.Sprint("v", len(p.Spec.Volumes))
		p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: named.Name, VolumeSource: source})
		p.Spec.Containers[0].VolumeMounts = append(p.Spec.Containers[0].VolumeMounts, named)
	}
}

// At is a mount at a path.
func At(path string) corev1.VolumeMount { return corev1.VolumeMount{MountPath: path} }

// Claim is a claim as a pod's volume.
func Claim(name string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

// HostPath is a path on the node as a pod's volume.
func HostPath(path string) corev1.VolumeSource {
	return corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
}

// EmptyDir is one on the node's disk as a pod's volume.
func EmptyDir() corev1.VolumeSource {
	return corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}
}

// EmptyDirPath returns where kubelet has a pod's first emptyDir, from its own directory on.
func EmptyDirPath(pod *corev1.Pod) string {
	i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil })
	return fmt.Sprintf("/pods/%s/volumes/kubernetes.io~empty-dir/%s", pod.UID, pod.Spec.Volumes[i].Name)
}

// PendingPod makes a pod of its own ReplicaSet and binds it, as the scheduler would.
func (n *Node) PendingPod(options ...PodOption) *corev1.Pod {
	n.T.Helper()
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: Unique("pod")},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "app"}}},
	}
	OwnedBy("apps/v1", "ReplicaSet", Unique("owner"))(pod)
	for _, option := range options {
		option(pod)
	}
	if pod = Create(n.T, n.API, In(n.Namespace, "pods"), pod); pod.Spec.NodeName == "" {
		n.Do(n.T, http.MethodPost, PathOf(pod)+"/binding", fmt.Sprintf(`{"metadata":{"name":%q},"target":{"name":%q}}`, pod.Name, n.Name))
	}
	return pod
}

// Pod makes a pod that is Running and Ready.
func (n *Node) Pod(options ...PodOption) *corev1.Pod {
	n.T.Helper()
	pod := n.PendingPod(options...)
	n.MarkRunning(pod)
	return pod
}

// MarkRunning reports a pod as Running and Ready.
func (n *Node) MarkRunning(pod *corev1.Pod) {
	n.T.Helper()
	n.Do(n.T, http.MethodPatch, PathOf(pod)+"/status", `{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}}`)
}

// MarkStopped reports that a terminating pod's container has stopped, which kubelet does before it unmounts anything.
func (n *Node) MarkStopped(pod *corev1.Pod) {
	n.T.Helper()
	n.Do(n.T, http.MethodPatch, PathOf(pod)+"/status", `{"status":{"phase":"Failed","conditions":[{"type":"Ready","status":"False"}],`+
		`"containerStatuses":[{"name":"app","image":"app","state":{"terminated":{"exitCode":143}}}]}}`)
}

// Remove takes a pod out of the API at once, as kubelet does once it has stopped.
func (n *Node) Remove(pod *corev1.Pod) {
	n.T.Helper()
	n.Do(n.T, http.MethodDelete, PathOf(pod)+"?gracePeriodSeconds=0", nil)
}

// Deleted reports whether a pod is terminating or gone.
func (n *Node) Deleted(pod *corev1.Pod) bool {
	n.T.Helper()
	return n.IsDeleted(n.T, pod)
}

// IsDeleted is Deleted for a pod of any node.
func (a *API) IsDeleted(t T, pod *corev1.Pod) bool {
	t.Helper()
	status, answer, err := a.Request(http.MethodGet, PathOf(pod), nil)
	Check(t, err)
	if status == http.StatusNotFound {
		return true
	}
	now := Decode[corev1.Pod](t, answer)
	return now.UID != pod.UID || now.DeletionTimestamp != nil
}

// AwaitDeleted waits for pods to be deleted.
func (n *Node) AwaitDeleted(pods ...*corev1.Pod) {
	n.T.Helper()
	for _, pod := range pods {
		Eventually(n.T, "the deletion of "+pod.Name, func() bool { return n.Deleted(pod) })
	}
}

// DeclareDriver makes a CSIDriver, with some more fields of its spec in JSON.
func (a *API) DeclareDriver(t T, driver, fields string) {
	t.Helper()
	a.Do(t, http.MethodPost, "/apis/storage.k8s.io/v1/csidrivers", fmt.Sprintf(
		`{"metadata":{"name":%q},"spec":{%s,"fsGroupPolicy":"None","volumeLifecycleModes":["Persistent","Ephemeral"]}}`, driver, fields))
}

// NewVolume makes a PersistentVolume and a claim bound to it. Both have the returned name, which is also the handle.
func (a *API) NewVolume(t T, namespace, driver string, attributes map[string]string, options ...func(*corev1.PersistentVolumeSpec)) string {
	t.Helper()
	name := Unique("volume")
	var spec corev1.PersistentVolumeSpec
	spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name, VolumeAttributes: attributes}
	for _, option := range options {
		option(&spec)
	}
	a.createVolume(t, namespace, name, spec)
	return name
}

// PublishedWith is NewVolume's option for a Secret.
func PublishedWith(namespace, secret string) func(*corev1.PersistentVolumeSpec) {
	return func(spec *corev1.PersistentVolumeSpec) {
		spec.CSI.NodePublishSecretRef = &corev1.SecretReference{Namespace: namespace, Name: secret}
	}
}

// NewLocalVolume is NewVolume for a path on one node.
func (a *API) NewLocalVolume(t T, namespace, node, path string) string {
	t.Helper()
	name, here := Unique("volume"), corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}
	a.createVolume(t, namespace, name, corev1.PersistentVolumeSpec{
		PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: path}},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
			NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{here}}},
		}},
	})
	return name
}

func (a *API) createVolume(t T, namespace, name string, spec corev1.PersistentVolumeSpec) {
	t.Helper()
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	if spec.AccessModes == nil {
		spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	}
	spec.Capacity, spec.ClaimRef = size, &corev1.ObjectReference{Namespace: namespace, Name: name}
	Create(t, a, "/api/v1/persistentvolumes", &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
	Create(t, a, In(namespace, "persistentvolumeclaims"), &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: spec.AccessModes, VolumeName: name, StorageClassName: new(""), Resources: corev1.VolumeResourceRequirements{Requests: size},
	}})
	if !a.bindsClaims {
		return
	}
	// A pod that the scheduler has turned down for an unbound claim may not be tried again for minutes.
	Eventually(t, "claim "+name+" to be bound", func() bool {
		return Get[corev1.PersistentVolumeClaim](t, a, In(namespace, "persistentvolumeclaims/"+name)).Status.Phase == corev1.ClaimBound
	})
}

func record(t T, folder, driver, volume string) {
	t.Helper()
	Write(t, folder+"/vol_data.json", fmt.Sprintf(`{"driverName":%q,"volumeHandle":%q,"specVolID":%[2]q}`, driver, volume))
}

// VolumePath prepares a pod's CSI volume in a kubelet directory, and returns where to mount it.
func VolumePath(t T, dir string, pod types.UID, driver, volume string) string {
	t.Helper()
	folder := fmt.Sprintf("%s/pods/%s/volumes/kubernetes.io~csi/%s", dir, pod, volume)
	record(t, folder, driver, volume)
	return folder + "/mount"
}

// VolumePath prepares a pod's CSI volume, and returns where to mount it.
func (n *Node) VolumePath(pod *corev1.Pod, driver, volume string) string {
	n.T.Helper()
	return VolumePath(n.T, n.Dir, pod.UID, driver, volume)
}

// StagingPath prepares a volume's staging folder, and returns where to mount it.
func (n *Node) StagingPath(driver, volume string) string {
	n.T.Helper()
	folder := n.Dir + StagingFolder(driver, volume)
	record(n.T, folder, driver, volume)
	Check(n.T, os.MkdirAll(folder+"/globalmount", 0o755))
	return folder + "/globalmount"
}

// Serve gives a pod a volume that is not staged, with a daemon of its own.
func (n *Node) Serve(pod *corev1.Pod, flags ...string) *Daemon {
	n.T.Helper()
	return Serve(n.T, flags, n.VolumePath(pod, Direct, Unique("volume")))
}

// TearDown unmounts a volume's path and removes its folder, as kubelet does.
func TearDown(t T, path string) {
	t.Helper()
	for {
		err := unix.Unmount(path, 0)
		if err == unix.EINVAL || err == unix.ENOENT {
			break
		}
		Check(t, err)
	}
	Check(t, os.RemoveAll(path[:strings.LastIndexByte(path, '/')]))
}

// StartPlugin starts the fixture's CSI plugin for the node.
func (n *Node) StartPlugin(driver string, flags ...string) *Process {
	n.T.Helper()
	plugin := Start(n.T, append([]string{"fixture", "csi", "-kubelet-dir", n.Dir, "-data", n.Data, "-name", driver}, flags...)...)
	plugin.Await("ready")
	return plugin
}

// StartRegistrar starts a registrar, which outlives its plugin as one in a container of its own does.
func (n *Node) StartRegistrar(driver string) *Process {
	n.T.Helper()
	registrar := Start(n.T, "fixture", "registrar", "-kubelet-dir", n.Dir, "-name", driver)
	registrar.Await("ready")
	return registrar
}
