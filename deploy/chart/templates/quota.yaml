{{- $critical := has .Values.priorityClassName (list "system-node-critical" "system-cluster-critical") -}}
{{- if and $critical (ne .Release.Namespace "kube-system") (dig "resourceQuota" "enabled" true .Values.AsMap) -}}
# GKE admits a pod of this priority class only to a namespace that has a quota for the class.
apiVersion: v1
kind: ResourceQuota
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
