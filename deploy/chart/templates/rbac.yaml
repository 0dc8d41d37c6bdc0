{{- $config := .Values.config -}}
{{- $evict := eq (lower (dig "method" "delete" $config)) "evict" -}}
{{- $kinds := dig "ownerKinds" (list "Job") $config -}}
{{- $jobs := or (has "Job" $kinds) (has "Job.batch" $kinds) -}}
{{- $restage := dig "restage" true $config -}}
{{- $leases := and $restage (not (include "fusewatch.leasesUnsafe" .)) -}}
{{- $repair := ne (lower (dig "repair" "fallback" $config)) "never" -}}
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
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  {{- if $evict }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- else }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
  {{- if $jobs }}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- end }}
  {{- if or (and $jobs (not $evict)) (dig "readinessGate" "enabled" true .Values.AsMap) }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
  {{- if $restage }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch, patch]}
  {{- end }}
  {{- if $repair }}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, volumeattachments], verbs: [get]}
  # Constrained impersonation: an agent may get a Secret as its own node. These verbs grant nothing on a cluster without it.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  - {apiGroups: [""], resources: [secrets], verbs: ["impersonate-on:associated-node:get"]}
  {{- if .Values.readAllSecrets }}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "fusewatch.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "fusewatch.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "fusewatch.name" . }}, namespace: {{ .Release.Namespace }}}
{{- if or $leases (include "fusewatch.onOpenShift" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
rules:
  {{- if $leases }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ include "fusewatch.name" . }}], verbs: [get]}
  {{- end }}
  {{- if include "fusewatch.onOpenShift" . }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "fusewatch.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "fusewatch.name" . }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- $secrets := dict }}
{{- range ternary (.Values.repairSecrets | default list) list $repair }}
{{- $_ := set $secrets .namespace (append (get $secrets .namespace | default list) .name) }}
{{- end }}
{{- /* Releases in two namespaces may have one name, and list Secrets of a third. */}}
{{- $role := printf "%s:%s:repair" .Release.Namespace (include "fusewatch.name" .) }}
{{- range $namespace, $names := $secrets }}
{{- if not (include "fusewatch.namespaceIsGone" (list $ $namespace)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ $namespace | quote }}
  name: {{ $role | quote }}
  labels:
    {{- include "fusewatch.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ $names | uniq | toJson }}, verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ $namespace | quote }}
  name: {{ $role | quote }}
  labels:
    {{- include "fusewatch.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "fusewatch.name" $ }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
