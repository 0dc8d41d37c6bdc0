package rig

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"strings"
)

// FreeAddress returns a loopback address on which nothing listens. Its port is
// below the range of outgoing connections, so none of those can take it.
func FreeAddress() string { return fmt.Sprint("127.0.0.1:", 10000+serial.Add(1)%20000) }

// WriteKubeconfig writes a kubeconfig file for a server.
func WriteKubeconfig(t T, server, token string) string {
	t.Helper()
	path := TempDir(t) + "/kubeconfig"
	Write(t, path, fmt.Sprintf(`---
{apiVersion: v1, kind: Config, current-context: test,
  contexts: [{name: test, context: {cluster: test, user: test}}], users: [{name: test, user: {token: %q}}],
  clusters: [{name: test, cluster: {server: %q, insecure-skip-tls-verify: %t}}]}`, token, server, strings.HasPrefix(server, "https")))
	return path
}

// PodAndNodeRequests counts the finished requests that an API server has had for what agents use, apart from watches.
func PodAndNodeRequests(t T, api *API) (count int) {
	t.Helper()
	page := string(api.Do(t, http.MethodGet, "/metrics", nil))
	for _, resource := range []string{"pods", "nodes", "events", "persistentvolumes", "persistentvolumeclaims", "jobs"} {
		label := `resource="` + resource + `"`
		count += int(SumMetric(page, "apiserver_request_total", label) - SumMetric(page, "apiserver_request_total", label, `verb="WATCH"`))
	}
	return count
}

// StartAPIServer starts etcd and kube-apiserver, with no controllers and no kubelet.
func StartAPIServer(t T) *API {
	t.Helper()
	dir, etcd, peer, address := TempDir(t), "http://"+FreeAddress(), "http://"+FreeAddress(), FreeAddress()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	Check(t, err)
	Write(t, dir+"/key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	Write(t, dir+"/tokens", "admin,admin,admin,system:masters\n")
	Start(t, "etcd", "--data-dir", dir+"/etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer, "--log-level", "warn")
	host, port, _ := net.SplitHostPort(address)
	server := Start(t, "kube-apiserver", "--etcd-servers", etcd, "--cert-dir", dir, "--bind-address", host, "--secure-port", port,
		"--advertise-address", host, "--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "127.1.0.0/24",
		"--token-auth-file", dir+"/tokens", "--authorization-mode", "Node,RBAC", "--allow-privileged",
		"--disable-admission-plugins", "ServiceAccount,StorageObjectInUseProtection",
		"--service-account-issuer", "test", "--service-account-key-file", dir+"/key", "--service-account-signing-key-file", dir+"/key")
	api := Connect(t, WriteKubeconfig(t, "https://"+address, "admin"))
	Eventually(t, "the API server", func() bool {
		if server.Exited() {
			t.Fatalf("kube-apiserver exited:\n%s", server.Output())
		}
		status, _, _ := api.Request(http.MethodGet, "/readyz", nil)
		return status == http.StatusOK
	})
	return api
}
