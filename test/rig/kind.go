package rig

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/kind/pkg/apis/config/v1alpha4"
	"sigs.k8s.io/kind/pkg/cluster"
)

// Repairing is a fixture driver that does not stage, and for which tests configure a wait.
const Repairing = "repairing.fixture.test"

// Mounter is the DaemonSet that runs the daemons of volumes with the attribute daemon=service.
const Mounter = "mounter.fixture.test"

// Kind is a kind cluster with the fixture's drivers.
type Kind struct {
	*API
	Nodes []string
	// Shared is /fixture on each node. It holds the volumes' contents.
	Shared string
}

const kubeadmPatch = `kind: ClusterConfiguration
controllerManager: {extraArgs: {leader-elect: "false", pvclaimbinder-sync-period: 1s}}
etcd: {local: {extraArgs: {unsafe-no-fsync: "true"}}}
scheduler: {extraArgs: {leader-elect: "false"}}
apiServer:
  extraArgs: {audit-policy-file: /fixture/audit.yaml, audit-log-path: /fixture/audit.log, admission-control-config-file: /fixture/admission.yaml}
  extraVolumes: [{name: fixture, hostPath: /fixture, mountPath: /fixture}]`

const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:fusewatch"]}]`

// StartKind creates a cluster. Its logs are kept if the caller fails.
func StartKind(t T, nodes int) *Kind {
	t.Helper()
	name, image, dir := fmt.Sprint("fusewatch-", os.Getpid()), os.Getenv("FUSEWATCH_NODE_IMAGE"), TempDir(t)
	k := &Kind{Shared: TempDir(t)}
	Write(t, k.Shared+"/audit.yaml", auditPolicy)
	Write(t, k.Shared+"/audit.log", "")
	Write(t, k.Shared+"/admission.yaml", gkesRule)
	Run(t, "cp", Cache("bin", "fixture"), Cache("fusewatch.tar"), Cache("fixture.tar"), k.Shared)
	config := &v1alpha4.Cluster{KubeadmConfigPatches: []string{kubeadmPatch, "{kind: InitConfiguration, skipPhases: [preflight, addon/coredns]}"}}
	for i := range nodes {
		role := v1alpha4.WorkerRole
		if i == 0 {
			role = v1alpha4.ControlPlaneRole
		}
		config.Nodes = append(config.Nodes, v1alpha4.Node{Role: role, Image: image, ExtraMounts: []v1alpha4.Mount{{HostPath: k.Shared, ContainerPath: "/fixture"}}})
	}
	if strings.HasSuffix(image, ":offline") {
		Run(t, "docker", "import", "-c", "ENV container=docker", "-c", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
			"-c", `ENTRYPOINT ["/usr/local/bin/boot"]`, Cache("node.tar"), image)
	}

	provider := cluster.NewProvider(cluster.ProviderWithDocker())
	remove := func() { _ = provider.Delete(name, dir+"/kubeconfig") }
	if os.Getenv("SANDBOX_SCRATCH") == "" {
		// The user's own engine outlives this process.
		t.Cleanup(remove)
		onInterrupt(remove)
	}
	t.Cleanup(func() {
		// Clusters in different sandboxes can have the same name.
		if logs := LogPath(t, "kind-"+filepath.Base(dir)); t.Failed() && provider.CollectLogs(name, logs) == nil {
			t.Logf("the cluster's logs are in %s", logs)
		}
	})
	t.Logf("creating a kind cluster with %d node(s)", nodes)
	if err := provider.Create(name, cluster.CreateWithV1Alpha4Config(config), cluster.CreateWithKubeconfigPath(dir+"/kubeconfig"), cluster.CreateWithRetain(true)); err != nil {
		t.Fatalf("%v", err)
	}
	k.API = Connect(t, dir+"/kubeconfig")
	k.bindsClaims = true
	k.AdmitCriticalPods(t, "kube-system")
	for _, node := range Get[corev1.NodeList](t, k.API, "/api/v1/nodes").Items {
		k.Nodes = append(k.Nodes, node.Name)
		for _, archive := range []string{"fusewatch", "fixture"} {
			k.Exec(t, node.Name, "ctr -n k8s.io images import /fixture/"+archive+".tar")
		}
	}
	if nodes > 1 {
		k.Kubectl(t, "taint", "node", k.Nodes[0], "node-role.kubernetes.io/control-plane-")
	}
	t.Logf("deploying the fixture's CSI drivers")
	k.installDrivers(t)
	return k
}

