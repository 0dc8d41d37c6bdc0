image:
  # No image is published: build one with "make dist" or the Dockerfile, and push it to your registry.
  repository: fusewatch
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# kubelet's --root-dir, with no symbolic link in it.
#   k0s:      /var/lib/k0s/kubelet
#   MicroK8s: /var/snap/microk8s/common/var/lib/kubelet
kubeletDir: /var/lib/kubelet

# The configuration file; see docs/configuration.md. Agents reload it without a
# restart. RBAC follows method, restage and ownerKinds.
config:
  version: 1
  dryRun: false

triggers: [ebpf, fanotify]
scanInterval: 5s
logLevel: info

resources:
  requests: {cpu: 10m, memory: 48Mi}
  limits: {memory: 256Mi}
# The agent tolerates its own taint whatever is listed here.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
priorityClassName: system-node-critical
podAnnotations: {}

# Confines each agent to its own node. It is left out on clusters before 1.30.
admissionPolicy:
  enabled: true

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
