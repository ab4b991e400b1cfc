# What `moorage run` needs without the chart, whatever it serves or delegates to. `make chart` writes it from the chart.
# A plugin that watches another kind also needs list and watch on it.
apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage
  labels:
    app.kubernetes.io/name: moorage
  namespace: "moorage-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage
  labels:
    app.kubernetes.io/name: moorage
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
  # For the plugin gpus, which reads whether NVIDIA's GPU Operator uses CDI.
  - apiGroups: [nvidia.com]
    resources: [clusterpolicies]
    verbs: [list, watch]
  # For the plugin scale-down.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # For the plugin volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, update, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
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
  - apiGroups: [sparkoperator.k8s.io]
    resources: [sparkapplications]
    verbs: [get, list, update, watch]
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
    resourceNames: ["volcano-scheduler-configmap"]
    verbs: [list, watch]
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
  # For --serve yunikorn.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-configs, yunikorn-defaults]
    verbs: [list, watch]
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
  # For --api with --serve kueue.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1beta1.visibility.kueue.x-k8s.io, v1beta2.visibility.kueue.x-k8s.io]
    verbs: [list, patch, watch]
  # For other plugins.
  - apiGroups:
    - scheduling.volcano.sh
    resources:
    - podgroups
    verbs:
    - create
    - get
    - list
    - patch
    - watch
---
# It only lets a question through the API server. Moorage then checks where the user may list pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-asker
  labels:
    app.kubernetes.io/name: moorage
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
  name: moorage
  labels:
    app.kubernetes.io/name: moorage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: "moorage-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-asker
  labels:
    app.kubernetes.io/name: moorage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: moorage-asker
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:authenticated
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-election
  labels:
    app.kubernetes.io/name: moorage
  namespace: "moorage-system"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-election
  labels:
    app.kubernetes.io/name: moorage
  namespace: "moorage-system"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage-election
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: "moorage-system"
---
# For --api. This role is Kubernetes' own, and reads the one ConfigMap that says how to know the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-authentication-reader
  labels:
    app.kubernetes.io/name: moorage
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: "moorage-system"
---
# A reservation that was preempted would free a GPU that is still in use.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: moorage-gpu-reservation
  labels:
    app.kubernetes.io/name: moorage
value: 1000000000
preemptionPolicy: Never
---
# For the reservation pods and scale-up pods of shared GPUs. Whoever may create pods here can hand out any GPU.
apiVersion: v1
kind: Namespace
metadata:
  name: moorage-gpu-reservations
  labels:
    app.kubernetes.io/name: moorage
  # Its pods hold GPUs that may still be in use.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage
  labels:
    app.kubernetes.io/name: moorage
  namespace: moorage-gpu-reservations
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage
  labels:
    app.kubernetes.io/name: moorage
  namespace: moorage-gpu-reservations
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: "moorage-system"
