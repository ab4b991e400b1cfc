{{- if .Values.rbac.submitterRole }}
{{ .Files.Get "files/submitter.yaml" | trim }}
{{- if include "moorage.jobAccounts" . }}
  # For a job that runs sbatch. These are safe only with the policy in job-accounts.yaml.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [create]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [default]
    verbs: [get]
  # There is no such resource. The policy knows a submitter by this right.
  - apiGroups: [moorage.dev]
    resources: [jobaccounts]
    verbs: [create]
{{- end }}
{{- end }}
