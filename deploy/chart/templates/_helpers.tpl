{{- define "fusewatch.name" -}}
{{- ternary .Release.Name (printf "%s-fusewatch" .Release.Name) (contains "fusewatch" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "fusewatch.labels" -}}
app.kubernetes.io/name: fusewatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The name and labels of a cluster-wide object. */}}
{{- define "fusewatch.metadata" -}}
name: {{ include "fusewatch.name" . }}
labels:
  {{- include "fusewatch.labels" . | nindent 2 }}
{{- end }}

{{- define "fusewatch.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | default "IfNotPresent" }}
{{- end }}

{{/* It is empty, and so false, on other clusters. */}}
{{- define "fusewatch.onOpenShift" -}}
{{- if or .Values.openShift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end }}
{{- end }}

{{/* Whether the admission policies are installed. Plain "helm template" knows a version, but lists no such API. */}}
{{- define "fusewatch.confined" -}}
{{- $served := or (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) -}}
{{- if and .Values.admissionPolicy.enabled $served }}true{{ end }}
{{- end }}

{{/* Whether a right to Leases would let an agent write those of the control plane's leaders. */}}
{{- define "fusewatch.leasesUnsafe" -}}
{{- if and (eq .Release.Namespace "kube-system") (not (include "fusewatch.confined" .)) }}true{{ end }}
{{- end }}

{{/*
Takes the root and a namespace. A Role in one that has gone, or is going, would fail the upgrade halfway.
Plain "helm template" can look nothing up, not even kube-system, and then every namespace counts as there.
*/}}
{{- define "fusewatch.namespaceIsGone" -}}
{{- $name := last . }}
{{- if and (first .).Release.IsUpgrade (lookup "v1" "Namespace" "" "kube-system") }}
{{- if ne (lookup "v1" "Namespace" "" $name | dig "status" "phase" "") "Active" }}true{{ end }}
{{- end }}
{{- end }}

{{/* Where the chart's pods may run, apart from their tolerations. */}}
{{- define "fusewatch.placement" -}}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The beginning of each admission policy: it is about the agents alone, and knows each one's node. */}}
{{- define "fusewatch.agentsOnly" -}}
matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "fusewatch.name" . }}'
variables:
  - name: home
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}
