{{- $config := .Values.config -}}
{{- $evict := eq (dig "method" "delete" $config) "evict" -}}
{{- $kinds := dig "ownerKinds" (list "Job") $config -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "fusewatch.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if $evict }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- else }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
  {{- if or (has "Job" $kinds) (has "Job.batch" $kinds) }}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- if not $evict }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
  {{- end }}
  {{- if dig "restage" true $config }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fusewatch.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "fusewatch.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "fusewatch.name" . }}, namespace: {{ .Release.Namespace }}}
