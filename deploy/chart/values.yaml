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
# restart. RBAC follows method, restage, repair and ownerKinds.
config:
  version: 1
  dryRun: false

# A remount needs the volume's Secret. With constrained impersonation (Kubernetes 1.36), an agent reads that as
# its own node, and so can read no more than its kubelet. Other clusters need one of these two values.
#
# Every node's agent can read the Secrets listed here, whether or not its node uses the volume.
#   - {namespace: kube-system, name: csi-s3-secret}
repairSecrets: []
# With true, every node's agent can read EVERY Secret of the cluster whose name it knows or guesses, such as
# service account tokens and TLS keys. Whoever is root on any one node can then most likely take over the cluster.
readAllSecrets: false

triggers: [ebpf, fanotify]
scanInterval: 5s
logLevel: info

# On a busy node, the CPU request decides how soon the guard can act.
resources:
  requests: {cpu: 100m, memory: 48Mi}
  limits: {memory: 256Mi}
# The agent tolerates its own taint whatever is listed here.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
# These nodes never start a DaemonSet's pod.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
priorityClassName: system-node-critical
podAnnotations: {}

# Lets agents patch pods' status. Without it, a pod that declares the gate fusewatch.io/mounts-ready may never be Ready.
# Prompting kubelet to publish a volume again uses it too; without it, that repair takes up to 90 s longer.
# Deleting a Job's pod needs the same right, so with false it goes only if config.method is evict or ownerKinds has no Job.
readinessGate:
  enabled: true

# GKE needs a quota for a system priority class. It limits nothing.
resourceQuota:
  enabled: true

# Grants the privileged SCC. Helm detects OpenShift by itself, except in "helm template".
openShift: false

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
