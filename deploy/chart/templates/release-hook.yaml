{{- /*
An agent releases its node as it stops, but an uninstall, or an upgrade that
switches restaging off, takes its rights away first. This Job does it instead.
Its own rights last only as long as it runs.
*/ -}}
{{- $name := printf "%s-release" (include "fusewatch.name" .) -}}
{{- define "fusewatch.hook" -}}
annotations:
  helm.sh/hook: post-delete{{ if not (dig "restage" true .Values.config) }},post-upgrade{{ end }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- include "fusewatch.hook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- include "fusewatch.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  activeDeadlineSeconds: 180
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      # A toleration with no key would let the Job land on a node that is unreachable.
      tolerations:
        - {key: fusewatch.io/restaging, operator: Exists}
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range .Values.tolerations }}
        {{- if and .key (not (regexMatch "^node(\\.cloudprovider)?\\.kubernetes\\.io/" .key)) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      {{- include "fusewatch.placement" . | trim | nindent 6 }}
      containers:
        - name: release
          {{- include "fusewatch.image" . | nindent 10 }}
          args: [release]
          securityContext:
            runAsNonRoot: true
            {{- if not (include "fusewatch.onOpenShift" .) }}
            runAsUser: 65534
            {{- end }}
            seccompProfile: {type: RuntimeDefault}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
