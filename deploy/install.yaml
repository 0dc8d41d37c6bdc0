# Generated from deploy/chart by "make generate". Needs Kubernetes 1.30 or later.
apiVersion: v1
kind: Namespace
metadata:
  name: fusewatch
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits a pod of this priority class only to a namespace that has a quota for the class.
apiVersion: v1
kind: ResourceQuota
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
data:
  config.yaml: |
    dryRun: false
    version: 1
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, volumeattachments], verbs: [get]}
  # Constrained impersonation: an agent may get a Secret as its own node. These verbs grant nothing on a cluster without it.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  - {apiGroups: [""], resources: [secrets], verbs: ["impersonate-on:associated-node:get"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fusewatch}
subjects:
  - {kind: ServiceAccount, name: fusewatch, namespace: fusewatch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [fusewatch], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fusewatch}
subjects:
  - {kind: ServiceAccount, name: fusewatch, namespace: fusewatch}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: fusewatch
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fusewatch
      app.kubernetes.io/instance: "fusewatch"
  # A probe that is stuck in a hung daemon can keep the old pod terminating.
  # With a surge, its replacement does not wait for it.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fusewatch
        app.kubernetes.io/instance: "fusewatch"
    spec:
      serviceAccountName: fusewatch
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: "system-node-critical"
      tolerations:
        - {key: fusewatch.io/restaging, operator: Exists}
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      containers:
        - name: fusewatch
          image: "fusewatch:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --triggers=ebpf,fanotify
            - --scan-interval=5s
            - --log-level=info
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: FUSEWATCH_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: FUSEWATCH_CONFIG, value: /etc/fusewatch/config.yaml}
            - {name: FUSEWATCH_DAEMONSET, value: fusewatch/fusewatch}
            - {name: FUSEWATCH_STATUS_ADDRESS, value: "127.0.0.1:9868"}
          ports:
            - {name: metrics, containerPort: 9867}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            initialDelaySeconds: 1
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 48Mi
          volumeMounts:
            - {name: kubelet, mountPath: "/var/lib/kubelet", readOnly: true, mountPropagation: HostToContainer}
            - {name: config, mountPath: /etc/fusewatch, readOnly: true}
      volumes:
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: config, configMap: {name: fusewatch}}
---
# RBAC cannot say "only on its own node". A pod's token names its node, so admission can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status, nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:fusewatch:fusewatch'
  variables:
    - name: home
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: isNode
      expression: request.resource.resource == 'nodes'
    - name: taints
      expression: object.spec.?taints.orValue([])
  validations:
    - message: a fusewatch agent may act only on its own node
      expression: >-
        variables.home != '' &&
        variables.home == (variables.isNode ? oldObject.metadata.name : oldObject.spec.?nodeName.orValue(''))
    - message: a fusewatch agent may not change labels, finalizers or owners
      expression: >-
        request.operation == 'DELETE' ||
        ['labels', 'finalizers', 'ownerReferences'].all(field,
          dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field])
    - message: a fusewatch agent may change no annotation but a pod's fusewatch.io/republish
      expression: >-
        request.operation == 'DELETE' ||
        [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})].all(annotations, annotations.all(key,
          key == 'fusewatch.io/republish' && !variables.isNode ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
    - message: a fusewatch agent may change nothing of its node's spec but taints
      expression: >-
        !variables.isNode ||
        [dyn(object.spec), dyn(oldObject.spec)].all(spec, spec.all(field,
          field == 'taints' || dyn(object.spec)[?field] == dyn(oldObject.spec)[?field]))
    - message: a fusewatch agent may add or remove only the taint fusewatch.io/restaging:NoSchedule
      expression: >-
        !variables.isNode ||
        variables.taints.filter(t, t.key != 'fusewatch.io/restaging' || t.effect != 'NoSchedule') ==
        oldObject.spec.?taints.orValue([]).filter(t, t.key != 'fusewatch.io/restaging')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fusewatch-leases
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:fusewatch:fusewatch'
  variables:
    - name: home
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: lease
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - message: a fusewatch agent may write only the Leases of maxHeldNodes, for its own node and for 30 s
      expression: >-
        variables.lease.metadata.name.matches('^fusewatch-turn-[0-9]{1,6}$') &&
        variables.home != '' && variables.lease.spec.?holderIdentity.orValue('') == variables.home &&
        variables.lease.spec.?leaseDurationSeconds.orValue(0) == 30 && has(variables.lease.spec.renewTime)
    - message: a fusewatch agent may take another node's Lease only once that has expired
      expression: >-
        request.operation != 'UPDATE' || oldObject.spec.?holderIdentity.orValue('') in ['', variables.home] || !has(oldObject.spec.renewTime) ||
        timestamp(object.spec.renewTime) - timestamp(oldObject.spec.renewTime) >= duration('30s') ||
        timestamp(oldObject.spec.renewTime) - timestamp(object.spec.renewTime) >= duration('30s')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fusewatch
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  policyName: fusewatch
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fusewatch-leases
  labels:
    app.kubernetes.io/name: fusewatch
    app.kubernetes.io/instance: "fusewatch"
spec:
  policyName: fusewatch-leases
  validationActions: [Deny]