func onInterrupt(f func()) {
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		<-interrupted
		f()
		os.Exit(130)
	}()
}

// The plugins and the mount service tolerate no taint, like some real drivers' by default.
func (k *Kind) installDrivers(t T) {
	t.Helper()
	drivers := []string{Direct, Staged, Repairing}
	for _, driver := range drivers {
		k.DeclareDriver(t, driver, `"attachRequired":false`)
		k.deployOnNodes(t, driver, Privileged("csi", "-name", driver, "-register=false", fmt.Sprint("-stage=", driver == Staged)), withRegistrar(driver))
	}
	k.deployOnNodes(t, Mounter, Privileged("mounter"))
	k.awaitDrivers(t, drivers)
	k.AwaitRollout(t, "kube-system", Mounter)
}

// StartOwnDriver starts a driver in the scene that mounts a folder once, inside its plugin. It returns the driver's pod and its name.
func (s *Scene) StartOwnDriver(folder string) (plugin *Workload, driver string) {
	s.T.Helper()
	driver = Unique("own") + ".fixture.test"
	s.DeclareDriver(s.T, driver, `"attachRequired":false`)
	plugin = s.DaemonSet(Privileged("csi", "-name", driver, "-own", folder), asPlugin, ToleratesTaint) // or its removal would keep the node from being tainted
	plugin.AwaitWorking(nil)
	return plugin, driver
}

func (k *Kind) awaitDrivers(t T, drivers []string) {
	t.Helper()
	for _, node := range k.Nodes {
		Eventually(t, "the drivers to register on "+node, func() bool {
			_, registered, _ := k.Request(http.MethodGet, "/apis/storage.k8s.io/v1/csinodes/"+node, nil)
			return !slices.ContainsFunc(drivers, func(driver string) bool { return !strings.Contains(string(registered), driver) })
		})
	}
}

// deployOnNodes starts a DaemonSet whose mounts under the kubelet directory reach the host.
func (k *Kind) deployOnNodes(t T, name string, options ...PodOption) {
	t.Helper()
	k.createDaemonSet(t, name, Template(name, append(options, asPlugin)...))
}

func asPlugin(p *corev1.Pod) {
	With(HostPath("/fixture"), At("/fixture"))(p)
	With(HostPath("/run/systemd"), At("/run/systemd"))(p)
	With(HostPath("/var/lib/kubelet"), corev1.VolumeMount{MountPath: "/var/lib/kubelet", MountPropagation: new(corev1.MountPropagationBidirectional)})(p)
}

func (k *Kind) createDaemonSet(t T, name string, template corev1.PodTemplateSpec) {
	t.Helper()
	Create(t, k.API, "/apis/apps/v1/namespaces/kube-system/daemonsets", &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: template},
	})
}

func withRegistrar(driver string) PodOption {
	const registry = "/var/lib/kubelet/plugins_registry"
	return func(p *corev1.Pod) {
		p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: "registry", VolumeSource: HostPath(registry)})
		p.Spec.Containers = append(p.Spec.Containers, corev1.Container{
			Name: "registrar", Image: p.Spec.Containers[0].Image, Args: []string{"registrar", "-name", driver},
			VolumeMounts: []corev1.VolumeMount{{Name: "registry", MountPath: registry}},
		})
	}
}

// Helm runs helm on the release "fusewatch".
func (k *Kind) Helm(t T, args ...string) string {
	t.Helper()
	home := k.Kubeconfig + ".helm"
	return Run(t, append([]string{"env", "HOME=" + home, "helm", "--kubeconfig", k.Kubeconfig, "--namespace", "fusewatch"}, args...)...)
}

// Install installs or upgrades the chart with the given values, and waits for its agents.
func (k *Kind) Install(t T, values ...string) {
	t.Helper()
	args := []string{"upgrade", "--install", "fusewatch", Source("deploy/chart"), "--create-namespace", "--reset-values"}
	for _, value := range values {
		args = append(args, "--set", value)
	}
	k.Helm(t, args...)
	k.AwaitRollout(t, "fusewatch", "fusewatch")
}

// AwaitRollout waits until each node has a Ready, current pod of a DaemonSet.
func (k *Kind) AwaitRollout(t T, namespace, name string) {
	t.Helper()
	Eventually(t, "the rollout of "+name, func() bool {
		set := Get[appsv1.DaemonSet](t, k.API, "/apis/apps/v1/namespaces/"+namespace+"/daemonsets/"+name)
		s := set.Status
		return s.ObservedGeneration == set.Generation && s.DesiredNumberScheduled > 0 &&
			s.UpdatedNumberScheduled == s.DesiredNumberScheduled && s.NumberReady == s.DesiredNumberScheduled
	})
}

