# The shape in which Quobyte's chart runs its pod killer: the same arguments,
# mounts and rights. The test cluster has no DNS, so the Service has a fixed address.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: cache}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: monitor}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: NAMESPACE-cache}
    rules: [{apiGroups: [""], resources: [pods, persistentvolumes], verbs: [list, watch]}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: NAMESPACE-monitor}
    rules:
      - {apiGroups: [""], resources: [pods], verbs: [delete]}
      - {apiGroups: [""], resources: [events], verbs: [create]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: NAMESPACE-cache}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: NAMESPACE-cache}
    subjects: [{kind: ServiceAccount, name: cache, namespace: NAMESPACE}]
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: NAMESPACE-monitor}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: NAMESPACE-monitor}
    subjects: [{kind: ServiceAccount, name: monitor, namespace: NAMESPACE}]
  - apiVersion: v1
    kind: Service
    metadata: {name: cache}
    spec: {clusterIP: 10.96.0.80, selector: {app: cache}, ports: [{port: 80, targetPort: 8080}]}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: cache}
    spec:
      selector: {matchLabels: {app: cache}}
      template:
        metadata: {labels: {app: cache}}
        spec:
          serviceAccountName: cache
          nodeSelector: {kubernetes.io/hostname: NODE}
          containers:
            - {name: cache, image: "IMAGE", args: [--driver_name=direct.fixture.test, --role=cache]}
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: monitor}
    spec:
      selector: {matchLabels: {app: monitor}}
      template:
        metadata: {labels: {app: monitor}}
        spec:
          serviceAccountName: monitor
          nodeSelector: {kubernetes.io/hostname: NODE}
          hostNetwork: true
          containers:
            - name: monitor
              image: "IMAGE"
              securityContext: {privileged: true}
              args:
                - --node_name=$(HOST)
                - --driver_name=direct.fixture.test
                - --service_url=http://10.96.0.80:80/
                - --monitoring_interval=5s
                - --role=monitor
              env: [{name: HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
              volumeMounts: [{name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}]
          volumes: [{name: pods, hostPath: {path: /var/lib/kubelet/pods}}]
