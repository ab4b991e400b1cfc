{{- if include "moorage.runs" (list . "gpus") -}}
# For the reservation pods and scale-up pods of shared GPUs. Whoever may create pods here can hand out any GPU.
apiVersion: v1
kind: Namespace
metadata:
  {{- include "moorage.metadata" "moorage-gpu-reservations" | nindent 2 }}
  # Its pods hold GPUs that may still be in use.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
---
# A reservation that was preempted would free a GPU that is still in use.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "moorage.metadata" "moorage-gpu-reservation" | nindent 2 }}
value: 1000000000
preemptionPolicy: Never
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "moorage.metadata" "moorage" | nindent 2 }}
  namespace: moorage-gpu-reservations
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "moorage.metadata" "moorage" | nindent 2 }}
  namespace: moorage-gpu-reservations
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
