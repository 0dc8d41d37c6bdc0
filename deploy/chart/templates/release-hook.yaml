{{- /*
An uninstall takes the agents' rights away along with their pods. So before that, the Job "stop" stops them
while they can still end their work, and prints what they leave. The Job "release" takes off any taint that is left:
after an uninstall by a tool that runs no pre-delete hook, or after an upgrade that switches restaging off.
Each Job's rights last only as long as it runs.
*/ -}}
{{- $agents := include "fusewatch.name" . -}}
{{- $hooks := dict "stop" "pre-delete" "release" (ternary "post-delete" "post-delete,post-upgrade" (dig "restage" true .Values.config)) -}}
{{- define "fusewatch.hook" -}}
annotations:
  helm.sh/hook: {{ . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
{{- range $job, $hook := $hooks }}
{{- $name := printf "%s-%s" $agents $job }}
{{- with $ }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
{{- if eq $job "stop" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $agents }}], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.hook" $hook | nindent 2 }}
    helm.sh/hook-weight: "1"
    {{- if eq $job "stop" }}
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
    {{- end }}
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
          args: [release{{ if eq $job "stop" }}, --stop={{ .Release.Namespace }}/{{ $agents }}{{ end }}]
          securityContext:
            runAsNonRoot: true
            {{- if not (include "fusewatch.onOpenShift" .) }}
            runAsUser: 65534
            {{- end }}
            seccompProfile: {type: RuntimeDefault}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
{{- end }}
