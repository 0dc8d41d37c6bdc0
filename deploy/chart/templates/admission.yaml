{{- if include "fusewatch.confined" . -}}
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
  {{- include "fusewatch.agentsOnly" . | nindent 2 }}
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
  name: {{ include "fusewatch.name" . }}-leases
  labels:
    {{- include "fusewatch.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  {{- include "fusewatch.agentsOnly" . | nindent 2 }}
    - name: lease
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - message: a fusewatch agent may write only the Leases of maxHeldNodes, for its own node and for 30 s
      expression: >-
        variables.lease.metadata.name.matches('^{{ include "fusewatch.name" . }}-turn-[0-9]{1,6}$') &&
        variables.home != '' && variables.lease.spec.?holderIdentity.orValue('') == variables.home &&
        variables.lease.spec.?leaseDurationSeconds.orValue(0) == 30 && has(variables.lease.spec.renewTime)
    - message: a fusewatch agent may take another node's Lease only once that has expired
      expression: >-
        request.operation != 'UPDATE' || oldObject.spec.?holderIdentity.orValue('') in ['', variables.home] || !has(oldObject.spec.renewTime) ||
        timestamp(object.spec.renewTime) - timestamp(oldObject.spec.renewTime) >= duration('30s') ||
        timestamp(oldObject.spec.renewTime) - timestamp(object.spec.renewTime) >= duration('30s')
{{- range $suffix := list "" "-leases" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "fusewatch.name" $ }}{{ $suffix }}
  labels:
    {{- include "fusewatch.labels" $ | nindent 4 }}
spec:
  policyName: {{ include "fusewatch.name" $ }}{{ $suffix }}
  validationActions: [Deny]
{{- end }}
{{- end }}
