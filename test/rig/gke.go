package rig

import (
	"net/http"

	corev1 "k8s.io/api/core/v1"
)

// gkesRule admits a pod of the agent's priority class only where a quota covers that class.
const gkesRule = `apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources: [{resource: pods, matchScopes: [` + criticalScope + `]}]`

const criticalScope = `{"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}`

// AdmitCriticalPods gives a namespace the quota that GKE gives kube-system.
func (k *Kind) AdmitCriticalPods(t T, namespace string) {
	t.Helper()
	k.Do(t, http.MethodPost, In(namespace, "resourcequotas"), `{"metadata":{"name":"critical"},"spec":{"hard":{"pods":"1k"},"scopeSelector":{"matchExpressions":[`+criticalScope+`]}}}`)
	// The DaemonSet's controller has been backing off.
	Eventually(t, "the quota's status", func() bool {
		return len(Get[corev1.ResourceQuota](t, k.API, In(namespace, "resourcequotas/critical")).Status.Hard) > 0
	})
	k.Kubectl(t, "-n", namespace, "annotate", "daemonsets", "--all", "admitted=now")
}
