{{- if and .Values.rbac.submitterRole (include "moorage.jobAccounts" .) }}
# moorage-submitter may create ServiceAccounts and RoleBindings. This keeps that to one pair for each Job, since a
# submitter could otherwise hand the role to anybody. It spares those who may change such objects anyway.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "moorage.metadata" "moorage-job-accounts" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [serviceaccounts, rolebindings]
        operations: [CREATE]
  matchConditions:
    - name: is-a-submitter
      expression: authorizer.group('moorage.dev').resource('jobaccounts').namespace(request.namespace).check('create').allowed()
    - name: may-not-change-it
      expression: >-
        !authorizer.group(request.resource.group).resource(request.resource.resource).namespace(request.namespace).check('update').allowed()
  validations:
    - message: a submitter may create this only for a Job that owns it, under the name moorage-job-JOB
      reason: Forbidden
      expression: >-
        has(object.metadata.ownerReferences) && object.metadata.ownerReferences.all(o,
        o.apiVersion == 'batch/v1' && o.kind == 'Job' && object.metadata.name == 'moorage-job-' + o.name)
        && !has(object.metadata.finalizers)
    - message: a submitter may bind only moorage-submitter, and only to the service account of the binding's name
      reason: Forbidden
      expression: >-
        request.resource.resource != 'rolebindings' ||
        (object.roleRef.kind == 'ClusterRole' && object.roleRef.name == 'moorage-submitter' && object.subjects.all(s,
        s.kind == 'ServiceAccount' && s.name == object.metadata.name && s.namespace == request.namespace))
    - message: a submitter may not annotate a service account, since that can give it a cloud identity
      reason: Forbidden
      expression: >-
        !has(object.metadata.annotations) || object.metadata.annotations.all(key, key.startsWith('moorage.dev/'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "moorage.metadata" "moorage-job-accounts" | nindent 2 }}
spec:
  policyName: moorage-job-accounts
  validationActions: [Deny]
---
# sbatch reads here which image has the commands for a job.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "moorage.metadata" "moorage-client" | nindent 2 }}
  namespace: kube-public
data:
  image: {{ include "moorage.image" . | quote }}
  pullPolicy: {{ .Values.image.pullPolicy | quote }}
  pullSecrets: {{ join " " .Values.image.pullSecrets | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "moorage.metadata" "moorage-client" | nindent 2 }}
  namespace: kube-public
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [moorage-client]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "moorage.metadata" "moorage-client" | nindent 2 }}
  namespace: kube-public
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage-client
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:authenticated
{{- end }}
