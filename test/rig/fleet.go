package rig

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/httpstream/wsstream"
)

// Fleet is the agents' DaemonSet on a bare API server. One stand-in for kubelet serves the port-forwards of all of its nodes.
type Fleet struct {
	*API
	Namespace string
	// Dial connects to a port in an agent's pod. By default that is the port on this machine.
	Dial func(pod, port string) (net.Conn, error)

	t           T
	kubeletPort int
}

var agentLabels = map[string]string{"app.kubernetes.io/name": "fusewatch"}

// NewFleet makes a DaemonSet that wants some number of nodes.
func NewFleet(t T, api *API, nodes int) *Fleet {
	t.Helper()
	f := &Fleet{API: api, Namespace: api.Namespace(t), t: t}
	f.Dial = func(_, port string) (net.Conn, error) { return net.Dial("tcp", "127.0.0.1:"+port) }
	kubelet := httptest.NewTLSServer(http.HandlerFunc(f.portForward))
	t.Cleanup(kubelet.Close)
	f.kubeletPort = kubelet.Listener.Addr().(*net.TCPAddr).Port
	sets, template := "/apis/apps/v1/namespaces/"+f.Namespace+"/daemonsets", Template("agent", func(p *corev1.Pod) { p.Labels = agentLabels })
	Create(t, api, sets, &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: "fusewatch"},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: agentLabels}, Template: template},
	})
	api.Do(t, http.MethodPatch, sets+"/fusewatch/status", fmt.Sprintf(`{"status":{"desiredNumberScheduled":%d}}`, nodes))
	return f
}

// Flag has an agent share the fleet's limit.
func (f *Fleet) Flag() string { return "--daemonset=" + f.Namespace + "/fusewatch" }

// Selector matches the fleet's nodes.
func (f *Fleet) Selector() string { return "fleet=" + f.Namespace }

// Leases is the path of the fleet's Leases.
func (f *Fleet) Leases() string {
	return "/apis/coordination.k8s.io/v1/namespaces/" + f.Namespace + "/leases"
}

// Join makes a node one of the fleet's.
func (f *Fleet) Join(node string) {
	f.t.Helper()
	f.Do(f.t, http.MethodPatch, "/api/v1/nodes/"+node+"/status", fmt.Sprintf(`{"metadata":{"labels":{"fleet":%q}},`+
		`"status":{"addresses":[{"type":"InternalIP","address":"127.0.0.1"}],"daemonEndpoints":{"kubeletEndpoint":{"Port":%d}}}}`, f.Namespace, f.kubeletPort))
}

// AddAgentPod gives a node a running pod, named after the node, whose agent is said to answer at an address.
func (f *Fleet) AddAgentPod(node, address string) {
	f.t.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: node, Labels: agentLabels}, Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{
		{Name: "fusewatch", Image: "fusewatch", Env: []corev1.EnvVar{{Name: "FUSEWATCH_STATUS_ADDRESS", Value: address}}},
	}}}
	OwnedBy("apps/v1", "DaemonSet", "fusewatch")(pod)
	f.Do(f.t, http.MethodPatch, PathOf(Create(f.t, f.API, In(f.Namespace, "pods"), pod))+"/status", `{"status":{"phase":"Running"}}`)
}

// portForward speaks as a container runtime does, with the same library.
func (f *Fleet) portForward(w http.ResponseWriter, r *http.Request) {
	conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{
		"v4.channel.k8s.io": {Binary: true, Channels: []wsstream.ChannelType{wsstream.ReadWriteChannel, wsstream.WriteChannel}},
	})
	_, channels, err := conn.Open(w, r)
	if err != nil {
		return
	}
	defer conn.Close()
	data, problems, port := channels[0], channels[1], r.URL.Query().Get("port")
	number, _ := strconv.ParseUint(port, 10, 16)
	for _, channel := range channels {
		_ = binary.Write(channel, binary.LittleEndian, uint16(number))
	}
	agent, err := f.Dial(path.Base(r.URL.Path), port)
	if err != nil {
		fmt.Fprint(problems, err)
		return
	}
	go func() {
		_, _ = io.Copy(agent, data)
		_ = agent.Close()
	}()
	_, _ = io.Copy(data, agent)
}
