package main

import (
	"bufio"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/fusewatch/fusewatch/test/rig"
)

// simulatedDelay stands for the way from the API server through kubelet and the runtime to an agent.
const simulatedDelay = 100 * time.Millisecond

// status runs the real command against a real API server. Every tenth of the simulated agents has ten broken pods.
func status(t rig.T) {
	const nodes = 5000
	klog.SetSlogLogger(slog.New(slog.DiscardHandler)) // the stand-in for kubelet would log each connection's end
	api := rig.StartAPIServer(t)
	fleet := rig.NewFleet(t, api, nodes)
	rig.InParallel(nodes, 16, func(i int) {
		name := fmt.Sprint("node-", i)
		rig.Create(t, api, "/api/v1/nodes", &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Images: imagesOfANode()}})
		fleet.Join(name)
		fleet.AddAgentPod(name, "127.0.0.1:9868")
	})
	for _, hung := range []int{0, 50, 500} {
		fleet.Dial = func(pod, _ string) (net.Conn, error) { return simulateAgent(pod, hung) }
		began := time.Now()
		result := api.Status(t, "--agent-namespace", fleet.Namespace)
		fmt.Printf("| %d | %d | %d | %.1f s |\n", nodes, len(result.SilentNodes), len(result.Pods), time.Since(began).Seconds())
		if len(result.SilentNodes) != hung || len(result.Pods) != nodes {
			t.Errorf("want %d silent nodes and %d pods", hung, nodes)
		}
	}
}

// imagesOfANode makes a Node about as large as one whose kubelet reports its 50 images.
func imagesOfANode() (images []corev1.ContainerImage) {
	for i := range 50 {
		images = append(images, corev1.ContainerImage{Names: []string{fmt.Sprintf("registry.example/image@sha256:%0128d", i)}})
	}
	return images
}

// simulateAgent has some number of agents, spread over the fleet, take the request and never answer.
func simulateAgent(pod string, hung int) (net.Conn, error) {
	var number int
	if _, err := fmt.Sscanf(pod, "node-%d", &number); err != nil {
		return nil, errors.New("no such pod")
	}
	ours, theirs := net.Pipe()
	go func() {
		if _, err := http.ReadRequest(bufio.NewReader(ours)); err != nil || hung > 0 && number%(5000/hung) == 1 {
			return
		}
		defer ours.Close()
		var pods []string
		for i := 0; i < 10 && number%10 == 0; i++ {
			pods = append(pods, fmt.Sprintf(`{"namespace":"team","name":"pod-%d-%d","claim":"data","reason":"NoOwner","nextStep":"delete the pod and create it again"}`, number, i))
		}
		body := fmt.Sprintf(`{"node":%q,"pods":[%s]}`, pod, strings.Join(pods, ","))
		time.Sleep(simulatedDelay)
		fmt.Fprintf(ours, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	}()
	return theirs, nil
}
