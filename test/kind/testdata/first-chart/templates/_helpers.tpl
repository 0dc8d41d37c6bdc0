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

{{/* Where the chart's pods may run. They must get past a hold. */}}
{{- define "fusewatch.placement" -}}
tolerations:
  - {key: fusewatch.io/restaging, operator: Exists}
  {{- with .Values.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
