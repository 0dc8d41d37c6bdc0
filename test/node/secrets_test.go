//go:build rig

package node

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// asConstrained stands in for constrained impersonation, which this API server lacks. The agent gets the plain verb for
// its own node. Like that feature, the proxy adds the nodes' group, and refuses a request that names more than the user.
func (s *scene) asConstrained() (kubeconfig string) {
	s.t.Helper()
	const rbac = "/apis/rbac.authorization.k8s.io/v1/"
	s.Do(s.t, http.MethodPost, rig.In(s.Namespace, "serviceaccounts"), `{"metadata":{"name":"agent"}}`)
	s.Do(s.t, http.MethodPost, rbac+"clusterroles", fmt.Sprintf(`{"metadata":{"name":%q},"rules":[
		{"apiGroups":["","storage.k8s.io"],"resources":["pods","nodes","events","persistentvolumes","persistentvolumeclaims","csidrivers"],"verbs":["*"]},
		{"apiGroups":[""],"resources":["users","groups"],"resourceNames":["system:node:%[1]s","system:nodes"],"verbs":["impersonate"]}]}`, s.Name))
	s.Do(s.t, http.MethodPost, rbac+"clusterrolebindings", fmt.Sprintf(`{"metadata":{"name":%q},"roleRef":{"kind":"ClusterRole","name":%[1]q},
		"subjects":[{"kind":"ServiceAccount","name":"agent","namespace":%q}]}`, s.Name, s.Namespace))
	token := rig.Create(s.t, api, rig.In(s.Namespace, "serviceaccounts/agent/token"), &authenticationv1.TokenRequest{}).Status.Token

	target, err := url.Parse(api.Host)
	rig.Check(s.t, err)
	server := httptest.NewServer(&httputil.ReverseProxy{
		Transport: rig.Connect(s.t, rig.WriteKubeconfig(s.t, api.Host, token)).HTTP.Transport, FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			for name := range r.In.Header {
				if name == "Impersonate-User" && r.In.Method == http.MethodGet && strings.Contains(r.In.URL.Path, "/secrets/") {
					r.Out.Header.Set("Impersonate-Group", "system:nodes")
				} else if strings.HasPrefix(name, "Impersonate-") {
					s.t.Errorf("%s %s has the header %s", r.In.Method, r.In.URL.Path, name)
				}
			}
		},
	})
	s.t.Cleanup(server.Close)
	return rig.WriteKubeconfig(s.t, server.URL, "")
}

// withSecret starts a volume whose Secret is in a namespace of its own.
func (s *scene) withSecret() (_ *rig.Volume, secretsPath string) {
	s.t.Helper()
	v, namespace := s.StartVolume(false), api.Namespace(s.t)
	s.Do(s.t, http.MethodPost, rig.In(namespace, "secrets"), `{"metadata":{"name":"key"},"stringData":{"key":"hunter-2"}}`)
	v.Name = s.NewVolume(s.t, s.Namespace, v.Driver, nil, rig.PublishedWith(namespace, "key"))
	rig.Write(s.t, s.Data+"/"+v.Name+"/file", "")
	return v, rig.In(namespace, "secrets/key")
}

func TestAnAgentReadsAsItsNodeOnlyWhatItsKubeletCan(t *testing.T) {
	s, other := newScene(t), alone(t)
	kubeconfig := s.asConstrained()
	agent := s.StartAgent(kubeconfig, neverScan)
	v, own := s.withSecret()
	user := v.User(rig.Unowned)
	elsewhere, foreign := other.withSecret()
	elsewhere.Publish()
	agent.AwaitConnections(1, "healthy")
	v.Kill()
	if s.awaitRepaired(user); !strings.Contains(v.Calls(), "hunter-2") {
		t.Errorf("the driver has not had the Secret:\n%s", v.Calls())
	}

	client := rig.Connect(t, kubeconfig)
	for _, c := range []struct {
		path, node string
		want       int
	}{{own, s.Name, http.StatusOK}, {foreign, s.Name, http.StatusForbidden}, {foreign, other.Name, http.StatusForbidden}} {
		if status := client.GetAsNode(t, c.node, c.path); status != c.want {
			t.Errorf("as node %s, %s gives %d", c.node, c.path, status)
		}
	}
}