// PodOn returns the one running pod with a label on a node.
func (k *Kind) PodOn(t T, node, label string) *corev1.Pod {
	t.Helper()
	var pods []corev1.Pod
	Eventually(t, "one pod "+label+" on "+node, func() bool {
		pods = Get[corev1.PodList](t, k.API, "/api/v1/pods?labelSelector="+label+"&fieldSelector=spec.nodeName="+node).Items
		pods = slices.DeleteFunc(pods, func(p corev1.Pod) bool { return p.DeletionTimestamp != nil })
		return len(pods) == 1 && pods[0].Status.Phase == corev1.PodRunning
	})
	return &pods[0]
}

// Agent returns a node's agent pod.
func (k *Kind) Agent(t T, node string) *corev1.Pod {
	t.Helper()
	return k.PodOn(t, node, "app.kubernetes.io/name=fusewatch")
}

// Metrics returns the metrics page of a node's agent, or nothing if that does not answer.
func (k *Kind) Metrics(t T, node string) string {
	t.Helper()
	return MetricsOf(k.Agent(t, node))
}

// MetricsOf is Metrics for one pod.
func MetricsOf(agent *corev1.Pod) string {
	// Pods cannot be reached from other nodes, so the request starts on the pod's own.
	page, _, _ := Try("", "docker", "exec", agent.Spec.NodeName, "timeout", "5", "bash", "-c",
		fmt.Sprintf(`exec 3<>/dev/tcp/%s/9867 && printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3 && sed '1,/^\r$/d' <&3`, agent.Status.PodIP))
	return page
}

// Exec runs a shell script on a node.
func (k *Kind) Exec(t T, node, script string) string {
	t.Helper()
	return Run(t, "docker", "exec", node, "bash", "-ec", script)
}

// Daemons returns the IDs, on a node, of the daemons that serve a volume.
func (k *Kind) Daemons(t T, node, volume string) string {
	t.Helper()
	return strings.Join(strings.Fields(k.Exec(t, node, fmt.Sprintf(`pgrep -f '^[^ ]*(fixture fs -source|bindfs -f) /fixture/%s '`, volume))), " ")
}

// Signal sends processes on a node a signal, and returns the time just before.
func (k *Kind) Signal(t T, node string, signal syscall.Signal, pids string) time.Time {
	t.Helper()
	seconds, err := strconv.ParseFloat(k.Exec(t, node, fmt.Sprintf(`now=$EPOCHREALTIME; kill -%d %s; echo $now`, signal, pids)), 64)
	Check(t, err)
	return time.UnixMicro(int64(seconds * 1e6))
}

// Kill kills the daemons that serve a volume on a node, and returns the time just before.
func (k *Kind) Kill(t T, node, volume string) time.Time {
	t.Helper()
	return k.Signal(t, node, syscall.SIGKILL, k.Daemons(t, node, volume))
}

// Audited is one request of the agents' service account, from the API server's audit log.
type Audited struct {
	Verb           string
	RequestURI     string
	ObjectRef      struct{ Resource, Namespace, Name string }
	ResponseStatus struct{ Code int }
	Received       time.Time `json:"requestReceivedTimestamp"`
}

// Trial reports whether the request was a dry run, which changes nothing.
func (a Audited) Trial() bool { return strings.Contains(a.RequestURI, "dryRun=All") }

// Audit returns the agents' requests about a namespace, or with "" about anything.
func (k *Kind) Audit(t T, namespace string) (requests []Audited) {
	t.Helper()
	for line := range strings.Lines(Read(t, k.Shared+"/audit.log")) {
		var a Audited
		// Decoding every line would take much of a core from tests that poll.
		if strings.Contains(line, namespace) && json.Unmarshal([]byte(line), &a) == nil && (namespace == "" || a.ObjectRef.Namespace == namespace) {
			requests = append(requests, a)
		}
	}
	return requests
}

// InParallel calls f for each index, at most limit at a time.
func InParallel(count, limit int, f func(i int)) {
	var running sync.WaitGroup
	defer running.Wait()
	slots := make(chan struct{}, limit)
	for i := range count {
		slots <- struct{}{}
		running.Go(func() {
			defer func() { <-slots }()
			f(i)
		})
	}
}
