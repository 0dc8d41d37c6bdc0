{{- if and .Values.admissionPolicy.enabled (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") -}}
# RBAC cannot say "only on its own node". A pod's token names its node, so admission can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "fusewatch.metadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status, nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "fusewatch.name" . }}'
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
    - message: a fusewatch agent may not change metadata
      expression: >-
        request.operation == 'DELETE' ||
        ['labels', 'annotations', 'finalizers', 'ownerReferences'].all(field,
          dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field])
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
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fusewatch.metadata" . | nindent 2 }}
spec:
  policyName: {{ include "fusewatch.name" . }}
  validationActions: [Deny]
{{- end }}
