{{- include "fusewatch.checkValues" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "fusewatch.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fusewatch.labels" . | nindent 6 }}
  # A probe that is stuck in a hung daemon can keep the old pod terminating.
  # With a surge, its replacement does not wait for it.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "fusewatch.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "fusewatch.name" . }}
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      tolerations:
        - {key: fusewatch.io/restaging, operator: Exists}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- include "fusewatch.placement" . | trim | nindent 6 }}
      containers:
        - name: fusewatch
          {{- include "fusewatch.image" . | nindent 10 }}
          args:
            - run
            - --triggers={{ join "," .Values.triggers | default "none" }}
            - --scan-interval={{ .Values.scanInterval }}
            - --log-level={{ .Values.logLevel | default "info" }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: FUSEWATCH_KUBELET_DIR, value: {{ .Values.kubeletDir | quote }}}
            - {name: FUSEWATCH_CONFIG, value: /etc/fusewatch/config.yaml}
            {{- if not (include "fusewatch.leasesUnsafe" .) }}
            - {name: FUSEWATCH_DAEMONSET, value: {{ .Release.Namespace }}/{{ include "fusewatch.name" . }}}
            {{- end }}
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
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: kubelet, mountPath: {{ .Values.kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: config, mountPath: /etc/fusewatch, readOnly: true}
      volumes:
        - {name: kubelet, hostPath: {path: {{ .Values.kubeletDir | quote }}, type: Directory}}
        - {name: config, configMap: {name: {{ include "fusewatch.name" . }}}}
