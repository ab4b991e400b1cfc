{{- $serve := .Values.serve }}
{{- $delegate := .Values.delegate -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "moorage.metadata" "moorage" | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "moorage.metadata" "moorage" | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete, get, list, update, watch]
  - apiGroups: [""]
    resources: [events, pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [moorage.dev]
    resources: [pools, queues]
    verbs: [list, patch, watch]
  - apiGroups: [moorage.dev]
    resources: [reservations]
    verbs: [list, watch]
  - apiGroups: [moorage.dev]
    resources: [pools/status, queues/status, reservations/status]
    verbs: [patch]
  - apiGroups: [moorage.dev]
    resources: [usagerecords]
    verbs: [create, delete, get, list, update, watch]
  # Whether the webhooks are there to say who submitted a pod.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [moorage]
    verbs: [list, watch]
  # What gives the pods of a job their size and priority.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  {{- if include "moorage.runs" (list . "gpus") }}
  # For the plugin gpus, which reads whether NVIDIA's GPU Operator uses CDI.
  - apiGroups: [nvidia.com]
    resources: [clusterpolicies]
    verbs: [list, watch]
  {{- end }}
  {{- if include "moorage.runs" (list . "scale-down") }}
  # For the plugin scale-down.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if include "moorage.runs" (list . "volumes") }}
  # For the plugin volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, update, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
  {{- end }}
  {{- if include "moorage.runs" (list . "resource-claims") }}
  # For the plugin resource-claims. It creates a claim only for an extended resource that DRA backs.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, get, list, patch, update, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding, resourceclaims/status]
    verbs: [patch, update]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [update]
  {{- end }}
  {{- if or (include "moorage.runs" (list . "jobs")) (has "volcano" $delegate) }}
  # Jobs that are only read.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get, list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get, list, watch]
  - apiGroups: [ray.io]
    resources: [rayservices]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch]
  # Kubernetes' own gangs.
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups, workloads]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups/status]
    verbs: [patch]
  # Jobs that are suspended and resumed.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, update, watch]
  - apiGroups: [batch]
    resources: [jobs/status]
    verbs: [update]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, update, watch]
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get, list, update, watch]
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs]
    verbs: [get, list, update, watch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [get, list, update, watch]
  {{- end }}
  {{- if include "moorage.runs" (list . "spark") }}
  - apiGroups: [sparkoperator.k8s.io]
    resources: [sparkapplications]
    verbs: [get, list, update, watch]
  {{- end }}
  {{- if has "volcano" $serve }}
  # For --serve volcano.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, patch, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues/status]
    verbs: [patch]
  - apiGroups: [topology.volcano.sh]
    resources: [hypernodes]
    verbs: [list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [get, list, update, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ dig "plugins" "volcano" "settings" "configMap" "volcano-scheduler-configmap" .Values.config | quote }}]
    verbs: [list, watch]
  {{- end }}
  {{- if has "volcano" $delegate }}
  # For --delegate volcano.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create, get, list, patch, watch]
  {{- end }}
  {{- if has "kai" $serve }}
  # For --serve kai.
  - apiGroups: [scheduling.run.ai]
    resources: [podgroups, queues]
    verbs: [list, watch]
  - apiGroups: [scheduling.run.ai]
    resources: [podgroups/status, queues/status]
    verbs: [patch]
  - apiGroups: [kai.scheduler]
    resources: [topologies]
    verbs: [list, watch]
  {{- end }}
  {{- if has "yunikorn" $serve }}
  # For --serve yunikorn.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-configs, yunikorn-defaults]
    verbs: [list, watch]
  {{- end }}
  {{- if has "kueue" $serve }}
  # For --serve kueue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, cohorts, localqueues, resourceflavors, topologies, workloadpriorityclasses]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks, provisioningrequestconfigs]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks/status]
    verbs: [patch]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [create, delete, list, watch]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [create, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [create, delete, get, list, patch, update, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads/status]
    verbs: [update]
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues/status, cohorts/status, localqueues/status, workloads/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [list, watch]
  - apiGroups: [karpenter.sh]
    resources: [nodepools]
    verbs: [list, watch]
  - apiGroups: [workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [get, list, update, watch]
  {{- end }}
  {{- if .Values.webhook.enabled }}
  # For --webhook, which reads the namespace of each submission and publishes its certificates.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [moorage]
    verbs: [patch]
  {{- if has "kueue" $serve }}
  # For --webhook with --serve kueue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, workloads]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusterqueues.kueue.x-k8s.io, cohorts.kueue.x-k8s.io, localqueues.kueue.x-k8s.io,
      resourceflavors.kueue.x-k8s.io, topologies.kueue.x-k8s.io, workloadpriorityclasses.kueue.x-k8s.io,
      workloads.kueue.x-k8s.io, admissionchecks.kueue.x-k8s.io, provisioningrequestconfigs.kueue.x-k8s.io]
    verbs: [list, patch, watch]
  {{- end }}
  {{- end }}
  {{- if .Values.api.enabled }}
  # For the API, which checks who asks and what they may see.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # For --api, which publishes its certificates.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.insight.moorage.dev]
    verbs: [list, patch, watch]
  {{- if has "kueue" $serve }}
  # For --api with --serve kueue.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1beta1.visibility.kueue.x-k8s.io, v1beta2.visibility.kueue.x-k8s.io]
    verbs: [list, patch, watch]
  {{- end }}
  {{- end }}
  {{- with .Values.rbac.extraRules }}
  # For other plugins.
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "moorage.metadata" "moorage" | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "moorage.metadata" "moorage-election" | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "moorage.metadata" "moorage-election" | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage-election
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: {{ .Release.Namespace | quote }}
{{- if .Values.api.enabled }}
---
# For --api. This role is Kubernetes' own, and reads the one ConfigMap that says how to know the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "moorage.metadata" "moorage-authentication-reader" | nindent 2 }}
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: {{ .Release.Namespace | quote }}
---
# It only lets a question through the API server. Moorage then checks where the user may list pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "moorage.metadata" "moorage-asker" | nindent 2 }}
rules:
  - apiGroups: [insight.moorage.dev]
    resources: [events, explanation, history, nodes, overview, queues, totals, usage, workloads]
    verbs: [list]
  - apiGroups: [insight.moorage.dev]
    resources: [events]
    verbs: [watch]
  - apiGroups: [insight.moorage.dev]
    resources: [whatif]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "moorage.metadata" "moorage-asker" | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorage-asker
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:authenticated
{{- end }}
