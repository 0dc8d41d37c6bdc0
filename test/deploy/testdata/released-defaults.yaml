# The defaults that "helm upgrade --reuse-values" can bring along. This file never changes.
image:
  repository: fusewatch
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
kubeletDir: /var/lib/kubelet
config:
  version: 1
  dryRun: false
triggers: [ebpf, fanotify]
scanInterval: 5s
logLevel: info
resources:
  requests: {cpu: 10m, memory: 48Mi}
  limits: {memory: 256Mi}
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
priorityClassName: system-node-critical
podAnnotations: {}
admissionPolicy:
  enabled: true
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
prometheusRule:
  enabled: false
  labels: {}
